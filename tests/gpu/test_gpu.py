import time
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as torch_api
from torch.nn.parallel import DistributedDataParallel

import symmem
from symmem import ops
from symmem._cli import main
from symmem.testing import assert_all_freed
from tests.backends.contract import BackendContract
from tests.backends.contract.suite import run
from tests.backends.nvshmem.device_suite import OneSidedContract
from tests.backends.nvshmem.group_suite import GroupContract
from tests.backends.nvshmem.kernel_suite import KernelContract
from tests.backends.nvshmem.ops_suite import OpsContract
from tests.backends.nvshmem.suite import SignalContract, StreamContract

from . import rig

# With a GPU but no usable NVSHMEM, the tests fail. Without one, tests/conftest.py deselects them.
pytestmark = pytest.mark.gpu

MIB = 1 << 20


class Memory(BackendContract, SignalContract, StreamContract):
    """With what the double cannot show."""

    @pytest.mark.parametrize("world", [1, 2])
    def test_tensors_are_ordinary_cuda_tensors(self, backend, world):
        def body(rank):
            for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool):
                tensor = symmem.zeros(3, 5, dtype=dtype, device="cuda")
                assert tensor.device == torch.device("cuda", torch.cuda.current_device())
                assert not tensor.view(torch.uint8).any()
            with torch.device("cuda"):
                weight = symmem.full((8, 8), 2.0).requires_grad_()
            (weight @ weight).sum().backward()
            assert weight.grad.eq(32).all()
            symmem.free(tensor)
            del weight
            assert_all_freed()

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2])
    def test_torchs_allocations_are_captured_and_none_is_sent(self, backend, world):
        def body(rank):
            pool = symmem.MemPool("cuda")
            with symmem.use_mem_pool(pool, capture=True):
                tensor = torch.full((8,), 1.0 + rank, device="cuda")
            assert ops.all_reduce(tensor, "max").eq(world).all()
            with pytest.raises(symmem.InvalidArgumentError, match="send a clone"):
                ForkingPickler.dumps(tensor)
            compiled = torch.compile(
                lambda x: ops.all_reduce(x * 2), fullgraph=True, backend="aot_eager"
            )
            assert compiled(tensor).eq(2 * world * world).all()
            del tensor
            pool.empty_cache()
            torch.cuda.empty_cache()
            assert_all_freed()

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2])
    def test_the_driver_confirms_that_memory_is_reused_and_returned(self, backend, world):
        def body(rank):
            def free():
                torch.cuda.synchronize()
                torch.distributed.barrier()
                figure = torch.cuda.mem_get_info()[0]
                torch.distributed.barrier()
                return figure

            symmem.zeros(1024 * MIB, dtype=torch.uint8, device="cuda")
            grown = free()
            for _ in range(200):
                symmem.rendezvous(symmem.zeros(1024 * MIB, dtype=torch.uint8, device="cuda"))
            assert free() > grown - 256 * MIB
            symmem.finalize()
            assert free() > grown + 1024 * MIB

        run(backend, body, world)


class Training:
    @pytest.mark.parametrize("world", [1, 2])
    def test_ddp_averages_gradients(self, backend, world):
        def body(rank):
            group = backend.new_group("cuda:symmem")
            layer = torch.nn.Linear(4, 1, device=backend.plain_device)
            model = DistributedDataParallel(layer, process_group=group)
            for step in range(3):  # DDP rebuilds its buckets after the first.
                model.zero_grad()
                given = torch.full((1, 4), 1.0 + step + rank, device=backend.plain_device)
                model(given).sum().backward()
                assert layer.weight.grad.eq(step + (world + 1) / 2).all()
            dist.destroy_process_group(group)

        run(backend, body, world)


class Collectives(OpsContract, KernelContract, GroupContract, OneSidedContract, Training):
    pass


class OnOneCard:
    """Without MPS, the ranks' kernels take turns."""

    seconds = rig.SECONDS

    @pytest.fixture
    def backend(self):
        return rig.gpu((2,), one_card=True, seconds=self.seconds)


class OnACardEach:
    seconds = rig.SECONDS

    @pytest.fixture
    def backend(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        return rig.gpu(tuple(range(2, torch.cuda.device_count() + 1)), seconds=self.seconds)


class TestOneRank(Memory, OpsContract, OneSidedContract, Training):
    @pytest.fixture
    def backend(self):
        return rig.gpu((1,))

    def test_the_doctor_agrees(self, backend):
        assert backend.launch(lambda rank: main(["doctor", "--require=cuda"]), 1) == [0]

    def test_calls_go_to_a_real_nccl_in_order(self, backend):
        """NCCL refuses ranks that share a card, so on one card it runs only in a world of one."""

        def body(rank):
            group = backend.new_group("cuda:symmem")
            tensor = symmem.zeros(6, device="cuda")
            out = torch.zeros(6, device=backend.plain_device)
            backend.delay(0.1)
            works = [
                dist.all_reduce(tensor.add_(3), group=group, async_op=True),
                dist.reduce(tensor, 0, group=group, async_op=True),
                dist.all_to_all_single(out, tensor, [6], [6], group, async_op=True),
            ]
            assert all(work.wait() for work in works)
            assert out.eq(3).all()
            dist.destroy_process_group(group)

        run(backend, body, 1)

    def test_an_idle_rank_has_one_step_of_heap_and_no_busy_thread(self, backend):
        def body(rank):
            free = torch.cuda.mem_get_info()[0]
            symmem.init("cuda")
            taken, stats = free - torch.cuda.mem_get_info()[0], symmem.memory_stats("cuda")
            print(f"the driver counts {taken / MIB:.0f} MiB; {stats}")
            assert stats.heap_bytes + stats.nvshmem_bytes == pytest.approx(taken, abs=64 * MIB)
            assert 0 < stats.nvshmem_bytes < taken < 1024 * MIB
            busy = time.process_time()
            time.sleep(1)
            assert time.process_time() - busy < 0.5

        run(backend, body, 1)


class TestOneCardMemory(OnOneCard, Memory):
    pass


class TestOneCardCollectives(OnOneCard, Collectives):
    pass


class TestCardsCollectives(OnACardEach, Collectives):
    def test_messages_go_to_nccl(self, backend):
        def body(rank):
            group = backend.new_group("cuda:symmem")
            sent, received = torch.full((2, 4), rank, device="cuda")
            batch = [
                dist.P2POp(dist.isend, sent, 1 - rank, group),
                dist.P2POp(dist.irecv, received, 1 - rank, group),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            assert received.eq(1 - rank).all()
            dist.destroy_process_group(group)

        run(backend, body, 2)


class TestCardsMemory(OnACardEach, Memory):
    def test_nvshmem_is_shared_with_torchs_back_end(self, backend):
        if not torch_api.is_nvshmem_available():
            pytest.skip("this torch has no NVSHMEM back end")

        def body(rank):
            torch_api.set_backend("NVSHMEM")
            theirs = torch_api.empty(1024, device="cuda").fill_(rank)
            ours = symmem.full((1024,), 10.0 + rank, device="cuda")
            assert ops.all_reduce(ours).eq(21).all()
            del ours
            symmem.finalize()
            assert theirs.eq(rank).all()

        run(backend, body, 2)
