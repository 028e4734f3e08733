"""Kernels in a module that has Triton's builtins by name, and no ``tl``."""

import triton
from triton.language import arange, constexpr, float32, load, multiple_of, static_range, store
from triton.language import range as counters
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.math import rsqrt


@triton.jit
def inverse_root(x):
    return rsqrt(x.to(float32))


@triton.jit
def inverse_roots(out, given):
    for half in static_range(2):
        for quarter in counters(2, num_stages=2):
            at = multiple_of(4 * half, 4) + 2 * quarter + arange(0, 2)
            store(out + at, inverse_root(load(given + at)))


@triton.jit
def between_dependencies(out):
    gdc_wait()
    store(out, 1)
    gdc_launch_dependents()


@triton.jit
def apply(function: constexpr, out, x, y=None):
    at = arange(0, 8)
    result = function(load(x + at)) if y is None else function(load(x + at), load(y + at))
    store(out + at, result)
