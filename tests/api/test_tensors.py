"""Allocation with no process group."""

import inspect
import random
import threading

import numpy as np
import pytest
import torch

import symmem

pytestmark = pytest.mark.every_torch

DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype)},
    key=str,
)


def test_sizes_are_read_as_torch_reads_them():
    for size in [
        (2, 3),
        ((2, 3),),
        ([2, 3],),
        (torch.Size([2, 3]),),
        (np.int64(2), torch.tensor(3)),
    ]:
        tensor = symmem.empty(*size)
        assert type(tensor) is torch.Tensor
        assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (3, 1), torch.float32)
    assert symmem.empty(()).shape == ()
    assert symmem.empty([1] * 20).dim() == 20
    assert list(inspect.signature(symmem.empty).parameters) == ["size", "dtype", "device"]


@pytest.mark.filterwarnings("ignore:.*Complex.* support is experimental")
def test_every_dtype():
    for dtype in DTYPES:
        if str(dtype).startswith("torch.q"):
            with pytest.raises(symmem.InvalidArgumentError, match="quantizer"):
                symmem.empty(3, dtype=dtype)
            continue
        tensor = symmem.zeros(3, 4, dtype=dtype)
        assert (tensor.dtype, tensor.shape, tensor.data_ptr() % 256) == (dtype, (3, 4), 0)
        assert not tensor.view(torch.uint8).any()
        assert symmem.active_allocations()[-1].dtype == dtype
        assert symmem.rendezvous(tensor).get_buffer(0, [12], dtype).dtype == dtype
        symmem.free(tensor)
        assert symmem.num_active_allocations() == 0


@pytest.mark.parametrize("value", [True, 7, -0.0, 2.5, 1 + 2j, float("inf"), torch.tensor(3)])
def test_full_matches_torch(value):
    ours, theirs = symmem.full((5,), value), torch.full((5,), value)
    assert ours.dtype == theirs.dtype
    assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def test_zeros_clears_a_block_from_a_pool():
    with symmem.use_mem_pool(symmem.MemPool()):
        for dtype in (torch.float32, torch.complex128, torch.bool):
            symmem.full((100,), 1, dtype=dtype)
            assert not symmem.zeros(100, dtype=dtype).any()


def test_defaults_follow_torch():
    torch.set_default_dtype(torch.float64)
    try:
        assert symmem.empty(1).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        with pytest.raises(symmem.BackendUnavailableError, match="meta"):
            symmem.empty(1)
        assert symmem.zeros(1, device=" CPU ").item() == 0
    like = symmem.empty_like(torch.ones(2, 3, dtype=torch.int16).t())
    assert (like.shape, like.dtype, like.is_contiguous()) == ((3, 2), torch.int16, True)


def test_a_tensor_with_no_elements_is_an_allocation():
    tensor = symmem.empty(0, 5)
    assert symmem.is_symm_mem_tensor(tensor)
    assert not symmem.is_symm_mem_tensor(torch.empty(0, 5))
    assert symmem.rendezvous(tensor).buffer_size == 0
    assert symmem.num_active_allocations() == 1
    del tensor
    assert symmem.num_active_allocations() == 0


def test_recognising_tensors_never_raises():
    tensor = symmem.empty(10)
    assert symmem.is_symm_mem_tensor(tensor[3:].view(torch.int8))
    assert symmem.is_symm_mem_tensor(torch.nn.Parameter(tensor))
    assert symmem.is_symm_mem_tensor(torch.from_numpy(tensor.numpy()[4:]))
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    others = [tensor.clone(), tensor.to_sparse(), torch.ones(3, device="meta"), fake, None, "x"]
    assert not any(map(symmem.is_symm_mem_tensor, others))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1000)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: symmem.empty(-1), symmem.InvalidArgumentError, "size is negative"),
        (lambda: symmem.empty(3, -1), ValueError, "size is negative"),
        (lambda: symmem.empty(1 << 40, 1 << 40), symmem.InvalidArgumentError, "overflows"),
        (lambda: symmem.empty(0, 1 << 40, 1 << 40), symmem.InvalidArgumentError, "overflows"),
        (lambda: symmem.empty(1 << 100), symmem.InvalidArgumentError, "overflows"),
        (lambda: symmem.empty([1] * 65), symmem.InvalidArgumentError, "65 dimensions"),
        (lambda: symmem.empty(1 << 50), torch.OutOfMemoryError, "cannot allocate"),
        (lambda: symmem.empty(), TypeError, "size is missing"),
        (lambda: symmem.empty(2.0), TypeError, "size must be an integer"),
        (lambda: symmem.empty("3"), TypeError, "size must be an integer"),
        (lambda: symmem.empty(True), TypeError, "size must be an integer"),
        (lambda: symmem.empty(1, dtype="float32"), TypeError, "dtype"),
        (lambda: symmem.empty(1, colour=1), TypeError, "colour"),
        (lambda: symmem.empty(1, device="gpu"), symmem.InvalidArgumentError, "not a device"),
        (lambda: symmem.empty(1, device="mps"), symmem.BackendUnavailableError, "mps"),
        (lambda: symmem.empty(1, device=1.5), TypeError, "device"),
        (lambda: symmem.full((1,), "a"), TypeError, "fill_value"),
        (lambda: symmem.full((1,), None), TypeError, "fill_value"),
        (lambda: symmem.full((1,), 300, dtype=torch.int8), ValueError, "fill_value"),
        (lambda: symmem.empty_like([1]), TypeError, "input"),
        (lambda: symmem.rendezvous(torch.ones(1)), symmem.InvalidArgumentError, "symmetric"),
        (lambda: symmem.rendezvous(3), TypeError, "tensor"),
        (lambda: symmem.rendezvous(torch.ones(1), "0"), symmem.InvalidArgumentError, "group"),
        (lambda: symmem.rendezvous(torch.ones(1), 1), TypeError, "group"),
        (lambda: symmem.free(torch.ones(1)), symmem.InvalidArgumentError, "symmetric"),
        (lambda: symmem.use_mem_pool(None).__enter__(), TypeError, "pool"),
        (lambda: symmem.set_backend("NCCL"), symmem.InvalidArgumentError, "NCCL"),
        (lambda: symmem.set_signal_pad_size(-4), symmem.InvalidArgumentError, "size"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    symmem.init()
    before = symmem.memory_stats()
    with pytest.raises(error, match=message):
        call()
    assert symmem.memory_stats() == before


def test_free_releases_under_every_name():
    tensor = symmem.empty(100)
    alias, handle = [tensor], symmem.rendezvous(tensor)
    symmem.free(tensor)
    assert (alias[0].numel(), symmem.num_active_allocations(), handle.is_valid) == (0, 0, False)
    with torch.inference_mode():
        tensor = symmem.empty(5)
    symmem.free(tensor)
    symmem.free(weights := symmem.empty(5).requires_grad_())
    assert (weights.numel(), symmem.num_active_allocations()) == (0, 0)


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor[1:],
        lambda tensor: tensor.detach(),
        lambda tensor: symmem.rendezvous(tensor).get_signal_pad(0),
        lambda tensor: tensor.numpy(),
        lambda tensor: torch.from_dlpack(tensor),
        lambda tensor: np.from_dlpack(tensor),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: tensor * torch.ones(4, requires_grad=True),
    ],
)
def test_free_refuses_while_anything_else_holds_the_memory(hold, monkeypatch):
    monkeypatch.setattr(symmem._runtime.settling, "SECONDS", 0.01)
    tensor = symmem.full((4,), 5.0)
    holder = hold(tensor)
    with pytest.raises(symmem.InUseError, match="holds it"):
        symmem.free(tensor)
    assert tensor.tolist() == [5] * 4
    del holder
    symmem.free(tensor)
    assert symmem.num_active_allocations() == 0


def test_free_waits_for_a_thread_to_let_go_and_refuses_views():
    tensor = symmem.empty(4)
    for view in (tensor[1:], tensor.view(2, 2), tensor[:], tensor.view(torch.int32)):
        with pytest.raises(ValueError, match="is a view"):
            symmem.free(view)
    held = [view]
    del view
    threading.Timer(0.05, held.clear).start()
    symmem.free(tensor)
    assert symmem.num_active_allocations() == 0


def test_figures_and_records():
    small, line = symmem.empty(2, 5, dtype=torch.int16), inspect.currentframe().f_lineno
    large = symmem.zeros(1 << 20)
    first, second = symmem.active_allocations()
    assert (first.nbytes, first.shape, first.dtype) == (20, (2, 5), torch.int16)
    assert (first.device, first.site, first.phase) == (small.device, f"{__file__}:{line}", None)
    assert (second.site, second.id) == (f"{__file__}:{line + 1}", first.id + 1)
    del large
    stats = symmem.memory_stats()
    assert (stats.active_bytes, stats.peak_active_bytes) == (20, 20 + (4 << 20))
    assert 20 + symmem.get_signal_pad_size() <= stats.reserved_bytes == stats.heap_bytes
    symmem.reset_peak_memory_stats()
    assert symmem.memory_stats("cpu").peak_reserved_bytes == stats.reserved_bytes
    assert symmem.num_active_allocations("cuda") == 0


def test_the_pad_size_applies_to_later_allocations():
    early = symmem.empty(1)
    assert symmem.get_signal_pad_size() == 9216
    symmem.set_signal_pad_size(100_000)
    try:
        late = symmem.empty(1)
    finally:
        symmem.set_signal_pad_size(9216)
    assert [symmem.rendezvous(each).get_signal_pad(0).nbytes for each in (early, late)] == [
        9216,
        100_000,
    ]


def test_a_pool_is_for_one_thread_and_its_tensors_outlive_it():
    pool = symmem.MemPool()
    with symmem.use_mem_pool(pool):
        thread = threading.Thread(target=symmem.empty, args=[100])
        thread.start()
        thread.join()
        assert not symmem.is_symm_mem_tensor(torch.empty(100))
        assert symmem.memory_stats().cached_bytes == 0
        kept = symmem.full((100,), 1.0)
        symmem.empty(100)
    assert symmem.memory_stats().cached_bytes > 0
    del pool
    assert (symmem.memory_stats().cached_bytes, kept.sum()) == (0, 100)
    del kept
    assert symmem.memory_stats().reserved_bytes == 0


def test_threads_allocate_and_drop_each_others_tensors():
    pool, shelf, wrong = symmem.MemPool(), [], []

    def work(seed):
        generator = random.Random(seed)
        with symmem.use_mem_pool(pool):
            for step in range(500):
                value = seed * 1000 + step
                shelf.append((symmem.full((generator.randrange(1, 9000),), value), value))
                if step % 50 == 0:
                    pool.empty_cache()
                if step >= 10:
                    tensor, value = shelf.pop(0)
                    wrong.extend(tensor[tensor != value].tolist())

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (wrong, symmem.num_active_allocations()) == ([], 40)
    shelf.clear()
    pool.empty_cache()
    assert symmem.memory_stats().reserved_bytes == 0
