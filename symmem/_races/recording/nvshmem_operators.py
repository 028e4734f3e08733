"""Takes away the order that symmem's kernels for torch's NVSHMEM operators have, and torch's lack.

This is for work on an emulated stream, since that program will run torch's own. They have no
barrier at their start, so a peer may write an output before this rank has made the call. The
uneven ones have none at their end, so a peer may still be reading the input afterwards.
"""

from typing import Any

from ..._runtime import streams
from ..._runtime.context import context
from ..events import FROM_FIRST_CALL, WRITE
from .calls import LoggedCall
from .recorder import Recorder
from .schemas import Schema

#: For each operator, the parameter that peers write.
_WRITTEN_BY_PEERS = {
    "symm_mem.nvshmem_all_to_all": "out",
    "symm_mem.nvshmem_broadcast": "input",
    "symm_mem.all_to_all_vdev": "out_splits_offsets",
    "symm_mem.all_to_all_vdev_2d": "out_splits_offsets",
    "symm_mem.all_to_all_vdev_2d_offset": "out_splits_offsets",
}


def is_emulated(operator: str | None) -> bool:
    return operator in _WRITTEN_BY_PEERS and streams.thread.stream is not None


def log_peers_writes(recorder: Recorder, schema: Schema, args: Any, kwargs: dict[str, Any]) -> None:
    """Is called before the operator runs, which then says itself whether an argument is bad."""
    given = dict(zip(schema.kinds, args, strict=False), **kwargs)
    ranks = tuple(context.groups.resolve(given["group_name"]).world_ranks)
    writers = [rank for at, rank in enumerate(ranks) if given.get("root", at) == at]
    peers: list[tuple[int, ...]] = [(rank,) for rank in writers if rank != recorder.rank]
    touch = recorder.touch_of(WRITE, given[_WRITTEN_BY_PEERS[schema.name]])
    with LoggedCall(recorder, schema.name, (ranks, "NVSHMEM"), ranks) as call:
        call.follows(writers)
        call.label = recorder.label(schema.name, FROM_FIRST_CALL)
        if touch and peers:
            call.parts.append((touch, peers))
