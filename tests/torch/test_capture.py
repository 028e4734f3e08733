"""use_mem_pool(pool, capture=True)."""

import contextlib
import copy
import ctypes
import io
import pickle
import sys
import threading

import pytest
import torch

import symmem
from symmem._base import cuda
from symmem.testing import LeakError, assert_all_freed, assert_no_leaks, run_ranks
from tests.backends.nvshmem import rig
from tests.support.children import Child
from tests.support.lines import here
from tests.torch.bridge.support import compiled_bridge

pytestmark = pytest.mark.every_torch
symmetric = symmem.is_symm_mem_tensor


def run(body, world, **options):
    with compiled_bridge():
        run_ranks(body, world, **options)


@pytest.mark.parametrize("strict", [False, True])
def test_peers_read_a_model_that_was_built_inside(strict):
    def build(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))

    def body(rank):
        symmem.init(strict=strict)
        pool = symmem.MemPool()
        with symmem.use_mem_pool(pool, capture=True):
            model = build(rank)
        records = symmem.active_allocations()
        assert len(records) == len(model.state_dict())
        assert all("test_capture.py" in each.site for each in records)
        for ours, theirs in zip(
            model.state_dict().values(), build(1 - rank).state_dict().values(), strict=True
        ):
            handle = symmem.rendezvous(ours)
            assert torch.equal(handle.get_buffer(1 - rank, ours.shape, ours.dtype), theirs)
        del ours
        with pytest.raises(LeakError, match=r"local model\.0\.weight"):
            assert_all_freed()
        del model
        pool.empty_cache()
        assert_all_freed()

    run(body, 2)


def test_only_this_thread_inside_the_innermost_context_is_captured():
    def body(rank):
        pool, elsewhere = symmem.MemPool(), []
        with contextlib.suppress(KeyError), symmem.use_mem_pool(pool, capture=True):
            thread = threading.Thread(target=lambda: elsewhere.append(torch.ones(4)))
            thread.start()
            thread.join()
            with symmem.use_mem_pool(pool):
                elsewhere.append(torch.ones(4))
            inside = torch.ones(4) + 1
            raise KeyError
        assert symmetric(inside)
        assert not any(map(symmetric, [*elsewhere, torch.ones(4), inside + 1]))
        assert symmem.num_active_allocations() == 1
        symmem.free(inside)
        assert symmem.num_active_allocations() == 0

    run(body, 1, backend=None)


def test_storages_are_resized_and_training_gives_the_same_numbers():
    def train():
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 8, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(2):
            model(torch.randn(2, 3, 16, 16)).square().mean().backward()
            optimizer.step()
        return model.weight.tolist()

    def body(rank):
        pool, expected = symmem.MemPool(), train()
        with symmem.use_mem_pool(pool, capture=True):
            assert train() == expected
            grown, shrunk = torch.arange(4), torch.ones(4)
            grown.resize_(100_000)
            assert symmetric(grown)
        assert train() == expected
        shrunk.untyped_storage().resize_(0)
        assert symmem.num_active_allocations() == 1
        shrunk.untyped_storage().resize_(16)
        grown.resize_(200_000)
        assert symmem.num_active_allocations() == 0
        assert copy.deepcopy(grown)[:4].tolist() == [0, 1, 2, 3]
        assert shrunk.fill_(2).sum() == 8

    run(body, 1, backend=None)


def test_a_limit_is_an_error_and_a_leak_is_counted_once():
    def body(rank):
        symmem.init(heap_limit="1MiB")
        kept = []
        with symmem.use_mem_pool(symmem.MemPool(), capture=True):
            with pytest.raises(symmem.OutOfMemoryError, match="heap limit"):
                torch.empty(1 << 20)
            with (
                pytest.raises(LeakError, match=r"1 symmetric allocation still"),
                assert_no_leaks(track="all"),
            ):
                kept.append(torch.ones(4))

    run(body, 1, backend=None)


def test_on_cuda_torchs_own_pool_gets_its_segments_from_symmem():
    class TorchsPool:
        """As torch.cuda.MemPool over a pluggable allocator: keeps segments until dropped."""

        def __init__(self, library, allocate, free, device):
            self.allocate, self.free = (ctypes.PyDLL(library)[name] for name in (allocate, free))
            self.allocate.restype = ctypes.c_void_p
            self.index, self.segments = device.index, []

        def grow(self):
            self.segments.append(self.allocate(ctypes.c_size_t(2 << 20), self.index, None))

        def __del__(self):
            for segment in self.segments:
                self.free(ctypes.c_void_p(segment), ctypes.c_size_t(2 << 20), self.index, None)

    def body(rank):
        cuda.new_pool = TorchsPool
        cuda.use_pool = lambda pool, device: contextlib.nullcontext(pool.grow())
        pool = symmem.MemPool("cuda")
        for _ in range(2):
            with symmem.use_mem_pool(pool, capture=True):
                assert not symmetric(torch.ones(4))
        assert [each.nbytes for each in symmem.active_allocations("cuda")] == [2 << 20] * 2
        pool.empty_cache()
        assert_all_freed()

    with compiled_bridge():
        rig.run_audited(body, 2)


def test_contexts_may_end_in_any_order():
    def capturing():
        with symmem.use_mem_pool(symmem.MemPool(), capture=True):
            yield

    def body(rank):
        next(generator := capturing())
        with symmem.use_mem_pool(symmem.MemPool()):
            generator.close()
        assert not symmem.is_symm_mem_tensor(torch.ones(1))

    run(body, 1)


def test_copies_and_loaded_tensors_are_captured_too():
    def body(rank):
        model, old_format = torch.nn.BatchNorm1d(4), io.BytesIO()
        torch.save(model.running_var, old_format, _use_new_zipfile_serialization=False)
        old_format.seek(0)
        with symmem.use_mem_pool(symmem.MemPool(), capture=True):
            copies = list(copy.deepcopy(model).state_dict().values())
            loaded = [pickle.loads(pickle.dumps(model.running_var)), torch.load(old_format)]
            storages = torch.UntypedStorage([1, 2]), torch.UntypedStorage(2, device="meta")
            assert torch.UntypedStorage(size=8).nbytes() == 8
        assert all(map(symmetric, copies + loaded))
        assert all(map(torch.equal, copies, model.state_dict().values()))
        assert [each.tolist() for each in loaded] == [[1] * 4] * 2
        assert (storages[0].tolist(), storages[1].device.type) == ([1, 2], "meta")
        assert symmem.num_active_allocations() == len(copies + loaded) + 1
        assert not symmetric(copy.deepcopy(loaded[0]))

    run(body, 1, backend=None)


def test_each_tensor_has_the_line_of_its_own_operator():
    def body(rank):
        with symmem.use_mem_pool(symmem.MemPool(), capture=True):
            first = torch.ones(3, requires_grad=True), here()
            with torch.profiler.record_function("a scope is no operator"):
                second = torch.tensor([1.0, 2.0]), here()
                third = first[0].detach().exp(), here()
        sites = [each.site for each in symmem.active_allocations()]
        assert sites == [line for _, line in (first, second, third)]

    run(body, 1, backend=None)


@pytest.mark.parametrize(("world", "strict"), [(1, False), (2, True)])
def test_allocating_under_the_generators_lock_never_waits_for_the_gil(world, strict):
    def body(rank):
        weights, stop = torch.ones(1000), threading.Event()
        symmem.init(heap_limit="1MiB")

        def read_the_state():  # It waits for the generator's lock with the GIL held.
            while not stop.is_set():
                torch.get_rng_state()

        sys.setswitchinterval(1e-5)
        threading.Thread(target=read_the_state, daemon=True).start()
        too_many = torch.ones(1 << 19)
        with symmem.use_mem_pool(symmem.MemPool(), capture=True):
            for _ in range(100):
                assert symmetric(torch.multinomial(weights, 5, replacement=True))
                with pytest.raises(symmem.OutOfMemoryError, match="heap limit"):
                    torch.multinomial(too_many, 5, replacement=True)
        stop.set()

    run(body, world, strict=strict)


def allocates_plainly(_):
    return torch.ones(4).add(1).tolist(), symmem.num_active_allocations()


def test_a_child_that_is_forked_inside_gets_ordinary_tensors():
    def body(rank):
        with symmem.use_mem_pool(symmem.MemPool(), capture=True), Child(None) as child:
            assert child.ask(allocates_plainly) == ([2] * 4, 0)

    run(body, 1, backend=None)


def test_what_is_allocated_outside_an_operator_has_its_own_line_and_is_no_ones_cache():
    def body(rank):
        file, pool = io.BytesIO(), symmem.MemPool()
        torch.save(torch.ones(4), file)
        file.seek(0)
        with symmem.use_mem_pool(pool, capture=True):
            with symmem.testing.expect_persistent():
                _cache = torch.zeros(4)
            _state, line = torch.get_rng_state(), here()
            _loaded = torch.load(file)
        with pytest.raises(LeakError, match="2 symmetric allocations still") as caught:
            symmem.testing.assert_no_active_allocations()
        assert f"allocated at {line}" in str(caught.value)

    run(body, 1, backend=None)
