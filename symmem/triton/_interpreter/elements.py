"""Loads and stores at real addresses, with one instruction for each element.

Triton's interpreter uses ``memcpy``, which may split an element or store it twice. A peer could
then read half of a value, or find a flag set again after it has cleared it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._base import _C
from .compat import Addresses

Mask = NDArray[np.bool_]


def _contiguous(addresses: Addresses, mask: Mask | None) -> tuple[Addresses, Mask]:
    mask = np.ones(addresses.size, np.bool_) if mask is None else mask
    return np.ascontiguousarray(addresses, np.uint64), np.ascontiguousarray(mask, np.bool_)


def masked_load(
    addresses: Addresses, mask: Mask | None, other: NDArray[Any], dtype: np.dtype[Any]
) -> NDArray[Any]:
    values = np.array(other, order="C").view(dtype).reshape(addresses.shape)
    _C.bridge.load_elements(*_contiguous(addresses, mask), values)
    return values


def load(addresses: Addresses, dtype: np.dtype[Any], mask: Mask | None = None) -> NDArray[Any]:
    return masked_load(addresses, mask, np.zeros(addresses.shape, dtype), dtype)


def store(addresses: Addresses, values: NDArray[Any], mask: Mask | None = None) -> None:
    _C.bridge.store_elements(*_contiguous(addresses, mask), np.ascontiguousarray(values))
