"""The ops that torch itself gives no CPU form: against plain torch and Gloo."""

import itertools

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem

import symmem

from .support import on_ranks, raises, world

pytestmark = pytest.mark.every_torch


def eights(rank, *shape):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-3, 4, shape, generator=generator).to(torch.float8_e4m3fn)


def test_the_scaled_products():
    def case(rank):
        a, b = eights(rank, 4, 6, 16), eights(9, 32, 16).T
        one, rows = torch.tensor(0.5), torch.arange(1.0, 25).view(4, 6, 1) + rank
        for dim, (a_scale, b_scale) in itertools.product(
            (0, 1), [(one, one), (rows, torch.ones(1, 32))]
        ):
            product = (a.float() * a_scale) @ (b.float() * b_scale)
            products = [torch.empty_like(product) for _ in range(2)]
            torch.distributed.all_gather(products, product)
            whole, (gathered,) = torch.ops.symm_mem.fused_all_gather_scaled_matmul(
                a, [b], a_scale, [b_scale], dim, world(), [None], [None], [torch.float32], [False]
            )
            assert torch.equal(
                whole.float(), torch.cat([eights(r, 4, 6, 16).float() for r in (0, 1)], dim)
            )
            assert torch.equal(gathered, torch.cat(products, dim))
            scattered = torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter(
                a,
                b,
                a_scale,
                b_scale,
                "sum",
                dim,
                dim,
                world(),
                [4, 6, 32],
                out_dtype=torch.float32,
            )
            assert torch.equal(scattered, sum(products).chunk(2, dim)[rank])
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
        with raises(ValueError, "exceeds"):
            symm_mem.get(dst, handle, 0, offset=6)
        handle.barrier()

    on_ranks([case], 2)
