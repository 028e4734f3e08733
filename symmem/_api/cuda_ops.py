"""symmem.ops on CUDA: NVSHMEM's on-stream calls. symmem/ops.py has checked the arguments.

NVSHMEM moves data only between symmetric addresses that are equal on all ranks. Where the operands
are such, they are passed as they are; otherwise they go through the workspace, a chunk at a time.

A reduction is an all-to-all, a local reduction and, for ``all_reduce``, an all-gather. NVSHMEM's
own would add in a different order on each rank, and its reduce-scatter aborts on large inputs.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from .._backends.nvshmem.backend import NvshmemBackend
from .._base import _C, cuda, dtypes
from .._base.errors import BackendUnavailableError, InvalidArgumentError, SymmemError
from .._base.raw import as_bytes
from .._bootstrap import consensus
from .._runtime.context import context
from .._runtime.groups import GroupLike
from .cuda_reductions import reduce_rows
from .handle import Handle

_Movement = _C.nvshmem.Movement

_ALIGNMENT = 16  # Of the widest element, and of the copies in NVSHMEM's kernels.
_HALF = _C.nvshmem.WORKSPACE_BYTES // 2
_LARGEST_DIRECT = 1 << 30  # NVSHMEM's kernels keep some offsets in an int.
_NOT_DIRECT = (1, 1)


def _round_up(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    return -one.nbytes < one.data_ptr() - other.data_ptr() < other.nbytes


def _copy(to: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():
        to.copy_(source.clone() if _overlap(to, source) else source)


def _check_device(running: NvshmemBackend, **tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.numel() and not cuda.is_on(tensor, running.index):
            raise InvalidArgumentError(
                f"{name} is on {tensor.device}, but symmem runs on {running.heap.device}"
            )


@contextlib.contextmanager
def _exclusive(running: NvshmemBackend, stream: int) -> Iterator[None]:
    """The workspace and the teams serve one operation at a time, whichever stream it is on."""
    session = running.session
    with running.lock, torch.inference_mode():  # In which any tensor may be written.
        if session.capturing(stream):
            yield  # A graph cannot depend on work outside it.
            return
        session.follow_mark(stream)
        try:
            yield
        finally:
            session.mark(stream)


class _Collective:
    """A collective that every rank of the group has agreed to. ``out`` and ``source`` are bytes."""

    def __init__(
        self,
        running: NvshmemBackend,
        group: _C.Group,
        team: int,
        operands: tuple[torch.Tensor, torch.Tensor],
        *,
        direct: bool,
    ) -> None:
        self._session, self._team, self.stream = running.session, team, running.stream()
        self.rank, self.ranks, self.direct = group.rank, group.size, direct
        self.out, self.source = operands
        self.inbox, self.outbox = running.workspace.split(_HALF)
        #: The widest piece of which half of the workspace holds one for each rank.
        self.width = _HALF // self.ranks // _ALIGNMENT * _ALIGNMENT

    def move(
        self, movement: _Movement, to: torch.Tensor, source: torch.Tensor, piece: int, root: int = 0
    ) -> None:
        self._session.move(
            movement, self._team, to.data_ptr(), source.data_ptr(), piece, root, self.stream
        )

    def rows(self, half: torch.Tensor, width: int) -> torch.Tensor:
        """One row of ``width`` bytes for each rank, padded to the alignment."""
        return half[: self.ranks * _round_up(width)].view(self.ranks, -1)[:, :width]

    def exchange(self, width: int) -> torch.Tensor:
        """Sends each row of the outbox to its rank, and returns the rows that arrive."""
        self.move(_Movement.all_to_all, self.inbox, self.outbox, _round_up(width))
        return self.rows(self.inbox, width)

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        """Returns every rank's ``piece``, as rows."""
        self.outbox[: len(piece)].copy_(piece)
        self.move(_Movement.all_gather, self.inbox, self.outbox, _round_up(len(piece)))
        return self.rows(self.inbox, len(piece))

    def columns(self, piece: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """``out`` and ``source`` as rows of ``piece`` bytes, in strips that fit the workspace."""
        source = self.source
        # A strip is read before it is written, so an overlap of whole rows does no harm.
        if _overlap(self.out, source) and (self.out.data_ptr() - source.data_ptr()) % piece:
            source = source.clone()
        return zip(
            self.out.view(-1, piece).split(self.width, dim=1),
            source.view(-1, piece).split(self.width, dim=1),
            strict=True,
        )


def _offsets(running: NvshmemBackend, *operands: torch.Tensor) -> tuple[int, int]:
    """Where the operands are in NVSHMEM's heap, if it can take them as they are."""
    for each in operands:
        if (each.data_ptr() | each.nbytes) % _ALIGNMENT or each.nbytes > _LARGEST_DIRECT:
            return _NOT_DIRECT
        if not running.contains(each.data_ptr()):
            return _NOT_DIRECT
    out, source = ((each.data_ptr() - running.workspace.data_ptr()) % 2**64 for each in operands)
    return out, source


def _run(
    name: str,
    body: Callable[[_Collective], None],
    group: GroupLike,
    out: torch.Tensor,
    tensor: torch.Tensor,
    op: str = "",
    root: int | None = None,
) -> None:
    members, running = context.groups.resolve(group), context.nvshmem.running
    signature = (name, tensor.nbytes, dtypes.name_of(tensor.dtype), f"{op} on CUDA".strip(), root)
    if running is None or not tensor.numel():
        _C.nvshmem.agree(members, *signature, _NOT_DIRECT, context.heaps.timeout())
        return
    out_bytes, source = as_bytes(out), as_bytes(tensor)
    try:
        running.check_world()
        running.session.check_usable()
        _check_device(running, out=out, tensor=tensor)
        team = running.session.team_of(members)
        if members.size > 1 and running.session.capturing(running.stream()):
            _check_warm(running, name, team, tensor.nbytes)
    except SymmemError as error:
        consensus.refuse(members, name, error, running.timeout)
    apart = root is not None or not _overlap(out_bytes, source)
    offsets = _offsets(running, out_bytes, source) if apart else _NOT_DIRECT
    alike = _C.nvshmem.agree(members, *signature, offsets, running.timeout)

    if members.size == 1:
        if out is not tensor:
            _copy(out_bytes, source)
        return
    if team is None or running.session.limited:
        team = _required_team(running, members, name)
    call = _Collective(
        running, members, team, (out_bytes, source), direct=alike and offsets != _NOT_DIRECT
    )
    with _exclusive(running, call.stream):
        body(call)
        running.warm[name, team] = max(running.warm.get((name, team), 0), tensor.nbytes)


def _check_warm(running: NvshmemBackend, name: str, team: int | None, nbytes: int) -> None:
    # NVSHMEM sets a large collective up at its first use, and ends the process if that is captured.
    if team is None or running.warm.get((name, team), 0) < nbytes:
        raise SymmemError(
            f"{name} must run once in this group, with at least {nbytes} bytes, before it is "
            "captured in a CUDA graph"
        )


def _required_team(running: NvshmemBackend, group: _C.Group, name: str) -> int:
    if running.session.limited:
        raise BackendUnavailableError(
            f"{name} is not available while ranks share a GPU without MPS; put, get, signals and "
            "barriers are"
        )
    if (team := running.make_team(group)) is None:
        raise BackendUnavailableError(
            f"{name} needs an NVSHMEM team for this group, and there is no room for another: "
            f"start the job with NVSHMEM_MAX_TEAMS above {running.teams}"
        )
    return team


def all_reduce(tensor: torch.Tensor, op: str, group: GroupLike) -> None:
    def body(call: _Collective) -> None:
        for chunk in call.out.split(call.width * call.ranks):
            # The last rows may be short, or empty. What is reduced beyond the chunk is dropped.
            width = _round_up(-(-len(chunk) // call.ranks))
            call.outbox[: len(chunk)].copy_(chunk)
            call.gather(reduce_rows(call.exchange(width), tensor.dtype, op))
            chunk.copy_(call.inbox[: len(chunk)])

    _run("all_reduce", body, group, tensor, tensor, op)


def broadcast(tensor: torch.Tensor, root: int, group: GroupLike) -> None:
    def body(call: _Collective) -> None:
        if call.direct:
            call.move(_Movement.broadcast, call.out, call.out, len(call.out), root)
            return
        for chunk in call.out.split(_HALF):
            if call.rank == root:
                call.outbox[: len(chunk)].copy_(chunk)
            call.move(_Movement.broadcast, call.inbox, call.outbox, _round_up(len(chunk)), root)
            if call.rank != root:
                chunk.copy_(call.inbox[: len(chunk)])

    _run("broadcast", body, group, tensor, tensor, root=root)


def all_gather(out: torch.Tensor, tensor: torch.Tensor, group: GroupLike) -> None:
    def body(call: _Collective) -> None:
        if call.direct:
            call.move(_Movement.all_gather, call.out, call.source, len(call.source))
            return
        for to, source in call.columns(len(call.source)):
            to.copy_(call.gather(source[0]))

    _run("all_gather", body, group, out, tensor)


def reduce_scatter(out: torch.Tensor, tensor: torch.Tensor, op: str, group: GroupLike) -> None:
    def body(call: _Collective) -> None:
        for to, source in call.columns(len(call.out)):
            width = source.size(1)
            call.rows(call.outbox, width).copy_(source)
            to[0].copy_(reduce_rows(call.exchange(width), tensor.dtype, op))

    _run("reduce_scatter", body, group, out, tensor, op)


def all_to_all(out: torch.Tensor, tensor: torch.Tensor, group: GroupLike) -> None:
    def body(call: _Collective) -> None:
        piece = len(call.out) // call.ranks
        if call.direct and piece % _ALIGNMENT == 0:
            call.move(_Movement.all_to_all, call.out, call.source, piece)
            return
        for to, source in call.columns(piece):
            width = source.size(1)
            call.rows(call.outbox, width).copy_(source)
            to.copy_(call.exchange(width))

    _run("all_to_all", body, group, out, tensor)


def put(src: torch.Tensor, hdl: Handle, peer: int, start: int) -> None:
    """``start`` is in bytes from the allocation's start."""
    _one_sided(src, hdl, peer, start, sending=True)


def get(dst: torch.Tensor, hdl: Handle, peer: int, start: int) -> None:
    """``start`` is in bytes from the allocation's start."""
    _one_sided(dst, hdl, peer, start, sending=False)


def _one_sided(tensor: torch.Tensor, hdl: Handle, peer: int, start: int, *, sending: bool) -> None:
    # This view keeps the allocation active until the work is queued, and names the remote side.
    own = hdl.get_buffer(hdl.rank, [tensor.nbytes], torch.uint8, start)
    running = context.nvshmem.running
    assert running is not None  # The heap cannot close while the allocation is active.
    _check_device(running, **{"src" if sending else "dst": tensor})
    session, local, stream = running.session, as_bytes(tensor), running.stream()
    session.check_usable()
    if not tensor.numel():
        return
    if peer == hdl.rank and _overlap(own, local):
        _copy(*((own, local) if sending else (local, own)))
        return
    pe = _C.nvshmem.world_rank(hdl._native, peer)

    def transfer(here: torch.Tensor, there: torch.Tensor) -> None:
        if sending:
            session.put(there.data_ptr(), here.data_ptr(), len(here), pe, stream)
        else:
            session.get(here.data_ptr(), there.data_ptr(), len(here), pe, stream)

    if hdl.buffer_ptrs[peer] or running.contains(local.data_ptr()):
        transfer(local, own)
        return
    with _exclusive(
        running, stream
    ):  # The network reaches only symmetric memory, on this side too.
        for here, there in zip(local.split(_HALF), own.split(_HALF), strict=True):
            staged = running.workspace[: len(here)]
            if sending:
                staged.copy_(here)
            transfer(staged, there)
            if not sending:
                here.copy_(staged)
