"""Checks the arguments that several public calls take, and finds the tensors among a call's."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .errors import InvalidArgumentError
from .extension import _C


def integer(value: Any, name: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def extent(value: object, name: str) -> int:
    """Returns the value as an integer that is valid as a size or an offset."""
    number = integer(value, name)
    if number < 0:
        raise InvalidArgumentError(f"{name} is negative: {number}")
    if number > _C.MAX_BYTES:
        raise InvalidArgumentError(f"{name} is too large: it overflows a size in bytes")
    return number


def shape(sizes: object, dtype: torch.dtype, name: str) -> list[int]:
    """Returns the shape that one integer, or a sequence of them, stands for."""
    if isinstance(sizes, str | bytes) or not isinstance(sizes, Sequence):
        sizes = [sizes]
    if len(sizes) > _C.MAX_DIMENSIONS:
        raise InvalidArgumentError(
            f"{name} has {len(sizes)} dimensions; the most is {_C.MAX_DIMENSIONS}"
        )
    checked = [extent(size, name) for size in sizes]
    if math.prod(max(size, 1) for size in checked) * dtype.itemsize > _C.MAX_BYTES:
        raise InvalidArgumentError(f"{name} {tuple(checked)} of {dtype} overflows a size in bytes")
    return checked


def tensor(value: object, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    return value


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """Yields the tensors among the values, also those inside lists and tuples."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)
