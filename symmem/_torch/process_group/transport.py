"""The few collectives from which all of torch's are made."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from ..._base import _C, dtypes
from ..._base.errors import InvalidArgumentError
from ..._bootstrap import consensus

#: For each rank, a tensor or nothing.
PerRank = Sequence[Tensor | None]


class Transport(Protocol):
    """As in ``_C.collectives``: the last argument is the timeout, and every rank raises or none."""

    @property
    def group(self) -> _C.Group: ...
    @property
    def barrier(self) -> Callable[[float], object]: ...
    @property
    def all_reduce(self) -> Callable[[Tensor, str, float], object]: ...
    @property
    def reduce(self) -> Callable[[Tensor, str, int, float], object]: ...
    @property
    def broadcast(self) -> Callable[[Tensor, int, float], object]: ...
    @property
    def all_gather(self) -> Callable[[Tensor, Tensor, float], object]: ...
    @property
    def reduce_scatter(self) -> Callable[[Tensor, Tensor, str, float], object]: ...
    @property
    def alltoallv(self) -> Callable[[str, PerRank, PerRank, float], object]: ...
    def close(self) -> None:
        """Ends a call in progress, and returns every mapping and descriptor."""


class OneHost:
    def __init__(self, group: _C.Group) -> None:
        self.group = group
        self.barrier = partial(_C.collectives.barrier, group)
        self.all_reduce = partial(_C.collectives.all_reduce, group)
        self.reduce = partial(_C.collectives.reduce, group)
        self.broadcast = partial(_C.collectives.broadcast, group)
        self.all_gather = partial(_C.collectives.all_gather, group)
        self.reduce_scatter = partial(_C.collectives.reduce_scatter, group)
        self.alltoallv = partial(_C.collectives.alltoallv, group)

    def close(self) -> None:
        self.group.close()


def describe(name: str, tensor: Tensor, *terms: str) -> str:
    """Such as ``all_reduce(400 bytes, float32, sum)``, for the ranks to compare."""
    size = f"{tensor.numel() * tensor.itemsize} bytes"
    return f"{name}({', '.join([size, dtypes.name_of(tensor.dtype), *terms])})"


def refuse(transport: Transport, call: str, problem: str, timeout: float) -> NoReturn:
    """Takes this rank's place in a collective, so that every rank raises."""
    consensus.refuse(transport.group, call, InvalidArgumentError(problem), timeout)


def unusable(*tensors: Tensor) -> str:
    """Why these cannot be the tensors of one collective; empty if they can."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return f"the symmem backend takes CPU tensors, but this one is on {tensor.device}"
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return "the tensor is sparse, quantized or nested, but this call takes plain ones"
        if tensor.dtype is not tensors[0].dtype:
            return f"the tensors must have one dtype, not {tensors[0].dtype} and {tensor.dtype}"
    return ""
