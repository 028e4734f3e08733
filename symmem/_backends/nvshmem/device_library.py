"""Calls from Triton into NVSHMEM's device library. Importing this imports Triton.

Triton runs a program on a block of threads, and every thread makes every call. That suits the
functions that end in ``_block``. Any other function with an effect goes through ``call_once``.
"""

from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from . import libraries

_NAME = "libnvshmem_device"

#: NVSHMEM's name for each element type that it can reduce.
REDUCIBLE = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{"fp16": "half", "bf16": "bfloat16", "fp32": "float", "fp64": "double"},
}
REDUCTIONS = ("sum", "prod", "min", "max")

#: The result and the parameters of each function, as LLVM writes them.
SIGNATURES = {
    "nvshmem_my_pe": "i32",
    "nvshmem_n_pes": "i32",
    "nvshmem_team_n_pes": "i32 i32",
    "nvshmem_ptr": "ptr ptr i32",
    "nvshmem_fence": "void",
    "nvshmem_quiet": "void",
    "nvshmem_signal_wait_until": "i64 ptr i32 i64",
    "nvshmemx_signal_op": "void ptr i64 i32 i32",
    "nvshmemx_putmem_block": "void ptr ptr i64 i32",
    "nvshmemx_getmem_block": "void ptr ptr i64 i32",
    "nvshmemx_getmem_nbi_block": "void ptr ptr i64 i32",
    "nvshmemx_putmem_signal_block": "void ptr ptr i64 ptr i64 i32 i32",
    "nvshmemx_barrier_block": "i32 i32",
    "nvshmemx_barrier_all_block": "void",
    "nvshmemx_sync_all_block": "void",
    "nvshmemx_alltoallmem_block": "i32 i32 ptr ptr i64",
    "nvshmemx_broadcastmem_block": "i32 i32 ptr ptr i64 i32",
    **{
        f"nvshmemx_{element}_{reduction}_reduce_block": "i32 i32 ptr ptr i64"
        for element in REDUCIBLE.values()
        for reduction in REDUCTIONS
    },
    **{
        name.format(bits): signature.format(f"i{bits}")
        for bits in (32, 64)
        for name, signature in {
            "nvshmem_int{}_wait_until": "void ptr i32 {0}",
            "nvshmem_uint{}_wait_until": "void ptr i32 {0}",
            "nvshmem_uint{}_atomic_fetch_add": "{0} ptr {0} i32",
            "nvshmem_uint{}_atomic_swap": "{0} ptr {0} i32",
            "nvshmem_uint{}_atomic_compare_swap": "{0} ptr {0} {0} i32",
        }.items()
    },
}

# The library's pointers are generic, in address space 0. From 3.9 Triton names the spaces, and
# calls that one after its own use for it.
_SPACES_HAVE_NAMES = isinstance(tl.pointer_type(tl.int8).address_space, str)
_GENERIC = tl.pointer_type(tl.int8, "descriptor" if _SPACES_HAVE_NAMES else 0)
# Triton has no void, and LLVM drops a result that nothing uses.
_TYPES = {"i32": tl.int32, "i64": tl.int64, "ptr": _GENERIC, "void": tl.int32}


def _bitcode_for(capability: int) -> Path:
    """Finds the newest build that the device can run. NVSHMEM 3.4.5 has one for all devices."""
    default = libraries.find_device_library()
    builds = (default.with_stem(f"{default.stem}_sm_{each}") for each in range(capability, 0, -1))
    return next((each for each in builds if each.is_file()), default)


def extern_libs(capability: int, without_atomics: frozenset[int] = frozenset()) -> dict[str, str]:
    """The option with which Triton links the library, for a capability such as 90.

    The library's name lists the PEs for ``check_has_atomics``. Triton allows no option of our own,
    and it uses this name for nothing but the keys of its caches, which must depend on that list.
    """
    return {" ".join([_NAME, *map(str, sorted(without_atomics))]): str(_bitcode_for(capability))}


@tl.core.extern
def check_has_atomics(needed: Any, pe: Any, _semantic: Any = None) -> None:
    """Stops the device if a signal needs an atomic that the link lacks. NVSHMEM would lose it."""
    names = (name.split() for name, _ in _semantic.builder.options.extern_libs)
    for rank in (int(each) for words in names if words[:1] == [_NAME] for each in words[1:]):
        elsewhere = _semantic.not_equal(_semantic.to_tensor(pe), rank)
        # tl.device_assert does nothing unless the kernel is compiled for debugging.
        _semantic.builder.create_assert(
            _semantic.or_(_semantic.not_(_semantic.to_tensor(needed)), elsewhere).handle,
            f"the link to the GPU of rank {rank} has no atomics, as is usual over PCIe, or neither "
            "CUDA nor NVML can tell, as CUDA_VISIBLE_DEVICES hides it; a signal with SIGNAL_SET "
            "needs none",
        )


def _as_parameter(argument: Any, kind: str, semantic: Any) -> tl.tensor:
    if kind != "ptr":
        return semantic.cast(argument, _TYPES[kind])
    address = semantic.cast(argument, tl.int64)
    generic = tl.inline_asm_elementwise(
        "cvta.global.u64 $0, $1;", "=l,l", [address], tl.int64, True, 1, _semantic=semantic
    )
    return semantic.cast(generic, _TYPES[kind])


@tl.core.extern
def call(name: tl.constexpr, *arguments: Any, _semantic: Any = None) -> tl.tensor:
    """Converts each argument to its parameter's type. A pointer may be an address, either way.

    A void function gives 0.
    """
    result, *parameters = SIGNATURES[name.value].split()
    given = [_semantic.to_tensor(each) for each in arguments]
    pure = name.value in ("nvshmem_my_pe", "nvshmem_n_pes", "nvshmem_ptr")
    for each in given:
        if each.dtype.is_floating() or (each.type.is_block() and not pure):
            raise TypeError(f"{name.value} takes scalar integers and pointers, not {each.type}")
    handles = [
        _as_parameter(each, kind, _semantic).handle
        for each, kind in zip(given, parameters, strict=True)
    ]
    returned = _TYPES[result]
    if given and given[0].type.is_block():
        returned = given[0].type.with_element_ty(returned)
    builder = _semantic.builder
    value = tl.tensor(
        builder.create_extern_elementwise(
            "", "", name.value, handles, returned.to_ir(builder), pure
        ),
        returned,
    )
    if result == "void":
        return _semantic.to_tensor(0)
    return _semantic.cast(value, tl.int64) if result == "ptr" else value


# triton.jit will not do here, since under TRITON_INTERPRET it gives an interpreted function.
@triton.JITFunction
def is_first_thread() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1) == 0


@triton.JITFunction
def call_once(name: tl.constexpr, arguments: tl.tuple, acquires: tl.constexpr) -> tl.tensor:
    """Calls on one thread, after all threads' earlier accesses and before their later ones."""
    tl.debug_barrier()
    if is_first_thread():
        call(name, *arguments)
        if acquires:  # NVSHMEM's waits only poll, so later loads could be served from the cache.
            tl.inline_asm_elementwise(
                "fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1
            )
    tl.debug_barrier()
    return tl.cast(0, tl.int32)
