"""The suites, over the double. After each test its log is audited: see ``rig.run_audited``."""

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from tests.backends.contract import BackendContract
from tests.backends.contract.model import Program

from . import rig
from .kernel_suite import KernelContract
from .ops_suite import OpsContract
from .suite import SignalContract, StreamContract


class TestOneHost(BackendContract, SignalContract, StreamContract, OpsContract, KernelContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu()


class TestAHostEach(SignalContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu(DOUBLE_RANKS_PER_HOST=1)


class TestCollectivesAcrossTheNetwork(OpsContract):
    """The ranks share a host, so that the CPU's collectives can be the reference."""

    @pytest.fixture
    def backend(self):
        return rig.gpu(DOUBLE_RANKS_PER_NVLINK=1)

    @pytest.mark.parametrize("world", [2, 3])
    def test_random_calls_give_the_bits_of_the_cpu(self, backend, world):
        KernelContract().test_random_calls_give_the_bits_of_the_cpu(backend, world)


class TestTwoHostsOfTwo:
    @pytest.fixture
    def backend(self):
        return rig.gpu(DOUBLE_RANKS_PER_HOST=2)

    def test_signals(self, backend):
        SignalContract().test_barriers_and_signals_order_the_data(backend, 4)

    def test_a_missed_barrier(self, backend):
        SignalContract().test_a_barrier_that_a_rank_misses_fails_on_all_the_others(backend, 4)

    def test_subgroups(self, backend):
        OpsContract().test_subgroups_run_without_the_other_ranks(backend)

    def test_a_random_program_over_the_store(self, backend):
        backend.launch(lambda rank: Program(backend, 5, rank).run(400), 4)


class TestTwoRanksOnOneCard:
    """The double ends the process at any call that NVSHMEM does not support there."""

    @pytest.fixture
    def backend(self):
        return rig.gpu(DOUBLE_ONE_CARD=1)

    def test_signals(self, backend):
        SignalContract().test_barriers_and_signals_order_the_data(backend, 2)

    def test_graphs(self, backend):
        SignalContract().test_a_graph_captures_earlier_tensors_but_no_allocation(backend, 2)

    def test_collectives(self, backend):
        KernelContract().test_random_calls_give_the_bits_of_the_cpu(backend, 3)

    def test_a_random_program(self, backend):
        backend.launch(lambda rank: Program(backend, 6, rank).run(400), 3)


@pytest.mark.parametrize("machine", ["DOUBLE_ONE_QUEUE", "DOUBLE_NO_PEER_ATOMICS"])
def test_collectives_need_neither_concurrent_streams_nor_atomics_between_gpus(machine):
    backend = rig.gpu(**{machine: 1})
    OpsContract().test_collectives_are_ordered_on_their_streams(backend)
    KernelContract().test_random_calls_give_the_bits_of_the_cpu(backend, 5)
    if machine == "DOUBLE_ONE_QUEUE":
        StreamContract().test_a_block_outlasts_late_work_on_any_stream(backend, 2, pooled=True)


def test_signals_need_no_atomics_between_gpus_and_streams_may_share_a_channel():
    backend = rig.gpu(DOUBLE_NO_PEER_ATOMICS=1)

    def body(rank):
        handle = symmem.rendezvous(tensor := symmem.empty(1, device="cuda"))
        for _ in range(4):
            with rig.new_stream():
                for _ in range(50):
                    (handle.wait_signal if rank else handle.put_signal)(1 - rank, 0, 20_000)
        rig.synchronize()
        handle.barrier()
        assert not handle.get_signal_pad(rank).view(torch.int32).any()
        del tensor

    backend.launch(body, 2)


def test_a_group_of_one_keeps_its_order_across_streams():
    def body(rank):
        first, second, third = (
            symmem.full((4,), value, device="cuda") for value in (1.0, 2.0, 3.0)
        )
        with rig.new_stream():
            rig.delay(0.2)
            ops.all_gather(second, first)
        assert ops.all_gather(third, second).eq(1).all()

    rig.run_audited(body, 1)


def test_a_collective_takes_24_of_the_multiprocessors_of_an_h100():
    def body(rank):
        assert ops.all_reduce(symmem.full((100_000,), 1.0, device="cuda")).eq(2).all()
        return rig.call("double_last_blocks")

    assert rig.run_audited(body, 2, DOUBLE_MULTIPROCESSORS=132) == [24, 24]


def test_a_small_call_does_not_wait_behind_another_groups_large_one():
    def body(rank):
        symmem.init("cuda", early_checks=False, timeout=20)
        small, large = (symmem.full((count,), 1.0, device="cuda") for count in (8, 100_000))
        other = dist.new_group([0, 1])
        ops.all_reduce(small), ops.all_reduce(small, group=other)
        if rank == 1:  # Rank 0's large call cannot end before its small one has.
            assert ops.all_reduce(small).eq(8).all()
        with rig.new_stream():
            ops.all_reduce(large, group=other)
        if rank == 0:
            assert ops.all_reduce(small).eq(8).all()
        rig.synchronize()
        assert large.eq(2).all()

    rig.run_audited(body, 2)


@pytest.mark.parametrize(
    ("logs", "finding"),
    [
        ([[("malloc", 0, 512)]], "never freed"),
        ([[("malloc", 0, 512), ("free", 0, 512), ("free", 0, 512)]], "freed twice"),
        ([[("malloc", 0, 512)], [("malloc", 0, 1024)]], "calls differ"),
    ],
)
def test_the_audit_catches_what_is_planted(logs, finding):
    with pytest.raises(AssertionError, match=finding):
        rig.audit(logs)
