"""The life of a group, and the memory that it takes."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks
from tests.support import kernel
from tests.support.ranks import eventually, launcher_store, pretend_host
from tests.torch.process_group.programs import all_gather_single, reduce_scatter_single


def use(group=None):
    """A collective and a ring of messages, each checked."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    count, out = torch.ones(1), torch.zeros(1)
    dist.all_reduce(count, group=group, async_op=True).wait()
    work = dist.irecv(out, group=group, group_src=(rank - 1) % size)
    dist.send(count + rank, group=group, group_dst=(rank + 1) % size)
    work.wait()
    assert out.item() == size + (rank - 1) % size


def footprint():
    return len(kernel.descriptors()), kernel.mappings(), symmem.memory_stats().internal_bytes


def test_two_hundred_groups_leave_nothing():
    def body(rank):
        store = launcher_store()
        use()
        dist.barrier()
        before, keys = footprint(), store.num_keys()
        for _ in range(200):
            use(group := dist.new_group())
            assert symmem.memory_stats().internal_bytes == 2 * before[2] > 0
            dist.destroy_process_group(group)
        dist.barrier()
        assert all(now <= then for now, then in zip(footprint(), before, strict=True))
        assert store.num_keys() <= keys
        eventually(lambda: threading.active_count() <= 2)  # The world's own, for messages.

    run_ranks(body, 2, backend="symmem", timeout=180)


@pytest.mark.every_torch
@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_the_world_is_made_again_before_and_after_its_tensors_are_freed(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        tensor = None
        for life in range(4):
            dist.init_process_group("symmem")
            if tensor is None:
                tensor = symmem.empty(100_000)
            dist.all_reduce(tensor.fill_(life))
            assert tensor.unique().tolist() == [3 * life]
            use()
            dist.barrier()
            tensor = None if life % 2 else tensor
            world = dist.group.WORLD
            dist.destroy_process_group()
            assert symmem.memory_stats().internal_bytes == 0
            with pytest.raises(symmem.InvalidArgumentError, match="destroyed"):
                world.allreduce([torch.ones(1)], dist.AllreduceOptions())
        symmem.finalize()
        assert kernel.mappings() == 0

    run_ranks(body, 3, backend=None)


def test_a_subgroup_and_then_all_share_tensors():
    def body(rank):
        symmem.init(heap_limit="64 MiB")  # The backend has not opened the heap.
        pair = dist.new_group([0, 1])
        for group, size in [(pair, 2), (None, 3)]:
            if rank < size:
                tensor = symmem.full((100_000,), rank + 1.0)
                handle = symmem.rendezvous(tensor, group)
                dist.all_reduce(tensor, group=group)
                assert handle.get_buffer(0, (1,), tensor.dtype).item() == size * (size + 1) / 2
                del tensor
        symmem.testing.assert_all_freed()

    run_ranks(body, 3, backend="symmem")


def test_a_strict_heap_does_not_hinder_subgroups():
    def body(rank):
        tensor, pair = symmem.full((100_000,), 1.0), dist.new_group([1, 2])
        if rank:
            use(pair)
            dist.all_reduce(tensor, group=pair)
        return tensor[-1].item()

    assert run_ranks(body, 3, backend="symmem", strict=True) == [1, 2, 2]


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_finalize_returns_everything_and_the_group_goes_on(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        for _ in range(2):
            use()
            assert kernel.mappings() > 0
            work = dist.all_reduce(count := torch.ones(1), async_op=True)
            symmem.finalize()
            assert (work.is_completed(), count.item()) == (True, len(hosts))
            assert symmem.memory_stats().internal_bytes == 0
            assert kernel.mappings() == 0
            assert not [name for name in kernel.descriptors().values() if "memfd:symmem" in name]

    run_ranks(body, len(hosts), backend=None)


def test_a_forked_child_cannot_use_or_harm_the_group():
    def body(rank):
        use()
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(symmem.InvalidArgumentError, match="parent"):
                    dist.barrier()
                dist.destroy_process_group()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        use()

    run_ranks(body, 2, backend="symmem")


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_collectives_several_times_the_workspace(hosts):
    """Contiguous on all ranks, and then strided on one, which takes no copy of the whole."""

    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        size, workspace = len(hosts), symmem.memory_stats().internal_bytes
        buffer = 4 << 20  # What passes between two hosts at a time.
        rows = 7 * max(workspace, buffer) // (2 * 4 * 33 * 5 * size) * size
        values = torch.arange(rows * 33 * 5, dtype=torch.int32).view(rows, 33, 5)
        share = values.chunk(size)[rank]

        def new(source, strided):
            if not strided:
                return source.clone()
            return source.new_empty(len(source), 5, 33).transpose(1, 2).copy_(source)

        for strided in (False, rank == 1):
            tensor, part, other = new(values, strided), new(share, strided), new(values, strided)
            other.add_(rank)
            with kernel.peak_growth() as grown:
                dist.all_reduce(tensor)
                dist.broadcast(other, 1)
                dist.reduce(other, 1)
                reduce_scatter_single(part, tensor)
                all_gather_single(tensor, part)
            assert grown.nbytes < 2 * buffer < values.nbytes
            assert torch.equal(tensor, values * size * size)
            assert torch.equal(other, (values + 1) * (size if rank == 1 else 1))
        assert symmem.memory_stats().internal_bytes == workspace

    run_ranks(body, len(hosts), backend=None, timeout=180)
