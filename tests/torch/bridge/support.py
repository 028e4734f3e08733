"""Runs cases on ranks that have installed the bridge. Ranks import this, so it avoids pytest."""

import contextlib
import os
import re
import traceback
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import symmem
from symmem._torch import build
from symmem.testing import assert_all_freed, run_ranks
from tests.support import ROOT

CACHE = ROOT / "build" / "bridge-cache"


@contextlib.contextmanager
def compiled_bridge():
    """Each torch's library is compiled once, and kept between runs."""
    build.library(build.BRIDGE, CACHE)
    with mock.patch.dict(os.environ, SYMMEM_CACHE_DIR=str(CACHE)):
        yield


def on_ranks(cases, world_size, **options):
    """Runs each `case(rank)` in turn, and checks after each that all memory has been freed."""

    def main(rank):
        symmem.install()
        for case in cases:
            case(rank)
            assert_all_freed()

    with compiled_bridge():
        run_ranks(main, world_size, **{"timeout": 180, **options})


def cases_in(module):
    found = [each for name, each in vars(module).items() if name.startswith("case_")]
    assert found
    return found


@contextlib.contextmanager
def raises(kind, pattern):
    """Expects exactly this type, and lets go of the tensors that the traceback holds."""
    try:
        yield
    except BaseException as error:
        if type(error) is not kind or not re.search(pattern, str(error), re.DOTALL):
            raise
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None  # From Python 3.12, it is in a cycle with the caller's frame.
    else:
        raise AssertionError(f"no {kind.__name__} matching {pattern!r}")


def world():
    return dist.group.WORLD.group_name


def numbers(*shape, dtype=torch.float32, seed=0):
    """Different on each rank, and so small that sums are exact even in bfloat16."""
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    return torch.randint(-8, 9, shape, generator=generator).to(dtype)


def symmetric(tensor):
    return symm_mem.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)


def summed(tensor, group=None):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def gathered(tensor, group=None):
    pieces = [tensor.new_empty(tensor.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(pieces, tensor.clone(memory_format=torch.contiguous_format), group=group)
    return pieces


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def eights(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 4, shape, generator=generator).to(torch.float8_e4m3fn)
