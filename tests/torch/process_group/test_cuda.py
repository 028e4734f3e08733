"""CUDA tensors in the process group, over the double."""

import contextlib
import os
import time
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.distributed.distributed_c10d import _coalescing_manager

import symmem
from symmem._base import cuda
from symmem._runtime.context import context
from symmem.testing import RankError
from tests.backends.nvshmem import nccl, rig
from tests.backends.nvshmem.group_suite import BOTH, GroupContract, Op, five_collectives
from tests.support.ranks import eventually, launcher_store

pytestmark = [pytest.mark.slow, pytest.mark.every_torch]


class TestOverTheDouble(GroupContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu()


def launches(work):
    return rig.costs(work)["launches"]


def test_a_warm_call_is_one_launch_and_nothing_else():
    def body(rank):
        group, tensor = nccl.new_group(BOTH), torch.ones(8)
        dist.all_reduce(tensor, group=group)
        topology = context.groups.topology_of(group)
        groups = [topology.group, topology.backend, context.groups.resolve(None)]
        rounds = [each.rounds for each in groups]
        for call in (
            lambda: dist.all_reduce(tensor, group=group),
            lambda: dist.barrier(group, device_ids=[rank]),
        ):
            assert list(rig.costs(call).values()) == [1, 0, 0, 0]
        assert rounds == [each.rounds for each in groups]

    rig.run_audited(body, 2)


def test_symmems_own_calls_share_the_set_up_but_not_the_order():
    def body(rank):
        group, plain = nccl.new_group(BOTH), torch.ones(4)
        workspace = symmem.memory_stats("cpu").internal_bytes
        symmem.rendezvous(symmem.empty(1), group)
        assert symmem.memory_stats("cpu").internal_bytes == workspace
        ours = symmem.full((4,), 1.0, device="cuda")
        for _ in range(3):
            work = dist.all_reduce(plain, group=group, async_op=True)
            symmem.ops.all_reduce(ours, group=group)
            work.wait()
        rig.synchronize()
        assert plain.tolist() == ours.tolist() == [8] * 4

    rig.run_audited(body, 2)


@pytest.mark.parametrize("ranks_per_host", [1, 2])
def test_early_checks_work_across_hosts_in_a_group_of_the_backend(ranks_per_host):
    def body(rank):
        group, tensor = nccl.new_group("symmem"), symmem.full((4,), 1.0, device="cuda")
        symmem.ops.all_reduce(tensor, group=group)
        with pytest.raises(symmem.AsymmetryError):
            symmem.ops.all_reduce(tensor[rank:], group=group)
        rig.synchronize()
        assert tensor.tolist() == [4] * 4

    rig.run_audited(body, 4, DOUBLE_RANKS_PER_HOST=ranks_per_host)


def test_whatever_else_is_asked_goes_to_the_backend_underneath():
    def body(rank):
        group, tensor = nccl.new_group(BOTH), torch.full((4,), 1 + rank)
        symmem.init("cuda")

        def others():
            dist.all_reduce(bits := tensor.clone(), Op.BXOR, group)
            assert bits.eq(3).all()
            dist.reduce(total := tensor.clone(), 0, group=group)
            assert rank or total.eq(3).all()
            dist.all_to_all_single(out := tensor.clone(), tensor, [2, 2], [2, 2], group)
            assert out.tolist() == [1, 1, 2, 2]
            dist.all_reduce(strided := tensor.repeat(2, 1).T, group=group)
            assert strided.eq(3).all()
            batch = [
                dist.P2POp(dist.isend, tensor, 1 - rank, group),
                dist.P2POp(dist.irecv, out, 1 - rank, group),
            ]
            assert all(work.wait() for work in dist.batch_isend_irecv(batch))
            assert out.eq(2 - rank).all()

        assert launches(others) == 0

    rig.run_audited(body, 2)


@pytest.mark.parametrize("second", ["reduce", "batch of messages"])
@pytest.mark.parametrize("first", ["asynchronous", "replayed"])
def test_a_call_to_nccl_comes_after_the_groups_earlier_kernel(first, second):
    def body(rank):
        group, tensor, out = nccl.new_group(BOTH), torch.ones(4), torch.zeros(4)
        dist.all_reduce(tensor, group=group)
        replay = rig.capture(lambda: dist.all_reduce(tensor, group=group))
        dist.reduce(torch.ones(1), 0, group=group)
        with rig.new_stream():
            rig.delay(0.3)
            replay() if first == "replayed" else dist.all_reduce(tensor, Op.SUM, group, True)
        if second == "reduce":
            dist.reduce(tensor, 0, group=group)
            assert rank or tensor.eq(8).all()
        else:
            peer = 1 - rank
            batch = [(dist.isend, tensor, peer, group), (dist.irecv, out, peer, group)]
            for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in batch]):
                work.wait()
            assert out.eq(4).all()

    rig.run_audited(body, 2)


@pytest.mark.parametrize("nvshmem_runs", [False, True])
def test_a_kernel_comes_after_the_groups_earlier_call_to_nccl(nvshmem_runs):
    class SlowStream(nccl.Stream):
        def __exit__(self, *error):  # NCCL's kernel is still running, and writes last.
            rig.call("double_delay", self.cuda_stream, 300_000)
            rig.call("double_fill", self.cuda_stream, tensor.data_ptr(), 3, 4)

    def body(rank):
        group = nccl.new_group(BOTH)
        cuda.new_stream = SlowStream
        if nvshmem_runs:  # No wait for the device is needed, which a capture would forbid.
            symmem.init("cuda")
        else:
            dist.reduce(tensor, 0, group=group)
            # The first kernel cannot take its turn behind that call, so it waits for the device.
            symmem.init("cuda")
            assert rig.costs(lambda: dist.all_reduce(tensor, group=group))["device_syncs"] == 1
        work = dist.reduce(tensor, 0, group=group, async_op=True)
        dist.all_reduce(tensor, group=group)
        assert tensor.eq(6).all()
        assert work.wait()

    tensor = torch.zeros(4, dtype=torch.uint8)
    rig.run_audited(body, 2)


def test_a_message_between_two_ranks_does_not_change_their_barrier():
    def body(rank):
        group = nccl.new_group("cuda:symmem")
        group.set_timeout(timedelta(seconds=20))
        backend = group._get_backend(torch.device("cuda"))
        nccl.make_locally()
        if rank < 2:
            with pytest.raises(RuntimeError, match=r"(?i)tag"):  # But NCCL has been made.
                backend.send([torch.ones(2)], -1, -1)
        assert backend.barrier().wait()
        assert rig.log() == []

    rig.run(body, 3)


def test_a_barrier_on_the_cpu_comes_after_a_call_that_only_nccl_has_seen():
    def body(rank):
        group, late = nccl.new_group("cuda:symmem"), torch.zeros(4, dtype=torch.uint8)
        backend = group._get_backend(torch.device("cuda"))
        backend.reduce([torch.ones(2)], dist.ReduceOptions()).wait()
        with rig.new_stream():  # NCCL's kernel is still running.
            rig.delay(0.3)
            rig.fill(late, 1)
        assert backend.barrier().wait()
        assert (late.tolist(), rig.log()) == ([1] * 4, [])

    rig.run(body, 2)


@pytest.mark.parametrize("captured", ["on one rank", "with the first collective", "never"])
def test_a_group_stays_with_nccl_if_the_kernels_could_not_follow_its_earlier_call(captured):
    def body(rank):
        group, tensor = nccl.new_group(BOTH), torch.ones(4)

        def to_nccl():
            dist.reduce(torch.ones(1), 0, group=group)

        def to_either():
            dist.all_reduce(tensor, group=group)

        rig.capture(to_nccl) if captured == "on one rank" and rank else to_nccl()
        symmem.init("cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rig.capture(to_either) if captured == "with the first collective" else to_either()
        told = sum("before the capture" in str(each.message) for each in caught)
        assert (told, launches(to_either)) == ((0, 1) if captured == "never" else (1, 0))
        assert tensor.eq(4).all()
        symmem.finalize()  # A graph of NCCL's calls outlasts this.
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            assert launches(to_either) == (1 if captured == "never" else 0)
        assert tensor.eq(8).all()

    rig.run_audited(body, 2)


def test_one_ranks_strides_do_not_change_its_route():
    def body(rank):
        group, whole = nccl.new_group(BOTH), torch.zeros(2, 2)
        outs = list(whole.T if rank else whole)
        assert launches(lambda: dist.all_gather(outs, torch.full((2,), 1.0 + rank), group)) == 1
        assert [out.tolist() for out in outs] == [[1, 1], [2, 2]]

    rig.run_audited(body, 2, CUDA_LAUNCH_BLOCKING=1)  # torch's copies see no stream here.


@pytest.mark.parametrize("failing", [{0, 1}, {1}])
def test_where_nvshmem_cannot_start_nccl_takes_every_call(failing):
    def body(rank):
        group, tensor = nccl.new_group(BOTH), torch.ones(4)
        if rank in failing:
            os.environ["DOUBLE_DEVICE_SETUP_FAILS"] = "1"
        with pytest.warns(RuntimeWarning, match="(?s)to NCCL.*could not set up the GPU"):
            dist.all_reduce(tensor, group=group)
        dist.all_reduce(tensor, group=group)
        assert (len(rig.log("init")), tensor.tolist()) == (1, [4] * 4)

    rig.run(body, 2)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_work_lets_go_of_its_tensors_once_it_has_been_waited_for(async_op):
    def body(rank):
        group, options = nccl.new_group(BOTH), dist.AllreduceOptions()
        options.asyncOp = async_op
        for options.reduceOp in (Op.SUM, Op.BXOR):
            tensor = torch.ones(4, dtype=torch.int32)
            storage, work = (
                weakref.ref(tensor.untyped_storage()),
                group.allreduce([tensor], options),
            )
            work.wait()
            rig.synchronize()
            del tensor
            deadline = time.monotonic() + 20  # Gloo lets go on a thread of its own.
            while storage() is not None:
                assert time.monotonic() < deadline
                time.sleep(0.01)

    rig.run_audited(body, 2)


def test_coalesced_calls_and_channels_last_tensors_use_the_kernels():
    def body(rank):
        group = nccl.new_group(BOTH)
        tensors = [torch.ones(3), torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)]

        def both():
            with _coalescing_manager(group):
                for tensor in tensors:
                    dist.all_reduce(tensor, group=group)

        assert launches(both) == 2
        assert all(tensor.eq(2).all() for tensor in tensors)

    rig.run_audited(body, 2)


def test_cpu_tensors_keep_to_the_cpus_engine():
    def body(rank):
        group = nccl.new_group(BOTH, plain_device_type="cuda")
        five_collectives(torch.clone, group, rank, 2, async_op=True)
        dist.barrier(group)
        assert rig.log() == []
        tensor = symmem.full((4,), 1.0, device="cuda")
        assert launches(lambda: dist.all_reduce(tensor, group=group)) == 1
        assert tensor.eq(2).all()

    rig.run_audited(body, 2)


def test_subgroups_on_one_host_use_the_kernels_once_nvshmem_runs_and_others_never():
    def body(rank):
        world = nccl.new_group(BOTH)
        here = [nccl.new_group(BOTH, ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        tensor = torch.ones(4)

        def counts():
            return [
                launches(lambda g=group: dist.all_reduce(tensor, group=g))
                for group in (world, here)
            ]

        assert counts() == [0, 0]
        symmem.init("cuda")
        assert counts() == [0, 1]
        assert tensor.eq(64).all()

    rig.run_audited(body, 4, DOUBLE_RANKS_PER_HOST=2)


def test_a_group_starts_nvshmem_again_after_finalize():
    def body(rank):
        group, tensor = nccl.new_group(BOTH), torch.ones(4)
        for _ in range(2):
            dist.all_reduce(tensor, group=group, async_op=True).wait()
            symmem.finalize()
        assert tensor.eq(4).all()

    rig.run_audited(body, 2)


@pytest.mark.parametrize("op", [Op.SUM, Op.BXOR], ids=["kernel", "nccl"])
def test_a_work_gives_its_result_by_the_same_rules_as_on_the_cpu(op):
    def body(rank):
        group, whole = nccl.new_group(BOTH), torch.full((4,), 1 + rank)
        dist.all_reduce(first := torch.ones(1), group=group)
        assert first.item() == 2
        work = dist.all_reduce(whole[2:], op, group, async_op=True)
        work.wait()
        rig.synchronize()
        assert (work.is_success(), work.exception()) == (True, None)
        assert work.result()[0].tolist() == work.get_future().value()[0].tolist() == [3, 3]
        storage = weakref.ref(whole.untyped_storage())
        del whole
        eventually(lambda: storage() is None)  # Gloo lets go on a thread of its own.
        with pytest.raises(symmem.SymmemError, match="the result has been freed"):
            work.result()

    rig.run_audited(body, 2)


def remake_world(rank, name):
    dist.destroy_process_group()
    store = dist.PrefixStore(name, launcher_store())
    dist.init_process_group(BOTH, store=store, rank=rank, world_size=2)


def test_a_new_world_takes_over_and_the_last_calls_error_is_not_lost():
    def body(rank):
        nccl.new_group(BOTH)
        tensor = torch.ones(4)
        for name in "ab":
            remake_world(rank, name)
            assert launches(lambda: dist.all_reduce(tensor)) == 1
        with contextlib.suppress(symmem.SymmemError):  # Its kernel may find the fault at once.
            dist.broadcast(tensor, rank)
        with pytest.raises(symmem.AsymmetryError, match="root 1"):
            dist.destroy_process_group()
        assert tensor.eq(4).all()
        raise RuntimeError("it was not lost")  # After its fault, this rank cannot succeed.

    with pytest.raises(RankError) as raised:
        rig.run(body, 2)
    assert [text.endswith("not lost") for text in raised.value.failures.values()] == [True] * 2


def test_a_rank_may_destroy_its_world_after_a_peer_has_finished():
    def body(rank):
        nccl.new_group(BOTH)
        remake_world(rank, "a")
        dist.all_reduce(tensor := torch.ones(4))
        if rank == 0:
            rig.delay(1)
        dist.destroy_process_group()
        assert tensor.eq(2).all()
        if rank == 1:
            context.at_exit()
            os._exit(0)
        raise RuntimeError("it was destroyed")

    with pytest.raises(RankError, match="RuntimeError: it was destroyed"):
        rig.run(body, 2)


def test_a_group_splits_and_an_early_barrier_chooses_no_gpu():
    def body(rank):
        whole = nccl.new_group(BOTH)
        backend = nccl.new_group("cuda:symmem")._get_backend(torch.device("cuda"))
        backend.barrier().wait()
        assert rig.log() == []
        symmem.init("cuda")
        assert launches(lambda: backend.barrier().wait()) == 1
        if rank != 1:
            part, tensor = whole.split_group([0, 2], group_name="part"), torch.ones(4)
            assert launches(lambda: part.allreduce(tensor).wait()) == 1
            assert tensor.eq(2).all()

    rig.run_audited(body, 3)


def test_torchs_own_function_splits_a_group():
    def body(rank):
        whole = nccl.new_group(BOTH)
        symmem.init("cuda")
        dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda: torch.device("cuda")
        part, tensor = dist.split_group(whole, [[0, 1]]), torch.ones(4)
        assert launches(lambda: dist.all_reduce(tensor, group=part)) == 1
        assert tensor.eq(2).all()

    rig.run_audited(body, 2)


@pytest.mark.parametrize("op", [Op.SUM, Op.BXOR], ids=["kernel", "nccl"])
def test_a_work_that_has_been_waited_for_leaves_torchs_registry(op):
    def body(rank):
        group, tensor = nccl.new_group(BOTH), torch.ones(4, dtype=torch.int32)
        dist.all_reduce(tensor, group=group)
        registered = torch._C._distributed_c10d._get_work_registry_size
        with allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(tensor, op, group)
            assert registered() == 0
            work = dist.all_reduce(tensor, op, group, async_op=True)
            assert registered() == 1
        work.wait()
        assert registered() == 0
        assert tensor.eq(8 if op == Op.SUM else 0).all()

    rig.run_audited(body, 2)


def test_destroying_a_group_waits_for_its_kernels():
    def body(rank):
        group, tensor = nccl.new_group(BOTH), torch.ones(4)
        dist.all_reduce(tensor, group=group)
        with rig.new_stream():
            rig.delay(0.3 * rank)
            work = dist.all_reduce(tensor, group=group, async_op=True)
        dist.destroy_process_group(group)
        assert work.is_completed()
        assert tensor.eq(4).all()

    rig.run_audited(body, 2)


def test_the_first_large_call_may_be_captured_after_an_asynchronous_one():
    def body(rank):
        group, small, large = nccl.new_group(BOTH), torch.ones(4), torch.ones(10_000)
        dist.all_reduce(small, group=group)

        def work():
            dist.all_reduce(small, group=group, async_op=True).wait()
            dist.all_reduce(large, group=group)

        replay = rig.capture(work)
        dist.all_reduce(large, group=group)
        replay()
        assert (small.unique().item(), large.unique().item()) == (4, 4)

    rig.run_audited(body, 2)


def test_only_a_cpu_group_shrinks_and_only_without_cuda_tensors():
    def body(rank):
        store = dist.PrefixStore("second world", launcher_store())
        dist.destroy_process_group()
        dist.init_process_group("symmem", store=store, rank=rank, world_size=2)
        group, tensor = nccl.new_group(BOTH), symmem.empty(4, device="cuda")
        with pytest.raises(symmem.SymmemError, match="is for groups of CPU tensors"):
            dist.shrink_group([1 - rank], group)
        with pytest.raises(symmem.InUseError, match=r"(?s)on CUDA.*float32\[4\] on cuda"):
            dist.shrink_group([1 - rank])
        dist.barrier()
        del tensor
        dist.shrink_group([1 - rank])
        assert symmem.ops.all_reduce(symmem.full((1,), 3.0)) == 3
        symmem.testing.assert_all_freed()

    rig.run(body, 2)
