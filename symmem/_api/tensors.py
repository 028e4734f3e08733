"""Making symmetric tensors, recognising them, and freeing them early."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._base import _C, arguments, compat, devices, dtypes
from .._base.devices import DeviceLike
from .._base.errors import InUseError, InvalidArgumentError, SymmemError
from .._bootstrap import consensus
from .._runtime.context import context
from .._runtime.settling import settle_or_collect
from . import tracing


def _make(call: str, sizes: Any, dtype: Any, device: object, fill: object = None) -> torch.Tensor:
    if not is_dynamo_compiling() and _C.is_plain():
        return allocate(sizes, dtype, device, fill)
    site = tracing.traced_site()
    if site is None:
        return _allocate_profiled(call, sizes, dtype, device, fill)
    operator = getattr(torch.ops.symmem, call).default
    made: torch.Tensor = operator(
        list(sizes) if isinstance(sizes, Sequence) else [sizes],
        *([fill] if call == "full" else []),
        torch.get_default_dtype() if dtype is None else dtype,
        str(torch.device(_device_name(device))),
        site,
    )
    tracing.note_made(made, site)
    return made


@compat.run_while_compiling
def _device_name(device: object) -> str:
    return str(devices.or_default(device))


def _allocate_profiled(call: str, *given: object) -> torch.Tensor:
    with tracing.profiled(call):
        return allocate(*given)


def allocate(sizes: object, dtype: object, device: object, fill: object = None) -> torch.Tensor:
    heap, world = context.prepare_to_allocate(device)
    try:
        checked = dtypes.checked(torch.get_default_dtype() if dtype is None else dtype)
        if sizes is None:
            raise TypeError("size is missing")
        shape = arguments.shape(sizes, checked, "size")
        pattern = None if fill is None else _bytes_of(fill, checked)
    except (SymmemError, TypeError) as error:
        if world and (options := heap.options):
            consensus.refuse(world, "empty", error, options.timeout)
        raise
    tensor = dtypes.restored(_C.allocate(heap, shape, checked, world), checked)
    if pattern is not None:
        _fill(tensor, pattern)
    return tensor


def _one_shape(size: tuple[object, ...]) -> object:
    return size[0] if len(size) == 1 else size or None


def _bytes_of(fill: object, dtype: torch.dtype) -> torch.Tensor:
    """Makes one element on the CPU before the allocation, so that a bad value changes nothing."""
    if isinstance(fill, int) and fill == 0:
        return torch.zeros(1, dtype=torch.uint8, device="cpu")
    value: Any = fill
    try:
        return torch.full((1,), value, dtype=dtype, device="cpu")
    except TypeError:
        raise TypeError(f"fill_value must be a number, not {type(fill).__name__}") from None
    except (RuntimeError, OverflowError, ValueError) as error:
        raise InvalidArgumentError(f"fill_value does not fit {dtype}: {error}") from None


def _fill(tensor: torch.Tensor, pattern: torch.Tensor) -> None:
    # The tensor is filled as integers, since torch cannot fill every dtype.
    word = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(pattern.itemsize)
    if word is None:
        tensor.fill_(pattern.item())
    elif tensor.numel():
        tensor.view(-1).view(word).fill_(pattern.view(word).item())


def _empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike = None
) -> torch.Tensor:
    """An uninitialised tensor in symmetric memory, which is released when its last view dies.

    ``size`` is integers or one sequence. On the CPU the call is local. On CUDA, and with
    ``strict``, it is collective over the world: same sizes, same order.
    """
    return _make("empty", _one_shape(size), dtype, device)


_empty.__name__ = _empty.__qualname__ = "empty"
empty = _C.accelerate_empty(
    _empty,
    devices.CPU,
    torch.get_default_dtype,
    compat.or_else("count_function_modes", lambda: 1),
    # set_default_tensor_type can also choose the device, but only where torch has CUDA.
    compat.or_else("default_device_type", str) if torch.version.cuda else None,
)


def zeros(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike = None
) -> torch.Tensor:
    """As ``empty``, filled with zeros."""
    return _make("zeros", _one_shape(size), dtype, device, 0)


def full(
    size: int | Sequence[int],
    fill_value: complex,
    *,
    dtype: torch.dtype | None = None,
    device: DeviceLike = None,
) -> torch.Tensor:
    """As ``empty``, filled with ``fill_value``, whose type decides the default dtype."""
    if dtype is None:
        dtype = _dtype_of(fill_value)
    return _make("full", size, dtype, device, () if fill_value is None else fill_value)


def _dtype_of(fill: Any) -> torch.dtype | None:
    if isinstance(fill, bool):
        return torch.bool
    if isinstance(fill, int | torch.SymInt):
        return torch.int64
    if not isinstance(fill, float):
        with contextlib.suppress(TypeError, RuntimeError, OverflowError, ValueError):
            return torch.full((), fill, device="cpu").dtype
    return None


def empty_like(
    input: torch.Tensor, *, dtype: torch.dtype | None = None, device: DeviceLike = None
) -> torch.Tensor:
    """As ``empty``, contiguous, with the shape and by default the dtype and device of ``input``."""
    arguments.tensor(input, "input")
    return empty(
        input.shape,
        dtype=input.dtype if dtype is None else dtype,
        device=input.device if device is None else device,
    )


compat.substitute_in_dynamo(empty, _empty)
# After a graph break, Dynamo would otherwise trace them anew as functions of their own.
compat.hide_from_compiler(_empty, zeros, full, empty_like)
compat.keep_out_of_graphs("symmem's tensors stay where they are allocated", _allocate_profiled)


def storage_address(tensor: torch.Tensor) -> int:
    """Returns 0 for a tensor without plain storage. ``data_ptr()`` is 0 for an empty view too."""
    if type(tensor) is not torch.Tensor and compat.is_fake(tensor):
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):
        return 0


def locate(tensor: torch.Tensor) -> _C.Snapshot | None:
    """Finds the active allocation of this rank that ``tensor`` is a view of."""
    return _C.locate(storage_address(tensor))


def not_symmetric(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name} is not in this rank's symmetric memory; allocate it with symmem.empty()"
    )


def is_symm_mem_tensor(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is a symmetric tensor of this rank, or a view of one. Never raises."""
    return isinstance(tensor, torch.Tensor) and locate(tensor) is not None


def free(tensor: torch.Tensor) -> None:
    """Releases ``tensor`` now, though other names refer to it. It is left with no elements.

    Raises ``InUseError``, and changes nothing, if anything else holds the memory.
    """
    allocation = locate(arguments.tensor(tensor, "tensor"))
    if allocation is None:
        raise not_symmetric("tensor")
    whole = (
        storage_address(tensor) == allocation.address
        and tensor.nbytes == allocation.nbytes
        and tensor.is_contiguous()
        # What torch allocates through the bridge is recorded as bytes.
        and (
            dtypes.name_of(tensor.dtype) == allocation.dtype
            or _C.bridge.contains(allocation.address)
        )
    )
    if compat.is_view(tensor) or not whole:
        raise InvalidArgumentError(
            f"tensor is a view; pass the tensor that was allocated at {allocation.site}"
        )
    is_alone = settle_or_collect(lambda: _other_holder(tensor) is None)
    if not is_alone and (holder := _other_holder(tensor)):
        raise InUseError(
            f"cannot free the tensor allocated at {allocation.site}: {holder} holds it"
        )
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _storage_counts(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return compat.storage_use_count(storage), sys.getrefcount(storage)


def _other_holder(tensor: torch.Tensor) -> str | None:
    allocation = locate(tensor)
    if allocation is not None and allocation.leases > 1:
        return "a peer or signal-pad view, one of torch's handles, or a call that is under way,"
    # What these counts are for a tensor that nothing else holds depends on torch's version.
    alone = torch.empty(1, device="cpu")
    users, references = _storage_counts(tensor)
    usual_users, usual_references = _storage_counts(alone)
    if users > usual_users:
        return "a view or a NumPy array"
    if references > usual_references:
        return "its storage object"
    if compat.tensor_use_count(tensor) > compat.tensor_use_count(alone):
        return "autograd, a DLPack export or an unfinished collective"
    return None
