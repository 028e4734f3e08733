"""What csrc/bindings/bridge.cpp calls when torch asks its allocator for something."""

import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as torch_api

from .. import _C, _arguments, _groups, _heaps, _runtime
from .._errors import InvalidArgumentError, SymmemError
from .._groups import verdict
from .._handle import Handle, join
from .._uses import note

__all__ = ["Handle", "allocate", "note", "rendezvous"]


def allocate(device_type: str, index: int, nbytes: int, pad_size: int, group: str | None) -> int:
    """Returns the address of an allocation that is active until torch frees it."""
    heap, world = _runtime.prepare_to_allocate(
        f"{device_type}:{index}" if index >= 0 else device_type
    )
    try:
        _arguments.extent(nbytes, "size")
    except SymmemError as error:
        if world and (options := heap.options):
            verdict.refuse(world, "empty", error, options.timeout)
        raise
    if not _is_for_workspace():
        return _C.bridge.hold(heap, nbytes, pad_size, world, group)
    previous = _C.set_persistent(True)
    try:
        return _C.bridge.hold(heap, nbytes, pad_size, world, group)
    finally:
        _C.set_persistent(previous)


def _is_for_workspace() -> bool:
    """torch keeps a workspace for each group in a global, which is no leak of its user's."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code is torch_api.get_symm_mem_workspace.__code__


def rendezvous(address: int, name: str | None) -> tuple[_C.Handle, _C.Group, bool]:
    """Returns the handle, its group, and whether its barriers should keep out of the signal pad.

    torch's callers use channel 0 in every group that shares a tensor, and those channels overlap.
    So a subgroup's barrier is a round of the group, unless the rules are the GPU's.
    """
    if name is None:
        raise InvalidArgumentError(
            "group_name is missing: pass it to rendezvous or to empty_strided_p2p"
        )
    group = _groups.process_group_of(name)
    members = _groups.resolve(group)
    handle = join(address, 0, members)
    assert handle is not None  # The caller holds a lease.
    options = _heaps.of(torch.device(handle.device)).options
    local = options is not None and not options.collective
    return handle, members, local and group is not dist.group.WORLD
