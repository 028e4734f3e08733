"""Each collective's flow of data: what a rank gives, and what it receives from whom."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._base import _C

Kind = _C.engine.Kind

_REDUCTIONS = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER, Kind.REDUCE_SCATTER_LIST)
_TO_THE_ROOT = (Kind.REDUCE, Kind.GATHER, Kind.GATHER_LIST)
_FROM_THE_ROOT = (Kind.BROADCAST, Kind.SCATTER_LIST)
_LISTS = (Kind.ALL_GATHER_LIST, Kind.GATHER_LIST, Kind.ALL_TO_ALL_LIST)


class Arrival(NamedTuple):
    """Data from ``sources`` lands in a tensor, or in some elements of a contiguous one."""

    tensor: Tensor | None
    elements: range | None
    sources: Sequence[int]


@dataclasses.dataclass(slots=True)
class Operation:
    """Ranks are in the group. A collective that works in place has only outputs."""

    kind: Kind
    outputs: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()
    root: int = 0
    #: The rows that come from each rank, unless they are equal pieces.
    rows: Sequence[int] = ()
    #: Whether a rank that receives nothing may find partial results in its outputs.
    spoils: bool = False

    def given(self, rank: int) -> Sequence[Tensor]:
        if self.kind in _FROM_THE_ROOT and rank != self.root:
            return ()
        in_place = self.kind in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST)
        return self.outputs if in_place else self.inputs

    def arrivals(self, rank: int, size: int) -> Iterator[Arrival]:
        """An empty piece is left out, since nobody need wait for it."""
        kind = self.kind
        if kind is Kind.BARRIER:
            yield Arrival(None, None, range(size))
        if kind in _TO_THE_ROOT if rank != self.root else kind is Kind.BROADCAST:
            yield from (Arrival(out, None, ()) for out in self.outputs if self.spoils)
            return
        for at, out in enumerate(self.outputs):
            if not out.numel():
                continue
            if kind in _REDUCTIONS:
                yield Arrival(out, None, range(size))
            elif kind in _FROM_THE_ROOT:
                yield Arrival(out, None, [self.root])
            elif kind in _LISTS:
                if at != rank or not self._is_an_input(out, 0):
                    yield Arrival(out, None, [at])
            else:
                yield from self._pieces(out, rank, size)

    def _pieces(self, out: Tensor, rank: int, size: int) -> Iterator[Arrival]:
        row = out.numel() // len(out) if self.rows else 0
        counts = [rows * row for rows in self.rows] or [out.numel() // size] * size
        if not out.is_contiguous():
            yield Arrival(out, None, [source for source, count in enumerate(counts) if count])
            return
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        for source, (first, end) in enumerate(bounds):
            if first < end and (source != rank or not self._is_an_input(out, first)):
                yield Arrival(out, range(first, end), [source])

    def _is_an_input(self, out: Tensor, element: int) -> bool:
        """A rank's own piece stays as it is if it is in its place already."""
        return any(
            each.is_cpu and each.data_ptr() == out.data_ptr() + element * out.itemsize
            for each in self.inputs
        )
