"""The Network of a group on several hosts: shared memory within each, and Gloo between them."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import _C
from ..._base.errors import (
    InvalidArgumentError,
    OutOfMemoryError,
    PeerLostError,
    PeerTimeoutError,
    SymmemError,
)
from .gloo import Gloo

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

#: The dtypes that are widened to be reduced: Gloo lacks them, or a host's sum could overflow.
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.int16), torch.int32),
}


class Hosts:
    """Each host's lowest rank is its leader.

    The engine calls the collectives, through csrc/bindings/network.cpp, once the ranks have agreed
    on a call in a round of ``group``. Each takes part of a tensor from ``buffer``.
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
        self._here = here
        self._leaders = leaders
        self._everyone = everyone
        self._failure: SymmemError | None = None
        self.group = _C.Group.over(rank, world_ranks, self._exchange)

    def close(self) -> None:
        self._disconnect(InvalidArgumentError("the group has been destroyed"), sever=False)
        self.group.close()

    def buffer(self, nbytes: int) -> Tensor:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        except RuntimeError:
            raise OutOfMemoryError(f"cannot allocate a buffer of {nbytes} bytes") from None

    def all_reduce(self, data: Tensor, dtype: torch.dtype, op: str, timeout: float) -> None:
        def between(leaders: Gloo) -> None:
            options = dist.AllreduceOptions()
            options.reduceOp = _GLOO_OPS[op]  # type: ignore[assignment]
            real = torch.view_as_real(wide) if wide.is_complex() else wide
            leaders.run(lambda gloo: gloo.allreduce([real], options), timeout)
            if op == "avg":
                real.div_(self._size)
            if wide is not tensor:
                tensor.copy_(wide)

        with self._communicating():
            tensor = data.view(dtype)
            wide = tensor.to(_WIDER.get(dtype, dtype))
            _C.collectives.reduce(self._here, wide, "sum" if op == "avg" else op, 0, timeout)
            self._lead(between, timeout)
            _C.collectives.broadcast(self._here, data, 0, timeout)

    def broadcast(self, data: Tensor, root: int, timeout: float) -> None:
        def between(leaders: Gloo) -> None:
            options = dist.BroadcastOptions()
            options.rootRank = next(at for at, host in enumerate(self._hosts) if root in host)
            leaders.run(lambda gloo: gloo.broadcast([data], options), timeout)

        with self._communicating():
            if root in self._neighbours:
                _C.collectives.broadcast(self._here, data, self._neighbours.index(root), timeout)
            self._lead(between, timeout)
            if root not in self._neighbours:
                _C.collectives.broadcast(self._here, data, 0, timeout)

    def all_gather(self, data: Tensor, timeout: float) -> None:
        def between(leaders: Gloo) -> None:
            theirs = _gloo_all_gather(leaders, ours, timeout)
            for host, block in zip(self._hosts, theirs, strict=True):
                rows[host] = block[: len(host)]

        with self._communicating():
            rows = data.view(self._size, -1)
            ours = rows.new_zeros(max(map(len, self._hosts)), rows.size(1))
            here = ours[: len(self._neighbours)]
            _C.collectives.all_gather(self._here, here, rows[self._rank], timeout)
            self._lead(between, timeout)
            _C.collectives.broadcast(self._here, data, 0, timeout)

    def all_to_all(
        self, out: Tensor, data: Tensor, wanted: list[int], sent: list[int], timeout: float
    ) -> None:
        with self._communicating():
            arguments = out, data, wanted, sent, dist.AllToAllOptions()
            self._everyone.run(lambda gloo: gloo.alltoall_base(*arguments), timeout)

    def _lead(self, step: Callable[[Gloo], bytes | None], timeout: float) -> bytes:
        """Runs ``step`` on the leader. Its whole host gets the result, or the error."""
        report = b""
        if self._leaders:
            try:
                report = b"R" + (step(self._leaders) or b"")
            except (PeerLostError, PeerTimeoutError) as error:
                self._leaders.close(error, sever=True)
                report = (b"L" if isinstance(error, PeerLostError) else b"T") + str(error).encode()
        report = self._here.gather(_STEP, report, timeout + _GRACE_SECONDS)[0]
        if not report.startswith(b"R"):
            kind = PeerLostError if report.startswith(b"L") else PeerTimeoutError
            raise kind(report[1:].decode())
        return report[1:]

    def _exchange(self, record: bytes, timeout: float, _: Callable[[], bool]) -> list[bytes]:
        """The round behind ``group``. Equal records, which is the usual case, travel once."""

        def between(leaders: Gloo) -> bytes:
            return _pack(_gloo_exchange(leaders, _pack(ours), timeout))

        with self._communicating():
            ours = self._here.gather(_STEP, record, timeout)
            packed = _unpack(self._lead(between, timeout), len(self._hosts))
        records = [b""] * self._size
        for host, theirs in zip(self._hosts, packed, strict=True):
            for rank, each in zip(host, _unpack(theirs, len(host)), strict=True):
                records[rank] = each
        return records

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        """A failure in here ends the group, which ranks on the other hosts learn from Gloo."""
        if earlier := self._failure:
            raise type(earlier)(
                f"this group takes no more collectives; create a new one. Earlier, {earlier}"
            )
        try:
            yield
        except SymmemError as error:
            failure = type(error)(_renumber(str(error), self._neighbours))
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
    gloo.run(lambda backend: backend.allgather([list(out)], [tensor]), timeout)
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
