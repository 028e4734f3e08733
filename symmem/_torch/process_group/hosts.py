"""The Transport of a group on several hosts: shared memory within each, and Gloo between them."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import _C
from ..._base.errors import (
    AsymmetryError,
    InvalidArgumentError,
    PeerLostError,
    PeerTimeoutError,
    SymmemError,
)
from ..._bootstrap import consensus
from . import chunks
from .chunks import slices
from .gloo import Gloo, as_bytes
from .transport import OneHost, PerRank, describe, unusable

_STEP = "a step within the host"
_SHORT_RECORD = 64  # What a leader's first message holds; the usual record fits.
_GRACE_SECONDS = 2.0  # A leader's followers wait longer than it does, to hear why it gave up.

_GLOO_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "band": dist.ReduceOp.BAND,
    "bor": dist.ReduceOp.BOR,
    "bxor": dist.ReduceOp.BXOR,
}

#: The dtype in which Gloo reduces each that it can.
_WIRE_DTYPES = {
    **{each: each for each in (torch.int8, torch.uint8, torch.int32, torch.int64)},
    **{each: each for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64)},
    **{each: each for each in (torch.complex64, torch.complex128)},
    **dict.fromkeys((torch.bool, torch.int16), torch.int32),
}


class Hosts:
    """Each host's lowest rank is its leader.

    Gloo answers ranks that disagree with a hang or an abort, so every call opens with a round in
    ``group``, which compares them.
    """

    def __init__(
        self,
        rank: int,
        world_ranks: list[int],
        hosts: list[list[int]],
        here: _C.Group,
        leaders: Gloo | None,
        everyone: Gloo,
    ) -> None:
        self._rank = rank
        self._size = len(world_ranks)
        self._hosts = hosts
        self._neighbours = next(host for host in hosts if rank in host)
        self._here = OneHost(here)
        self._leaders = leaders
        self._everyone = everyone
        self._failure: SymmemError | None = None
        self.group = _C.Group.over(rank, world_ranks, self._exchange)

    def close(self) -> None:
        self._disconnect(InvalidArgumentError("the group has been destroyed"), sever=False)
        self.group.close()

    def barrier(self, timeout: float) -> None:
        self.group.gather("barrier", b"", timeout)

    def all_reduce(self, tensor: Tensor, op: str, timeout: float) -> None:
        with self._agreed(describe("all_reduce", tensor, op), timeout, [tensor], op=op):
            self._all_reduce(tensor, op=op, timeout=timeout)

    def reduce(self, tensor: Tensor, op: str, root: int, timeout: float) -> None:
        call = describe("reduce", tensor, op, f"root {root}")
        with self._agreed(call, timeout, [tensor], op=op, root=root):
            all_reduce = partial(self._all_reduce, op=op, timeout=timeout)
            chunks.run_in_place(all_reduce, tensor, keep=self._rank == root)

    def reduce_scatter(self, out: Tensor, tensor: Tensor, op: str, timeout: float) -> None:
        def chunk(own: Tensor, given: Tensor) -> None:
            self._all_reduce(given, op=op, timeout=timeout)
            own.copy_(given[self._rank])

        call = describe("reduce_scatter", tensor, op)
        with self._agreed(call, timeout, [out, tensor], op=op, ratio=self._size):
            chunks.run(chunk, slices(out), slices(tensor, self._size))

    def broadcast(self, tensor: Tensor, root: int, timeout: float) -> None:
        def between(leaders: Gloo) -> None:
            options = dist.BroadcastOptions()
            options.rootRank = next(at for at, host in enumerate(self._hosts) if root in host)
            chunks.run_in_place(
                lambda chunk: leaders.run(
                    lambda gloo: gloo.broadcast([as_bytes(chunk)], options), timeout
                ),
                tensor,
                keep=root not in self._neighbours,
            )

        call = describe("broadcast", tensor, f"root {root}")
        with self._agreed(call, timeout, [tensor], root=root):
            if root in self._neighbours:
                self._here.broadcast(tensor, self._neighbours.index(root), timeout)
            self._lead(between, timeout)
            if root not in self._neighbours:
                self._here.broadcast(tensor, 0, timeout)

    def all_gather(self, out: Tensor, tensor: Tensor, timeout: float) -> None:
        def chunk(rows: Tensor, given: Tensor) -> None:
            ours = given.new_zeros(max(map(len, self._hosts)), given.numel())

            def between(leaders: Gloo) -> None:
                theirs = _gloo_all_gather(leaders, ours, timeout)
                for host, block in zip(self._hosts, theirs, strict=True):
                    for rank, row in zip(host, block, strict=False):
                        rows[rank].copy_(row)

            self._here.all_gather(ours[: len(self._neighbours)], given, timeout)
            self._lead(between, timeout)
            self._here.broadcast(rows, 0, timeout)

        with self._agreed(describe("all_gather", tensor), timeout, [tensor, out], ratio=self._size):
            chunks.run(chunk, slices(out, self._size), slices(tensor))

    def alltoallv(self, call: str, sends: PerRank, receives: PerRank, timeout: float) -> None:
        sent, wanted = (
            [0 if each is None else each.numel() for each in side] for side in (sends, receives)
        )
        tensors = [each for each in (*sends, *receives) if each is not None]
        itemsize = tensors[0].itemsize
        with self._agreed(call, timeout, tensors):
            incoming = torch.empty(self._size, dtype=torch.int64, device="cpu")
            ones = [1] * self._size
            self._all_to_all(incoming, incoming.new_tensor(sent), ones, ones, timeout)

        def compare() -> None:
            for rank, (theirs, ours) in enumerate(zip(incoming.tolist(), wanted, strict=True)):
                if theirs != ours:
                    raise AsymmetryError(
                        f"rank {rank} sends {theirs * itemsize} bytes, but rank {self._rank} "
                        f"expects {ours * itemsize} bytes"
                    )

        consensus.gather(self.group, call, compare, timeout)
        with self._communicating(call), torch.inference_mode():
            given, out = tensors[0].new_empty(sum(sent)), tensors[0].new_empty(sum(wanted))
            for tensor, place in zip(sends, given.split_with_sizes(sent), strict=True):
                if tensor is not None:
                    place.view(tensor.shape).copy_(tensor)
            self._all_to_all(out, given, wanted, sent, timeout)
            for tensor, place in zip(receives, out.split_with_sizes(wanted), strict=True):
                if tensor is not None:
                    tensor.copy_(place.view(tensor.shape))

    def _all_to_all(
        self, out: Tensor, given: Tensor, wanted: list[int], sent: list[int], timeout: float
    ) -> None:
        splits = ([count * given.itemsize for count in side] for side in (wanted, sent))
        arguments = as_bytes(out), as_bytes(given), *splits, dist.AllToAllOptions()
        self._everyone.run(lambda gloo: gloo.alltoall_base(*arguments), timeout)

    def _all_reduce(self, tensor: Tensor, *, op: str, timeout: float) -> None:
        def between(leaders: Gloo, chunk: Tensor) -> None:
            options = dist.AllreduceOptions()
            options.reduceOp = _GLOO_OPS[op]  # type: ignore[assignment]
            wire = chunk.to(_WIRE_DTYPES[chunk.dtype])
            real = torch.view_as_real(wire) if wire.is_complex() else wire
            leaders.run(lambda gloo: gloo.allreduce([real], options), timeout)
            chunk.copy_(wire.div_(self._size) if op == "avg" else wire)

        self._here.reduce(tensor, "sum" if op == "avg" else op, 0, timeout)
        self._lead(lambda leaders: chunks.run_in_place(partial(between, leaders), tensor), timeout)
        self._here.broadcast(tensor, 0, timeout)

    def _lead(self, step: Callable[[Gloo], bytes | None], timeout: float) -> bytes:
        """Runs ``step`` on the leader. Its whole host gets the result, or the error."""
        report = b""
        if self._leaders:
            try:
                report = b"R" + (step(self._leaders) or b"")
            except (PeerLostError, PeerTimeoutError) as error:
                self._leaders.close(error, sever=True)
                report = (b"L" if isinstance(error, PeerLostError) else b"T") + str(error).encode()
        report = self._here.group.gather(_STEP, report, timeout + _GRACE_SECONDS)[0]
        if not report.startswith(b"R"):
            kind = PeerLostError if report.startswith(b"L") else PeerTimeoutError
            raise kind(report[1:].decode())
        return report[1:]

    def _exchange(self, record: bytes, timeout: float, _: Callable[[], bool]) -> list[bytes]:
        """The round behind ``group``. Equal records, which is the usual case, travel once."""

        def between(leaders: Gloo) -> bytes:
            return _pack(_gloo_exchange(leaders, _pack(ours), timeout))

        with self._communicating(None):
            ours = self._here.group.gather(_STEP, record, timeout)
            packed = _unpack(self._lead(between, timeout), len(self._hosts))
        records = [b""] * self._size
        for host, theirs in zip(self._hosts, packed, strict=True):
            for rank, each in zip(host, _unpack(theirs, len(host)), strict=True):
                records[rank] = each
        return records

    def _agreed(
        self,
        call: str,
        timeout: float,
        tensors: list[Tensor],
        *,
        op: str | None = None,
        root: int = 0,
        ratio: int | None = None,
    ) -> contextlib.AbstractContextManager[None]:
        """Raises on all ranks unless they make the same valid call.

        ``ratio`` is how many times the first tensor's size the second must be.
        """

        def check() -> None:
            problem = unusable(*tensors)
            if not 0 <= root < self._size:
                problem = f"root is {root}, but the ranks are 0 to {self._size - 1}"
            if ratio and tensors[1].numel() != ratio * tensors[0].numel():
                share, whole = (tensor.numel() for tensor in tensors)
                problem = f"{ratio} shares of {share} elements do not make a tensor of {whole}"
            if problem or (op and (problem := _irreducible(tensors[0].dtype, op))):
                raise InvalidArgumentError(problem)

        consensus.gather(self.group, call, check, timeout)
        return self._communicating(call)

    @contextlib.contextmanager
    def _communicating(self, call: str | None) -> Iterator[None]:
        """A failure in here ends the group, which ranks on the other hosts learn from Gloo."""
        if earlier := self._failure:
            raise type(earlier)(
                f"this group takes no more collectives; create a new one. Earlier, {earlier}"
            )
        try:
            yield
        except SymmemError as error:
            context = f"{call} failed on rank {self._rank}: " if call else ""
            failure = type(error)(context + _renumber(str(error), self._neighbours))
            self._disconnect(failure, sever=True)
            raise type(failure)(*failure.args) from None
        except BaseException:
            self._disconnect(PeerTimeoutError("a collective was interrupted"), sever=True)
            raise

    def _disconnect(self, why: SymmemError, *, sever: bool) -> None:
        self._failure = self._failure or why
        self._here.close()
        for gloo in (self._leaders, self._everyone):
            if gloo:
                gloo.close(why, sever=sever)


def _irreducible(dtype: torch.dtype, op: str) -> str:
    if dtype.is_complex:
        allowed = {"sum", "avg"}
    elif dtype.is_floating_point:
        allowed = {"sum", "avg", "prod", "min", "max"}
    else:
        allowed = _GLOO_OPS.keys() - {"avg"}
    if dtype in _WIRE_DTYPES and op in allowed:
        return ""
    return f"{op} is not available for {dtype} in a group on several hosts"


def _renumber(message: str, ranks: list[int]) -> str:
    """Rewrites a failure within one host, which counts its ranks from 0, for the whole group."""

    def listed(match: re.Match[str]) -> str:
        spans = ([int(end) for end in span.split("-")] for span in match[2].split(", "))
        places = itertools.chain(*(range(span[0], span[-1] + 1) for span in spans))
        return match[1] + ", ".join(str(ranks[place]) for place in places)

    _, *cause = re.split(r" failed on rank \d+: ", message, maxsplit=1)
    return re.sub(r"(ranks? )(\d+(?:(?:-|, )\d+)*)", listed, cause[0]) if cause else message


def _pack(records: list[bytes]) -> bytes:
    if len(set(records)) == 1:
        return b"=" + records[0]
    return json.dumps([record.decode("latin-1") for record in records]).encode()


def _unpack(packed: bytes, count: int) -> list[bytes]:
    if packed.startswith(b"="):
        return [packed[1:]] * count
    return [text.encode("latin-1") for text in json.loads(packed)]


def _gloo_all_gather(gloo: Gloo, tensor: Tensor, timeout: float) -> Tensor:
    out = tensor.new_empty(gloo.size, *tensor.shape)
    rows = [as_bytes(row) for row in out]
    gloo.run(lambda backend: backend.allgather([rows], [as_bytes(tensor)]), timeout)
    return out


def _gloo_exchange(gloo: Gloo, record: bytes, timeout: float) -> list[bytes]:
    """All-gathers records of any lengths: in one round if all are short, and otherwise in two."""
    framed = len(record).to_bytes(8, "little") + record

    def round_of(width: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(framed[:width].ljust(width)), dtype=torch.uint8)
        return [bytes(row) for row in _gloo_all_gather(gloo, own, timeout).tolist()]

    rows = round_of(_SHORT_RECORD)
    ends = [8 + int.from_bytes(row[:8], "little") for row in rows]
    if max(ends) > _SHORT_RECORD:
        rows = round_of(max(ends))
    return [row[8:end] for row, end in zip(rows, ends, strict=True)]
