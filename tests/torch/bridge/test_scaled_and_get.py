"""The ops that torch itself gives no CPU form."""

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem

import symmem

from .support import eights, on_ranks, raises, world

pytestmark = pytest.mark.every_torch


def test_a_scaled_product_that_one_rank_cannot_make_raises_on_all():
    def case(rank):
        a, b, one = eights(rank, 4, 16), eights(9, 32, 16).T, torch.tensor(0.5)
        with raises(symmem.AsymmetryError if rank else symmem.InvalidArgumentError, "rank 0"):
            torch.ops.symm_mem.fused_all_gather_scaled_matmul(
                a, [b if rank else b[:8]], one, [one], 0, world(), [None], [None], [None], [False]
            )

    on_ranks([case], 2)


@pytest.mark.skipif(not hasattr(symm_mem, "get"), reason="it came with torch 2.14")
def test_get():
    def case(rank):
        tensor = symm_mem.empty(8).copy_(torch.arange(8) + 10 * rank)
        handle, dst = symm_mem.rendezvous(tensor, world()), torch.empty(3)
        handle.barrier()
        symm_mem.get(dst, handle, 1 - rank, offset=2)
        assert dst.tolist() == [10 * (1 - rank) + each for each in (2, 3, 4)]
        weight = torch.ones(3, requires_grad=True)
        symm_mem.get(overwritten := 2 * weight, handle, 1 - rank)
        with raises(symmem.SymmemError, "backward reached symmem.ops.get"):
            overwritten.sum().backward()
        with raises(ValueError, "exceeds"):
            symm_mem.get(dst, handle, 0, offset=6)
        handle.barrier()

    on_ranks([case], 2)
