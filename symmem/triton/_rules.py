"""NVSHMEM's numbers, and the rules about types that hold on GPUs and CPUs alike."""

from collections.abc import Iterable, Iterator

import torch
import triton
import triton.language as tl

from .._backends.nvshmem.device_library import REDUCIBLE, REDUCTIONS
from .._base.errors import InvalidArgumentError

#: Triton decides this for its own library at import, and so does symmem.
INTERPRETED: bool = triton.knobs.runtime.interpret

CMP_EQ, CMP_NE, CMP_GT, CMP_LE, CMP_LT, CMP_GE = map(tl.constexpr, range(6))
SIGNAL_SET, SIGNAL_ADD = tl.constexpr(9), tl.constexpr(10)

#: symmem and torch both start with this many bytes.
DEFAULT_PAD_SIZE = 9216
PAD_ADVICE = (
    "launch fewer programs; or call set_signal_pad_size before allocating the tensor, and pass "
    "its handle's signal_pad_size to program_barrier"
)


def check_barrier_blocks(num_ctas: int) -> None:
    if num_ctas != 1:
        raise InvalidArgumentError(
            "program_barrier needs num_ctas=1, or it would release the writes of only one of a "
            "program's blocks"
        )


def tensors_in(arguments: Iterable[object]) -> Iterator[torch.Tensor]:
    """The tensors among a launch's arguments."""
    for each in arguments:
        if isinstance(each, tuple):
            yield from tensors_in(each)
        elif isinstance(each, torch.Tensor):
            yield each
        elif isinstance(base := getattr(each, "base", None), torch.Tensor):
            yield base  # This is the tensor behind a descriptor, or behind triton.reinterpret.


def element_of(pointer: tl.dtype, name: str) -> tl.dtype:
    if not pointer.is_ptr():
        raise InvalidArgumentError(f"{name} must be a pointer, not {pointer}")
    return pointer.element_ty


def itemsize(dest: tl.dtype, source: tl.dtype) -> int:
    """The size of the elements that both pointer types must point to."""
    element = element_of(dest, "dest")
    if element != element_of(source, "source"):
        raise InvalidArgumentError(f"dest points to {element}, but source to {source.element_ty}")
    return max(int(element.primitive_bitwidth) // 8, 1)


def word_type(ivar: tl.dtype) -> str:
    """Names the type, as in "int32". As for torch, any other type of that size counts as signed."""
    element = element_of(ivar, "ivar")
    if element.primitive_bitwidth not in (32, 64):
        raise InvalidArgumentError(f"ivar must point to 32 or 64 bits, not to {element}")
    return f"{'u' if element.is_int_unsigned() else ''}int{element.primitive_bitwidth}"


def reduction(dest: tl.dtype, source: tl.dtype, operation: object) -> tuple[str, str]:
    """NVSHMEM's names for the element type and for the operation."""
    itemsize(dest, source)
    name = operation.strip().lower() if isinstance(operation, str) else None
    if name is None or name not in REDUCTIONS:
        raise InvalidArgumentError(f"operation is {operation!r}; expected sum, prod, min or max")
    if dest.element_ty.name not in REDUCIBLE:
        raise InvalidArgumentError(f"NVSHMEM cannot reduce {dest.element_ty}")
    return REDUCIBLE[dest.element_ty.name], name
