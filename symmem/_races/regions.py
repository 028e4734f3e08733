"""Sets of bytes, in a form whose size does not depend on how many bytes there are."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

#: Each dimension is a stride in bytes and a count. The largest stride comes first.
Dims: TypeAlias = tuple[tuple[int, int], ...]
#: The start and the length of a run of bytes, and the dimensions along which that run repeats.
Region: TypeAlias = tuple[int, int, Dims]


def strided(start: int, itemsize: int, sizes: Sequence[int], strides: Sequence[int]) -> Region:
    """The bytes of a tensor that has elements. ``strides`` are in elements, as torch's are."""
    run = itemsize
    dims: list[tuple[int, int]] = []
    for elements, count in sorted(zip(strides, sizes, strict=True)):
        stride = elements * itemsize
        if count == 1:
            continue
        if not dims and stride <= run:
            run += stride * (count - 1)
        elif dims and stride == dims[-1][0] * dims[-1][1]:
            dims[-1] = dims[-1][0], dims[-1][1] * count
        else:
            dims.append((stride, count))
    return start, run, tuple(reversed(dims))


def of_runs(starts: Sequence[int], lengths: Sequence[int]) -> list[Region]:
    """Makes regions of runs that are in ascending order. The rows of a tile become one region."""
    steps = {after - before for before, after in itertools.pairwise(starts)}
    if len(starts) > 2 and len(steps) == len(set(lengths)) == 1:
        return [(starts[0], lengths[0], ((steps.pop(), len(starts)),))]
    return [(start, length, ()) for start, length in zip(starts, lengths, strict=True)]
