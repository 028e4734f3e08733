"""Kernels on 16- and 8-bit floats, and what torch says of them. It imports no part of symmem."""

import itertools
import linecache
import math
import textwrap

import torch
import triton
import triton.language as tl

HALVES = (torch.bfloat16, torch.float16)
BYTES = (torch.float8_e4m3fn, torch.float8_e5m2)
_numbers = itertools.count()


def kernel_of(parameters, body):
    name = f"<kernel {next(_numbers)}>"
    source = f"def kernel({parameters}):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    scope = {"tl": tl, "add": add, "affine": affine, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["kernel"])


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def affine(scale, offset, next_scale, next_offset):
    return scale * next_scale, offset * next_scale + next_offset


def _block(pointer, shape):
    at = f"tl.arange(0, {math.prod(shape)}).reshape({list(shape)})" if shape else "0"
    return f"{pointer} + {at}"


def storing(expression, shapes, shape, before=""):
    """A kernel that loads blocks x, y and z from px, py and pz, and stores the expression."""
    names = "xyz"[: len(shapes)]
    lines = [f"{n} = tl.load({_block(f'p{n}', s)})" for n, s in zip(names, shapes, strict=True)]
    lines += [textwrap.dedent(before), f"tl.store({_block('out', shape)}, {expression})"]
    return kernel_of(", ".join(["out", *(f"p{name}" for name in names)]), "\n".join(lines))


def same(found, expected, what=""):
    """The values are equal and so are the signs of zeros. Any NaN stands for any other."""
    if expected.is_floating_point():
        found, expected = found.double(), expected.double()
        assert torch.equal(found.signbit() & ~found.isnan(), expected.signbit() & ~expected.isnan())
    torch.testing.assert_close(
        found, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize)
    return bits.to(torch.int8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def samples(dtype, count=4096):
    """A third of any bits, a third near 1, and a third of the values at the edges."""
    info = torch.finfo(dtype)
    edges = [0, 1, math.inf, math.nan, info.max, info.tiny, info.tiny * info.eps]
    edges = torch.tensor(edges, dtype=torch.float64)
    kinds = [
        torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype).double(),
        torch.randn(count).double(),
        torch.cat([edges, -edges])[torch.randint(2 * len(edges), (count,))],
    ]
    return torch.stack(kinds)[torch.randint(3, (count,)), torch.arange(count)].to(dtype)


def small(*shape, dtype):
    """Integers that every format holds."""
    return torch.randint(-4, 5, shape).to(dtype)
