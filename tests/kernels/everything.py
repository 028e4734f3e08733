"""All the kernels that run on GPUs as one, since linking NVSHMEM takes seconds for each."""

import triton
import triton.language as tl
from triton.compiler import ASTSource

import symmem.triton as nvshmem
from examples import moe_kernels, one_shot_all_reduce

from . import portable

pass_on, fetch, hand_over = portable.pass_on.fn, portable.fetch.fn, portable.hand_over.fn
gather_firsts, collectives = portable.gather_firsts.fn, portable.collectives.fn
add_up = portable.add_up.fn
all_reduce = one_shot_all_reduce.all_reduce.fn
dispatch, combine = moe_kernels.dispatch.fn, moe_kernels.combine.fn


@triton.jit
def everything(floats, longs, ints, n):
    add_up(floats, floats, floats.to(tl.pointer_type(tl.float16)), 2)
    pass_on(floats, floats, 1)  # Triton makes a constant of an argument that is 1.
    pass_on(floats, floats, n)
    fetch(longs, longs, n)
    hand_over(floats, floats, floats, longs, ints, 8)
    gather_firsts(floats, longs, floats, 4)
    collectives(floats, floats, floats, floats, n, "sum")
    all_reduce(floats, floats, n, longs, n, 512)
    dispatch(floats, longs, longs, floats, ints, 2, 48, 32)
    combine(floats, longs, longs, floats, 2, 32)


@triton.jit
def by_type(pointer, address, operation: tl.constexpr):
    nvshmem.reduce(0, pointer, pointer, 1, operation)
    nvshmem.signal_op(address, 1, 9, 0)
    if pointer.dtype.element_ty.primitive_bitwidth >= 32:
        nvshmem.wait_until(pointer, 0, 1)


@triton.jit
def wide_load(out, tensor, pe):
    at = tl.arange(0, 1024)
    nvshmem.signal_wait_until(out, nvshmem.CMP_GE, 1)
    tl.store(out + at, tl.load(nvshmem.ptr(tensor, pe) + at))


@triton.jit
def mismatched(floats, ints):
    nvshmem.put(floats, ints, 1, 0)


def source(kernel, *types, aligned=(), **constants):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    return ASTSource(kernel, signature, constants, hints)
