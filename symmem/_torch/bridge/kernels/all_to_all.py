"""The all-to-all ops, with which a mixture of experts dispatches tokens and combines them again.

In the uneven ones, a rank has one run of rows for each rank and each of a rank's experts. It tells
each receiver where its runs lie, and the receiver copies them straight from the sender's input.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .... import ops
from ...._api.handle import Handle
from .op_call import OpCall


class _RowRange(NamedTuple):
    """Rows that a peer has for this rank."""

    sender: int
    rows: int
    #: In bytes from the start of the sender's allocation.
    start: int


class _UnevenAllToAll:
    """The steps that the uneven ops share."""

    def __init__(
        self, call: OpCall, input: Tensor, out: Tensor, given: Tensor, told: Tensor
    ) -> None:
        call.contiguous(input=input, out=out, in_splits=given, out_splits_offsets=told)
        call.same_dtype(input, out=out)
        if given.dtype != torch.int64 or told.dtype != torch.int64:
            call.refuse("splits and offsets must be int64")
        if not (input.dim() and out.dim()) or _row_bytes(input) != _row_bytes(out):
            call.refuse("input and out must have rows, of the same size")
        if input.data_ptr() < _end(out) and out.data_ptr() < _end(input):
            call.refuse("input and out must not overlap")
        self._call, self._input, self._out, self._given, self._told = call, input, out, given, told

    def announce(self, splits: Tensor, offsets: Tensor) -> list[list[_RowRange]]:
        """Takes this rank's runs by receiver and expert; returns theirs by sender and expert."""
        call, input = self._call, self._input
        for rows, offset in zip(splits.flatten().tolist(), offsets.flatten().tolist(), strict=True):
            if rows < 0:
                call.refuse(f"a split is negative: {rows}")
            if rows and not 0 <= offset <= len(input) - rows:
                call.refuse(
                    f"splits reach rows {offset} to {offset + rows} of {len(input)} in input"
                )
        self._source: Handle = call.join(
            input=input, out=self._out, in_splits=self._given, out_splits_offsets=self._told
        )[0]
        runs = torch.stack([splits, self._source.offset + offsets * _row_bytes(input)], dim=-1)
        theirs = torch.empty_like(runs)
        call.run("all_to_all", theirs, runs)
        return [
            [_RowRange(sender, *run) for run in by_expert]
            for sender, by_expert in enumerate(theirs.tolist())
        ]

    def receive(self, bins: Iterable[Iterable[_RowRange]], alignment: int | None = None) -> None:
        """Lays the runs end to end. With an alignment, each bin takes a positive multiple of it."""
        call, out, row = self._call, self._out, _row_bytes(self._out)
        placed: list[tuple[_RowRange, int]] = []
        end = 0
        for runs in bins:
            first = end
            for run in runs:
                placed.append((run, end))
                end += run.rows
            if alignment:
                end = first + max(-(-(end - first) // alignment), 1) * alignment
        needed = max((at + run.rows for run, at in placed if run.rows), default=0)
        if needed > len(out) or end >= 1 << 63:
            call.refuse(f"out has {len(out)} rows, but what it is sent needs {needed or end}")
        call.group.gather(f"{call.name} of rows of {row} bytes of {out.dtype}", b"", call.timeout)

        size = [self._source.buffer_size]
        inputs = [self._source.get_buffer(rank, size, torch.uint8) for rank in range(call.size)]
        for run, at in placed:
            if nbytes := run.rows * row:
                source = inputs[run.sender][run.start : run.start + nbytes]
                out[at : at + run.rows].view(-1).view(torch.uint8).copy_(source)
        call.run("barrier")  # Now the inputs may change.
        table = [[run.rows for run, _ in placed], [at for _, at in placed]]
        self._told.copy_(self._told.new_tensor(table).view(self._told.shape))


def _row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + tensor.nbytes


def _end_to_end(splits: Tensor) -> Tensor:
    return splits.flatten().cumsum(0).view(splits.shape) - splits


def nvshmem_all_to_all(input: Tensor, out: Tensor, group_name: str) -> Tensor:
    call = OpCall("nvshmem_all_to_all", group_name)
    call.contiguous(input=input, out=out)
    call.join(input=input, out=out)
    return ops.all_to_all(out, input, group_name)


def all_to_all_vdev(
    input: Tensor, out: Tensor, in_splits: Tensor, out_splits_offsets: Tensor, group_name: str
) -> None:
    call = OpCall("all_to_all_vdev", group_name)
    exchange = _UnevenAllToAll(call, input, out, in_splits, out_splits_offsets)
    if (in_splits.numel(), out_splits_offsets.numel()) != (call.size, 2 * call.size):
        call.refuse(f"in_splits must be [{call.size}], and out_splits_offsets [2, {call.size}]")
    splits = in_splits.view(call.size, 1)
    exchange.receive(exchange.announce(splits, _end_to_end(splits)))


def all_to_all_vdev_2d(
    input: Tensor,
    out: Tensor,
    in_splits: Tensor,
    out_splits_offsets: Tensor,
    group_name: str,
    major_align: int | None = None,
) -> None:
    """Sends rows that are in rank-major order, and receives them in expert-major order."""
    call = OpCall("all_to_all_vdev_2d", group_name)
    exchange = _UnevenAllToAll(call, input, out, in_splits, out_splits_offsets)
    if major_align is not None and major_align <= 0:
        call.refuse(f"major_align must be positive, not {major_align}")
    count = in_splits.numel()
    call.shaped((count,), in_splits=in_splits)
    call.shaped((2, count), out_splits_offsets=out_splits_offsets)
    call.divisible("the number of splits", count)
    splits = in_splits.view(call.size, count // call.size)
    by_sender = exchange.announce(splits, _end_to_end(splits))
    exchange.receive(zip(*by_sender, strict=True), major_align or 1)


def all_to_all_vdev_2d_offset(
    input: Tensor,
    out: Tensor,
    in_splits_offsets: Tensor,
    out_splits_offsets: Tensor,
    group_name: str,
) -> None:
    """Sends rows in expert-major order, with gaps, and receives them in rank-major order."""
    call = OpCall("all_to_all_vdev_2d_offset", group_name)
    exchange = _UnevenAllToAll(call, input, out, in_splits_offsets, out_splits_offsets)
    count = in_splits_offsets.numel() // 2
    tables = {"in_splits_offsets": in_splits_offsets, "out_splits_offsets": out_splits_offsets}
    call.shaped((2, count), **tables)
    call.divisible("the number of splits", count)
    splits, offsets = in_splits_offsets.view(2, count // call.size, call.size).transpose(1, 2)
    exchange.receive(exchange.announce(splits, offsets))


KERNELS = (all_to_all_vdev, all_to_all_vdev_2d, all_to_all_vdev_2d_offset, nvshmem_all_to_all)
