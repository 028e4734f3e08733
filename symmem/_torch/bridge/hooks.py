"""What csrc/bindings/bridge/bridge.cpp calls when torch asks its allocator for something."""

import torch
import torch.distributed as dist

from ..._api import tracing
from ..._api.handle import Handle
from ..._api.tensors import storage_address
from ..._base import _C, arguments, compat
from ..._base.errors import InvalidArgumentError, SymmemError
from ..._bootstrap import consensus
from ..._runtime.context import context
from ..._runtime.groups import process_group_of

__all__ = ["Handle", "allocate", "barrier_without_pad", "rendezvous"]


def allocate(device_type: str, index: int, nbytes: int, pad_size: int, group: str | None) -> int:
    """Returns the address of an allocation that is active until torch frees it."""
    heap, world = context.prepare_to_allocate(
        f"{device_type}:{index}" if index >= 0 else device_type
    )
    try:
        arguments.extent(nbytes, "size")
    except SymmemError as error:
        if world and (options := heap.options):
            consensus.refuse(world, "empty", error, options.timeout)
        raise
    return _C.bridge.allocate(heap, nbytes, pad_size, world, group)


# torch may allocate in the middle of a compiled function.
compat.hide_from_compiler(allocate)


def barrier_without_pad(handle: _C.Handle, channel: int, timeout_ms: int) -> None:
    with tracing.untraced("barrier"):
        context.call(_C.bridge.barrier_without_pad, handle, channel, timeout_ms)
    context.note_use(handle.id)


def rendezvous(address: int, name: str | None) -> tuple[_C.Handle, _C.Group, bool]:
    """Returns the handle, its group, and whether its barriers should keep out of the signal pad.

    torch's callers use channel 0 in every group that shares a tensor, and those channels overlap.
    So a subgroup's barrier is a round of the group, unless the rules are the GPU's.
    """
    if name is None:
        raise InvalidArgumentError(
            "group_name is missing: pass it to rendezvous or to empty_strided_p2p"
        )
    # torch keeps a workspace for each group in a global, which is no leak of its user's. It stores
    # the tensor there just before this call.
    if any(storage_address(workspace) == address for workspace in compat.symmetric_workspaces()):
        _C.bridge.mark_persistent(address)
    group = process_group_of(name)
    members = context.groups.resolve(group)
    handle = context.rendezvous(address, 0, members)
    assert handle is not None  # The caller holds a lease.
    options = context.heaps.of(torch.device(handle.device)).options
    local = options is not None and not options.collective
    return handle, members, local and group is not dist.group.WORLD
