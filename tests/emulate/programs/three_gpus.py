"""What shows only among more than two ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional


def reduce_scatter_rounds_as_nccls_ring_does(rank):
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float32):
        everyones = torch.randn(3, 3, 100, dtype=dtype, device="cuda")
        own, pieces = everyones[rank], everyones[:, rank]
        expected = pieces[(rank + 1) % 3] + pieces[(rank + 2) % 3] + pieces[rank]
        whole, listed = torch.empty_like(expected), expected.new_empty(100, 2)[:, 0]
        dist.reduce_scatter_tensor(whole, own.flatten())
        dist.reduce_scatter(listed, list(own), async_op=True).wait()
        traceable = functional.reduce_scatter_tensor(own, "sum", 0, dist.group.WORLD)[0]
        assert [torch.equal(each, expected) for each in (whole, listed, traceable)] == [True] * 3
        dist.reduce_scatter_tensor(whole, own.flatten(), dist.ReduceOp.AVG)
        torch.testing.assert_close(whole, pieces.mean(0))
    out = torch.empty(rank, device="cuda")
    dist.reduce_scatter(out, [out.new_full((size,), rank) for size in range(3)])
    assert out.tolist() == [3] * rank


def nccl_has_no_bitwise_reductions(rank):
    t, hosts = torch.full((3,), 1 << rank, device="cuda"), dist.new_group(backend="gloo")
    for name in ("BAND", "BOR", "BXOR"):
        for reduce in (
            lambda op: dist.all_reduce(t, getattr(dist.ReduceOp, op)),
            lambda op: dist.reduce_scatter_tensor(t[:1].clone(), t, getattr(dist.ReduceOp, op)),
            lambda op: functional.all_reduce(t, op, dist.group.WORLD),
        ):
            with pytest.raises(ValueError, match=f"Cannot use ReduceOp.{name} with NCCL"):
                reduce(name)
    dist.all_reduce(t, dist.ReduceOp.BOR, hosts)
    assert t.tolist() == [7] * 3


def all_to_all_gives_each_rank_its_pieces(rank):
    for count in (2, 300_000):
        everyones = torch.arange(9 * count, device="cuda").view(3, 3, count)
        out = torch.empty_like(everyones[rank])
        dist.all_to_all_single(out, everyones[rank])
        assert torch.equal(out, everyones[:, rank])
