"""Finds the bytes that an indexing operator touches in the tensor that it indexes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import regions
from ..regions import Region

#: For each dimension, the positions that are chosen, or ``None`` for all. They broadcast together.
_Indices: TypeAlias = list[Tensor | None]
#: A selector takes an operator's positional arguments, of which the first is the indexed tensor.
_Selector: TypeAlias = Callable[..., tuple[Tensor, _Indices]]


def _along(tensor: Tensor, dim: int, index: Tensor, *_: Any) -> tuple[Tensor, _Indices]:
    return tensor, [*[None] * (dim % tensor.dim()), index]


def _rows(tensor: Tensor, index: Tensor, *_: Any) -> tuple[Tensor, _Indices]:
    return tensor, [index]


def _advanced(tensor: Tensor, given: Sequence[Tensor | None], *_: Any) -> tuple[Tensor, _Indices]:
    indices: _Indices = []
    for each in given:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        indices += each.nonzero().unbind(1) if is_mask and each is not None else [each]
    return tensor, indices


def _masked(tensor: Tensor, mask: Tensor, *_: Any) -> tuple[Tensor, _Indices]:
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    return _advanced(tensor, [mask])


def _gathered(tensor: Tensor, dim: int, index: Tensor, *_: Any) -> tuple[Tensor, _Indices]:
    index = index.view(-1) if index.dim() != tensor.dim() else index
    indices: _Indices = [
        torch.arange(size, device="cpu").view(-1, *[1] * (tensor.dim() - 1 - at))
        for at, size in enumerate(index.shape)
    ]
    indices[dim % tensor.dim() % len(indices)] = index
    return tensor, indices


def _flattened(tensor: Tensor, index: Tensor, *_: Any) -> tuple[Tensor, _Indices]:
    return tensor, [*torch.unravel_index(index % tensor.numel(), tensor.shape)]


_USERS: list[tuple[_Selector, tuple[str, ...]]] = [
    (_along, ("index_select", "index_add_", "index_copy_", "index_fill_", "index_reduce_")),
    (_rows, ("embedding",)),
    (_advanced, ("index", "_unsafe_index", "index_put_", "_index_put_impl_")),
    (_masked, ("masked_select", "masked_fill_", "masked_scatter_")),
    (_gathered, ("gather", "scatter_", "scatter_add_", "scatter_reduce_")),
    (_flattened, ("take", "put_")),
]
SELECTORS: dict[str, _Selector] = {name: select for select, names in _USERS for name in names}


def regions_of(tensor: Tensor, indices: _Indices, start: int) -> list[Region]:
    """The bytes at these indices. ``start`` is the offset of the tensor's first element."""
    size, offsets = tensor.itemsize, torch.zeros((), dtype=torch.int64, device="cpu")
    whole = []
    for dim, (count, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if dim < len(indices) and (index := indices[dim]) is not None:
            offsets = offsets + index.long() % count * (stride * size)
        else:
            whole.append((count, stride))
    if not offsets.numel():
        return []
    _, run, dims = regions.strided(0, size, [n for n, _ in whole], [each for _, each in whole])
    places = offsets.flatten().unique() + start
    apart, edge = places.diff() > run, torch.ones(1, dtype=torch.bool, device="cpu")
    firsts, lasts = places[torch.cat([edge, apart])], places[torch.cat([apart, edge])]
    starts, lengths = firsts.tolist(), (lasts - firsts + run).tolist()
    if not dims:
        return regions.of_runs(starts, lengths)
    return [(first, length, dims) for first, length in zip(starts, lengths, strict=True)]
