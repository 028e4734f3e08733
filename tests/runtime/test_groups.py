"""Groups come and go, and state goes with them."""

import os
import resource
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import RankError, assert_all_freed, run_ranks
from tests.support import kernel
from tests.support.ranks import die, launcher_store, pretend_host

pytestmark = pytest.mark.every_torch


def values_seen(tensor, group=None):
    handle = symmem.rendezvous(tensor, group)
    seen = [handle.get_buffer(peer, [1], tensor.dtype).item() for peer in range(handle.world_size)]
    dist.barrier(group)
    return seen


def new_world(rank, world, name):
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(name, launcher_store()), rank=rank, world_size=world
    )


def test_two_of_three_ranks_allocate_and_then_all_do():
    def body(rank):
        pair = dist.new_group([0, 1])
        if rank < 2:
            shared = symmem.full((1000,), rank + 10)
            assert values_seen(shared, pair) == [10, 11]
            assert symmem.rendezvous(shared, pair.group_name).world_size == 2
        else:
            with pytest.raises(symmem.InvalidArgumentError, match="does not include this rank"):
                symmem.rendezvous(symmem.empty(1), pair)
        assert values_seen(symmem.full((1,), rank)) == [0, 1, 2]
        shared = None
        assert_all_freed()

    run_ranks(body, 3)


def test_one_counterpart_for_two_tensors_is_held_until_both_go():
    def body(rank):
        other = dist.new_group([0, 1])
        first, second = symmem.full((1,), rank + 1), symmem.full((1,), 5)
        symmem.rendezvous(first)
        handle = symmem.rendezvous(second if rank else first, other)
        del first
        symmem.collect()
        assert symmem.memory_stats().pending_allocations == 1 - rank
        if rank == 1:
            assert handle.get_buffer(0, [1], torch.int64).item() == 1
        dist.barrier()

    run_ranks(body, 2)


@pytest.mark.slow
def test_a_group_made_and_destroyed_200_times():
    def body(rank):
        store = launcher_store()
        lasting = symmem.full((1,), rank)
        figures = set()
        for cycle in range(200):
            group = dist.new_group([0, 1])
            dist.barrier(group)
            keys = store.num_keys()
            dist.barrier(group)
            assert (
                values_seen(lasting, group) == values_seen(symmem.full((1,), rank), group) == [0, 1]
            )
            assert store.num_keys() == keys
            symmem.rendezvous(lasting, group).barrier()
            dist.destroy_process_group(group)
            with pytest.raises(symmem.InvalidArgumentError, match="destroyed"):
                symmem.rendezvous(lasting, group)
            if cycle % 2:
                group = None
            symmem.collect()
            ours = [each for each in kernel.descriptors().values() if "symmem" in each]
            figures.add((symmem.memory_stats().reserved_bytes, kernel.mappings(), len(ours)))
        assert len(figures) == 1

    run_ranks(body, 2, timeout=200)


def test_the_world_is_made_again_before_and_after_its_tensors_are_freed():
    def body(rank):
        old = symmem.full((1,), rank)
        handle = symmem.rendezvous(old)
        dist.barrier()
        dist.destroy_process_group()
        handle.barrier()
        assert handle.get_buffer(1 - rank, [1], old.dtype).item() == 1 - rank

        new_world(1 - rank, 2, "swapped")  # Its name is "0" again.
        assert values_seen(old) == values_seen(symmem.full((1,), rank)) == [1, 0]
        del old
        assert_all_freed()
        dist.destroy_process_group()

        new_world(rank, 2, "third")
        assert values_seen(symmem.full((1,), rank)) == [0, 1]
        assert_all_freed()
        dist.destroy_process_group()
        symmem.finalize()
        assert kernel.mappings() == 0

    run_ranks(body, 2)


def test_a_strict_heap_belongs_to_one_world():
    def body(rank):
        symmem.empty(1)
        dist.barrier()
        dist.destroy_process_group()
        new_world(rank, 2, "second")
        with pytest.raises(symmem.SymmemError, match="earlier world"):
            symmem.empty(1)
        symmem.finalize()
        assert values_seen(symmem.full((1,), rank)) == [0, 1]

    run_ranks(body, 2, strict=True)


@pytest.mark.parametrize("set_up", [False, True])
def test_a_strict_allocation_times_out_naming_the_missing_rank_and_its_line(set_up):
    def body(rank):
        if set_up:
            symmem.collect()
        symmem.init(timeout=0.3, strict=True)
        if rank == 0:
            with pytest.raises(
                symmem.PeerTimeoutError, match=r"test_groups\.py:\d+.*rank 1 did not join"
            ):
                symmem.empty(1)
            with pytest.raises(symmem.PeerTimeoutError, match="no more collectives"):
                symmem.empty(1)
        dist.barrier()
        if rank == 1:
            with pytest.raises(symmem.PeerTimeoutError):
                symmem.empty(1)
        assert symmem.num_active_allocations() == 0
        symmem.finalize()

    run_ranks(body, 2)


def test_strict_ranks_must_agree_on_pools_and_counterparts():
    def body(rank):
        pools = [symmem.MemPool(), symmem.MemPool()]
        for pool in pools:
            with symmem.use_mem_pool(pool):
                symmem.empty(1)
        with (
            pytest.raises(symmem.AsymmetryError, match="MemPool"),
            symmem.use_mem_pool(pools[rank]),
        ):
            symmem.empty(1)
        pair = [symmem.empty(1), symmem.empty(1)]
        with pytest.raises(symmem.AsymmetryError, match="not counterparts"):
            symmem.rendezvous(pair[rank])
        pair.clear()
        assert symmem.memory_stats().pending_allocations == 2, "until the next agreement"
        if rank == 0:
            del pool
            pools.clear()  # One rank's vote frees the blocks on both.
        assert_all_freed()

    run_ranks(body, 2, strict=True)


def test_one_ranks_failed_set_up_is_an_error_on_all_and_can_be_retried():
    def body(rank):
        tensor = symmem.full((1,), rank)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if rank == 1:
            # Enough for a connection to the store and a socket or two, and no more.
            used = {int(path.name) for path in kernel.descriptors()}
            spare = [number for number in range(1000) if number not in used]
            resource.setrlimit(resource.RLIMIT_NOFILE, (spare[3], hard))
        with pytest.raises(symmem.BackendUnavailableError, match=r"(?si)on rank 1.*open files"):
            symmem.rendezvous(tensor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert values_seen(tensor) == [0, 1]

    run_ranks(body, 2)


def test_a_failure_before_the_first_round_is_one_verdict_too():
    def body(rank):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        for _ in range(3):
            with pytest.raises(symmem.OutOfMemoryError, match=r"(?s)failed on rank 1.*ulimit -f"):
                symmem.collect()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert values_seen(symmem.full((1,), rank)) == [0, 1, 2]

    run_ranks(body, 3)


def test_finalize_is_local_on_every_rank_after_a_timeout_and_the_world_recovers():
    def body(rank):
        symmem.collect()
        symmem.init(timeout=0.1)
        if rank == 0:
            with pytest.raises(symmem.PeerTimeoutError):
                symmem.collect()
        dist.barrier()
        symmem.finalize()
        assert values_seen(symmem.full((1,), rank)) == [0, 1]

    run_ranks(body, 2)


def test_finalize_is_local_after_a_death_that_only_a_subgroup_saw():
    def body(rank):
        symmem.rendezvous(symmem.empty(1), group := dist.new_group([0, 1]))
        if rank == 1:
            die()
        with pytest.raises(symmem.PeerLostError):
            symmem.rendezvous(symmem.empty(1), group)
        symmem.finalize()
        return kernel.mappings()

    with pytest.raises(RankError) as caught:
        run_ranks(body, 2)
    assert caught.value.results == {0: 0}


def test_a_world_of_one_lets_go_of_its_store():
    def body(rank):
        counts = set()
        for cycle in range(4):
            new_world(0, 1, str(cycle))
            symmem.rendezvous(symmem.empty(1))
            dist.destroy_process_group()
            symmem.finalize()
            counts.add(len(kernel.descriptors()))
        assert len(counts) == 1

    run_ranks(body, 1, backend=None)


def test_ranks_on_different_hosts_get_a_prompt_error_and_still_agree():
    def body(rank):
        pretend_host(rank // 2)
        assert os.environ["LOCAL_WORLD_SIZE"] == "4"
        pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        store = launcher_store()
        dist.barrier()
        keys = store.num_keys()
        dist.barrier()
        tensor = symmem.full((1,), rank)
        for call in (symmem.rendezvous, symmem.ops.all_reduce):
            with pytest.raises(symmem.BackendUnavailableError, match="different hosts"):
                call(tensor)
        assert values_seen(tensor, pairs[rank // 2]) == [rank // 2 * 2, rank // 2 * 2 + 1]
        with pytest.raises(
            symmem.AsymmetryError, match=r"(?s)ranks 0-2: empty\(4 .*rank 3: empty\(8 "
        ):
            symmem.empty(1 + (rank == 3))
        time.sleep(0.01 * rank)
        del tensor
        assert_all_freed()
        dist.barrier()
        assert store.num_keys() == keys

    run_ranks(body, 4, strict=True)


def test_another_users_process_cannot_attach():
    if os.getuid() != 0:
        pytest.skip("only root can become another user")

    def body(rank):
        tensor = symmem.empty(1)
        if rank == 1:
            os.setuid(65534)
        with pytest.raises(symmem.BackendUnavailableError, match="another user"):
            symmem.rendezvous(tensor)
        assert sum("symmem-heap" in each for each in kernel.descriptors().values()) == 1

    run_ranks(body, 2)
