"""Runs a collective on tensors of any layout and size through buffers of a bounded size."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: The most that either buffer holds.
CHUNK_BYTES = 4 << 20


class Slice(NamedTuple):
    """A run of a tensor's elements, counted in row-major order."""

    tensor: Tensor
    start: int
    length: int

    def pair_with(self, row: Tensor, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Parts of the slice from ``offset`` on, each with its place in the flat ``row``."""
        stop = self.start + min(offset + len(row), self.length)
        at = 0
        for part in _parts(self.tensor, self.start + offset, stop):
            yield part, row[at : at + part.numel()].view(part.shape)
            at += part.numel()


def slices(tensor: Tensor, count: int = 1) -> list[Slice]:
    length = tensor.numel() // count
    return [Slice(tensor, index * length, length) for index in range(count)]


def slice_each(tensors: Sequence[Tensor]) -> list[Slice]:
    return [Slice(tensor, 0, tensor.numel()) for tensor in tensors]


def run(
    call: Callable[[Tensor, Tensor], object], targets: list[Slice], sources: list[Slice]
) -> None:
    """Calls ``call(out, given)`` for each chunk, with one contiguous row a slice.

    Short slices are padded. Ranks whose longest slices are equal make the same calls.
    """
    _run(call, targets, sources, len(targets))


def run_in_place(call: Callable[[Tensor], object], tensor: Tensor, *, keep: bool = True) -> None:
    """Calls ``call(chunk)`` for each chunk; ``keep`` copies what it wrote into ``tensor``."""
    _run(lambda chunk, _: call(chunk), slices(tensor) if keep else [], slices(tensor), None)


# Inference mode may write to any tensor, also from a thread whose modes are not the caller's.
@torch.inference_mode()
def _run(
    call: Callable[[Tensor, Tensor], object],
    targets: list[Slice],
    sources: list[Slice],
    out_rows: int | None,
) -> None:
    dtype = sources[0].tensor.dtype
    length = max(each.length for each in (*sources, *targets))
    step = max(1, min(length, CHUNK_BYTES // (dtype.itemsize * max(len(sources), len(targets)))))
    givens = torch.zeros(len(sources) * step, dtype=dtype, device="cpu")
    outs = None if out_rows is None else torch.empty(out_rows * step, dtype=dtype, device="cpu")
    for offset in range(0, length or 1, step):
        count = min(step, length - offset)
        given = givens[: len(sources) * count].view(len(sources), count)
        out = given if outs is None else outs[: len(targets) * count].view(len(targets), count)
        for each, row in zip(sources, given, strict=True):
            for part, place in each.pair_with(row, offset):
                place.copy_(part)
        call(out, given)
        for each, row in zip(targets, out, strict=False):
            for part, place in each.pair_with(row, offset):
                part.copy_(place)


def _parts(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that hold these elements, in order: at most two for each dimension."""
    if start >= stop:
        return
    if tensor.dim() == 1 or tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    width = tensor.numel() // len(tensor)
    first, last = -(-start // width), stop // width  # The rows that are wanted whole.
    if first > last:
        yield from _parts(tensor[last], start % width, stop % width)
        return
    if start % width:
        yield from _parts(tensor[first - 1], start % width, width)
    if first < last:
        yield tensor[first:last]
    if stop % width:
        yield from _parts(tensor[last], 0, stop % width)
