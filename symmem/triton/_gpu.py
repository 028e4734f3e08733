"""symmem.triton's functions on a GPU. Each acts once for its program, not for each thread."""

from typing import Any

import triton
import triton.language as tl

from .._backends.nvshmem.device_library import call, call_once, check_has_atomics
from . import _rules
from ._rules import SIGNAL_SET

#: What a rank receives in one round of a reduction, with the default NVSHMEM_REDUCE_SCRATCH_SIZE.
_BYTES_IN_A_ROUND = tl.constexpr(32768)


@tl.core.extern
def _nbytes(dest: tl.tensor, source: tl.tensor, nelems: Any, _semantic: Any = None) -> tl.tensor:
    count = _semantic.to_tensor(nelems)
    if not count.dtype.is_int():
        raise TypeError(f"a number of elements must be an integer, not {count.type}")
    size = _rules.itemsize(dest.dtype, source.dtype)
    return _semantic.mul(_semantic.cast(count, tl.int64), size, False)


@tl.core.extern
def _checked_pointer(pointer: tl.tensor, _semantic: Any = None) -> tl.tensor:
    _rules.element_of(_semantic.to_tensor(pointer).dtype, "pointer")
    return pointer


@tl.core.extern
def _wait_for(ivar: tl.tensor, _semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(f"nvshmem_{_rules.word_type(ivar.dtype)}_wait_until")


@tl.core.extern
def _reducer(
    dest: tl.tensor, source: tl.tensor, operation: tl.constexpr, _semantic: Any = None
) -> tl.constexpr:
    element, name = _rules.reduction(dest.dtype, source.dtype, operation.value)
    return tl.constexpr(f"nvshmemx_{element}_{name}_reduce_block")


@triton.jit
def my_pe() -> tl.tensor:
    return call("nvshmem_my_pe")


@triton.jit
def n_pes() -> tl.tensor:
    return call("nvshmem_n_pes")


@triton.jit
def ptr(pointer: tl.tensor, pe: tl.tensor) -> tl.tensor:
    pointers, pes = tl.broadcast(_checked_pointer(pointer), tl.cast(pe, tl.int32))
    # Adding a distance keeps what Triton knows of the pointer's alignment, so loads stay wide.
    distance = call("nvshmem_ptr", pointers, pes) - pointers.to(tl.int64)
    if len(distance.shape) == 0:
        distance = tl.multiple_of(distance, 16)
    return (pointers.to(tl.pointer_type(tl.int8)) + distance).to(pointer.dtype)


@triton.jit
def put(dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe: tl.tensor) -> tl.tensor:
    return call("nvshmemx_putmem_block", dest, source, _nbytes(dest, source, nelems), pe)


@triton.jit
def get(dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe: tl.tensor) -> tl.tensor:
    return call("nvshmemx_getmem_block", dest, source, _nbytes(dest, source, nelems), pe)


@triton.jit
def get_nbi(dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe: tl.tensor) -> tl.tensor:
    return call("nvshmemx_getmem_nbi_block", dest, source, _nbytes(dest, source, nelems), pe)


@triton.jit
def putmem_signal_block(
    dst: tl.tensor,
    src: tl.tensor,
    size_bytes: tl.tensor,
    signal: tl.tensor,
    sig_val: tl.tensor,
    sig_op: tl.tensor,
    pe: tl.tensor,
) -> tl.tensor:
    check_has_atomics(sig_op != SIGNAL_SET, pe)
    return call("nvshmemx_putmem_signal_block", dst, src, size_bytes, signal, sig_val, sig_op, pe)


@triton.jit
def signal_op(
    sig_addr: tl.tensor, signal: tl.tensor, sig_op: tl.tensor, pe: tl.tensor
) -> tl.tensor:
    check_has_atomics(sig_op != SIGNAL_SET, pe)
    return call_once("nvshmemx_signal_op", (sig_addr, signal, sig_op, pe), False)


@triton.jit
def wait_until(ivar: tl.tensor, cmp_op: tl.tensor, cmp_val: tl.tensor) -> tl.tensor:
    return call_once(_wait_for(ivar), (ivar, cmp_op, cmp_val), True)


@triton.jit
def signal_wait_until(signal: tl.tensor, cmp: tl.tensor, cmp_val: tl.tensor) -> tl.tensor:
    return call_once("nvshmem_signal_wait_until", (signal, cmp, cmp_val), True)


@triton.jit
def fence() -> tl.tensor:
    return call_once("nvshmem_fence", (), False)


@triton.jit
def quiet() -> tl.tensor:
    return call_once("nvshmem_quiet", (), False)


@triton.jit
def barrier_all() -> tl.tensor:
    return call("nvshmemx_barrier_all_block")


@triton.jit
def sync_all() -> tl.tensor:
    return call("nvshmemx_sync_all_block")


@triton.jit
def alltoall(
    team: tl.tensor, dest: tl.tensor, source: tl.tensor, nelems_per_pe: tl.tensor
) -> tl.tensor:
    nbytes = _nbytes(dest, source, nelems_per_pe)
    return call("nvshmemx_alltoallmem_block", team, dest, source, nbytes)


@triton.jit
def broadcast(
    team: tl.tensor, dest: tl.tensor, source: tl.tensor, nelems: tl.tensor, pe_root: tl.tensor
) -> tl.tensor:
    nbytes = _nbytes(dest, source, nelems)
    return call("nvshmemx_broadcastmem_block", team, dest, source, nbytes, pe_root)


@triton.jit
def reduce(
    team: tl.tensor, dest: tl.tensor, source: tl.tensor, nreduce: tl.tensor, operation: tl.constexpr
) -> tl.tensor:
    """Splits the data into pieces that NVSHMEM's algorithms get right, the same on every rank."""
    reducer: tl.constexpr = _reducer(dest, source, operation)
    itemsize: tl.constexpr = dest.dtype.element_ty.primitive_bitwidth // 8
    total = _nbytes(dest, source, nreduce) // itemsize
    ranks = call("nvshmem_team_n_pes", team).to(tl.int64)
    # Through NVSwitch, NVSHMEM reads every rank's source without waiting for that rank.
    call("nvshmemx_barrier_block", team)
    # Otherwise it sends the source again in each round, after the earlier rounds have added to the
    # dest. So a piece that is reduced in place must take only one round.
    in_place = (dest.to(tl.int64) == source.to(tl.int64)) & (ranks > 2)
    most = tl.where(in_place, tl.maximum(_BYTES_IN_A_ROUND // itemsize // ranks, 1), total)
    done = tl.cast(0, tl.int64)
    while done < total:
        count = tl.minimum(total - done, most)
        if itemsize == 2 and dest.dtype.element_ty.is_floating():
            count = _without_half_words(dest + done, source + done, count, ranks)
        call(reducer, team, dest + done, source + done, count)
        done += count
    return tl.cast(0, tl.int32)


@triton.jit
def _without_half_words(
    dest: tl.tensor, source: tl.tensor, count: tl.tensor, ranks: tl.tensor
) -> tl.tensor:
    """How many of these 16-bit floats one call can reduce.

    NVSHMEM's code for NVSwitch skips what is not a whole, aligned word of 4 bytes, in all the data
    or in a rank's share of it. An odd count keeps NVSHMEM from using that code.
    """
    misaligned = (dest.to(tl.int64) | source.to(tl.int64)) % 4 != 0
    shares_are_odd = count % (2 * ranks) == ranks
    return tl.where((misaligned | shares_are_odd) & (count % 2 == 0), count - 1, count)
