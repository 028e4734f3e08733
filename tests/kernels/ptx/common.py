"""What several cases use. Only ranks import this."""

import inspect
import re

import pytest
import torch
import triton
import triton.language as tl

from symmem import InvalidArgumentError

CONSTRAINTS = {1: "h", 2: "h", 4: "r", 8: "l"}


@triton.jit
def asm(text: tl.constexpr, constraints: tl.constexpr, args, dtype: tl.constexpr = tl.int32):
    return tl.inline_asm_elementwise(text, constraints, args, dtype, False, 1)  # line: asm


@triton.jit
def thread():
    return asm("mov.u32 $0, %tid.x;", "=r", ())


@triton.jit
def sync_threads():
    asm("bar.sync 0;", "=r", ())


@triton.jit
def swap_when(words, old: tl.constexpr, new: tl.constexpr, how: tl.constexpr):
    """Spins until it has changed each word from `old` to `new`."""
    text: tl.constexpr = f"""{{
        .reg .b32 seen;
        .reg .pred missed;
    again:
        atom.{how}.global.cas.b32 seen, [$1], {old}, {new};
        setp.ne.b32 missed, seen, {old};
        @missed bra again;
    }}"""
    tl.inline_asm_elementwise(text, "=r,l", [words], tl.int32, False, 1)  # line: swap


@triton.jit
def small_blocks(pads, data, rank):
    """A barrier's sending half, and a snippet that takes four bytes in each register."""
    words = tl.load(pads + tl.arange(0, 4)).to(tl.pointer_type(tl.int32)) + rank
    if tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1) < 4:
        tl.inline_asm_elementwise("red.add.u32 [$1], 1;", "=r,l", [words], tl.int32, False, 1)
    places = data + tl.arange(0, 512)
    low, wide = tl.inline_asm_elementwise(
        "and.b32 $0, $3, 0x0f0f0f0f; prmt.b32 $1, $3, 0, 0x4140; prmt.b32 $2, $3, 0, 0x4342;",
        "=r,=r,=r,r",
        [tl.load(places)],
        (tl.int8, tl.int16),
        True,
        4,
    )
    tl.store(places, low + (wide >> 4).to(tl.int8))


@triton.jit
def _elementwise(out, inputs, count, text: tl.constexpr, how: tl.constexpr, size: tl.constexpr):
    index = tl.arange(0, size)
    values = [tl.load(each + index, index < count, 1) for each in inputs]
    tl.store(out + index, asm(text, how, values, out.dtype.element_ty), index < count)


def elementwise(text, dtype, *inputs):
    """Runs the snippet on tensors. `$0` is the result, and the inputs follow."""
    out = torch.zeros(len(inputs[0]), dtype=dtype)
    constraints = "=" + ",".join(CONSTRAINTS[each.itemsize] for each in (out, *inputs))
    _elementwise[(1,)](out, inputs, len(out), text, constraints, triton.next_power_of_2(len(out)))
    return out


@triton.jit
def _once(out, text: tl.constexpr, pointer):
    if thread() == 0:
        tl.store(out, asm(text, "=l,l", (pointer,), tl.int64))


def once(text, pointer):
    """One thread runs the snippet with an address in `$1`. Returns the 64 bits of `$0`."""
    out = torch.zeros(1, dtype=torch.int64)
    _once[(1,)](out, text, pointer)
    return out.item()


def site(mark, function):
    """A pattern for the site of the line of that function which is marked so."""
    lines, first = inspect.getsourcelines(function.fn)
    number = next(n for n, text in enumerate(lines, first) if f"# line: {mark}" in text)
    return re.escape(f"{inspect.getsourcefile(function.fn)}:{number}")


def refused(message):
    return pytest.raises(InvalidArgumentError, match=message)
