"""symmem's two kernels that link NVSHMEM's device library. csrc/nvshmem/modules.cpp launches them.

They do what the host library cannot do across the network: atomics, and copies whose sizes are on
the device. Every parameter is a 64-bit integer. Importing this imports Triton.
"""

import functools

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ..._base.errors import BackendUnavailableError
from .device_library import call, extern_libs, is_first_thread

# These are values of signals::Update::Kind.
_FETCH_ADD, _SWAP = tl.constexpr(2), tl.constexpr(3)


@triton.JITFunction
def _update(
    prefix: tl.constexpr,
    word: tl.tensor,
    kind: tl.tensor,
    value: tl.tensor,
    expected: tl.tensor,
    pe: tl.tensor,
) -> tl.tensor:
    if kind == _FETCH_ADD:
        old = call(prefix + "fetch_add", word, value, pe)
    elif kind == _SWAP:
        old = call(prefix + "swap", word, value, pe)
    else:
        old = call(prefix + "compare_swap", word, expected, value, pe)
    return old


@triton.JITFunction
def symmem_atomic(
    word: tl.tensor,
    result: tl.tensor,
    size: tl.tensor,
    kind: tl.tensor,
    value: tl.tensor,
    expected: tl.tensor,
    pe: tl.tensor,
) -> None:
    if is_first_thread():  # Triton has that same thread store a scalar.
        if size == 8:
            wide = _update("nvshmem_uint64_atomic_", word, kind, value, expected, pe)
            tl.store(result.to(tl.pointer_type(tl.int64)), wide)
        else:
            narrow = _update("nvshmem_uint32_atomic_", word, kind, value, expected, pe)
            tl.store(result.to(tl.pointer_type(tl.int32)), narrow)


@triton.JITFunction
def symmem_transfer(segments: tl.tensor, puts: tl.tensor) -> None:
    """Each program copies one collectives::cuda::RemoteCopy."""
    segment = segments.to(tl.pointer_type(tl.int64)) + 4 * tl.program_id(0)
    to = tl.load(segment)
    source = tl.load(segment + 1)
    nbytes = tl.load(segment + 2)
    pe = tl.load(segment + 3)
    if nbytes != 0:
        if puts != 0:
            call("nvshmemx_putmem_block", to, source, nbytes, pe)
        else:
            call("nvshmemx_getmem_block", to, source, nbytes, pe)


_KERNELS = {"symmem_atomic": (symmem_atomic, 1), "symmem_transfer": (symmem_transfer, 8)}


@functools.cache
def compiled(name: str, capability: int) -> CompiledKernel:
    """Compiles a kernel, which takes seconds unless Triton's cache on disk has it."""
    kernel, warps = _KERNELS[name]
    options = {"extern_libs": extern_libs(capability), "num_warps": warps}
    return triton.compile(
        ASTSource(kernel, dict.fromkeys(kernel.arg_names, "i64")),
        target=GPUTarget("cuda", capability, 32),
        # They have no floats, but Triton 3.9 warns the user unless this option is given.
        options=options | {"enable_fp_fusion": True},
    )


def image(name: str, capability: int) -> tuple[bytes, int]:
    """Returns a kernel's machine code, and the number of threads in each of its blocks."""
    kernel = compiled(name, capability)
    if kernel.metadata.shared or getattr(kernel.metadata, "global_scratch_size", 0):
        raise BackendUnavailableError(
            f"Triton {triton.__version__} gave {name} scratch memory, which symmem does not provide"
        )
    return kernel.asm["cubin"], 32 * kernel.metadata.num_warps
