"""Derives from the table of collectives what a rank gives, and what it receives from whom."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._base import _C
from .unseen import is_on_the_cpu

_Form = _C.collectives.Form


class Arrival(NamedTuple):
    """Data from ``sources`` lands in a tensor, or in some elements of a contiguous one."""

    tensor: Tensor | None
    elements: range | None
    sources: Sequence[int]


@dataclasses.dataclass(slots=True)
class DataFlow:
    """One collective's operands, with ranks of its group. One that is in place has only outputs."""

    spec: _C.collectives.CollectiveSpec
    outputs: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()
    root: int = 0
    #: How many rows come from each rank. It is empty if the pieces are equal.
    rows: Sequence[int] = ()
    #: Whether a rank that receives nothing may find partial results in its outputs, as in Gloo.
    clobbers: bool = False

    def given(self, rank: int) -> Sequence[Tensor]:
        if self.spec.only_the_root_gives and rank != self.root:
            return ()
        return self.outputs if self.spec.in_place else self.inputs

    def arrivals(self, rank: int, size: int) -> Iterator[Arrival]:
        """What lands on ``rank``. An empty piece is left out, since nobody need wait for it."""
        form, sources = self.spec.outputs, range(*self.spec.sources(rank, self.root, size))
        if form == _Form.NONE:
            yield Arrival(None, None, sources)
        if not sources:
            yield from (Arrival(out, None, ()) for out in self.outputs if self.clobbers)
            return
        for at, out in enumerate(self.outputs):
            if not out.numel():
                continue
            if form == _Form.ONE:
                yield Arrival(out, None, sources)
            elif form == _Form.LIST:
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
        """Whether the rank's own piece is in its place already, and so is not written."""
        return any(
            is_on_the_cpu(each) and each.data_ptr() == out.data_ptr() + element * out.itemsize
            for each in self.inputs
        )
