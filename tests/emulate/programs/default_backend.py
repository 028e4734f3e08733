"""torch's symmetric memory on its default back end, and kernels that use it."""

import os
import threading
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
import triton
import triton.language as tl

from symmem.testing import LeakError, RaceError, assert_no_leaks, assert_no_races
from tests.support.lines import here


def _shared(*shape, value=0.0):
    t = symm_mem.empty(*shape, device="cuda").fill_(value)
    return t, symm_mem.rendezvous(t, dist.group.WORLD)


def allocation_is_local(rank):
    alone = [symm_mem.empty(8, device="cuda") for _ in range(rank)]
    t, handle = _shared(4, value=rank)
    handle.barrier()
    theirs = handle.get_buffer(1 - rank, (4,), t.dtype)
    assert t.device == theirs.device == handle.device == torch.device("cuda", rank)
    assert handle.get_signal_pad(rank).device == t.device
    assert (theirs.tolist(), len(alone)) == ([1 - rank] * 4, rank)
    handle.barrier()
    assert (symm_mem.get_backend("cuda"), handle.multicast_ptr) == ("CUDA", 0)
    with pytest.raises(RuntimeError, match="can not be changed after use"):
        symm_mem.set_backend("NVSHMEM")
    with pytest.raises(RuntimeError, match="--multicast"):
        torch.ops.symm_mem.multimem_all_reduce_(t, "sum", "0")


def operators_run_with_their_workspace_and_streams(rank):
    ops, a = torch.ops.symm_mem, torch.full((4, 4), rank + 1.0, device="cuda")
    whole, b = torch.cat([a * 0 + 1, a * 0 + 2]), torch.eye(4, device="cuda")
    with assert_no_races():
        gathered, (product,) = ops.fused_all_gather_matmul(a, [b], 0, "0")
        scattered = ops.fused_matmul_reduce_scatter(a, b, "sum", 0, "0")
        quiet = torch.ops._c10d_functional.wait_tensor(ops._low_contention_all_gather(a, "0"))
        reduced = ops.one_shot_all_reduce(_shared(4, value=1)[0], "sum", "0")
    for each in (gathered, product, quiet):
        torch.testing.assert_close(each, whole)
    torch.testing.assert_close(scattered, torch.full((2, 4), 3.0, device="cuda"))
    torch.testing.assert_close(reduced, torch.full((4,), 2.0, device="cuda"))


def the_native_gather_and_product_gives_its_result(rank):
    a, b = torch.full((1026, 2), rank + 1.0, device="cuda"), torch.eye(2, device="cuda")
    with pytest.MonkeyPatch.context() as patch, assert_no_races():
        patch.setenv("TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP", "1")
        gathered, (product,) = torch.ops.symm_mem.fused_all_gather_matmul(a, [b], 0, "0")
    assert gathered.tolist() == product.tolist() == [[1, 1]] * 1026 + [[2, 2]] * 1026


def inductor_puts_operands_into_symmetric_memory(rank):
    def summed(x):
        return torch.ops.symm_mem.one_shot_all_reduce(x, "sum", "0")

    def summed_in_place(x):
        return torch.ops.symm_mem.two_shot_all_reduce_(x, "sum", "0")

    x = torch.full((8,), rank + 1.0, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled, in_place = torch.compile(summed), torch.compile(summed_in_place)
        whole = mock.patch.dict(os.environ, TORCH_COMPILE_DISABLE="1")(
            torch.compile(summed, fullgraph=True)
        )
        without_inductor = torch.compile(summed, backend="eager")
        left_out = torch.compile(lambda x: torch.compiler.disable(summed)(x) + 1)
    with assert_no_leaks(), assert_no_races():
        total = compiled(x)
        assert (total.device, total.tolist(), x.tolist()) == (x.device, [3] * 8, [rank + 1] * 8)
        assert whole(x).tolist() == [3] * 8
        assert in_place(x) is x
        assert x.tolist() == [3] * 8
    for refused in (summed, without_inductor, left_out):
        with pytest.raises(RuntimeError, match="must be allocated with"):
            refused(x)


def all_gpus_are_linked(rank):
    cuda = torch.autograd.DeviceType.CUDA
    links = torch._C._distributed_c10d._detect_dma_connectivity(cuda, "nvlink")
    assert (links.device_type, links.connection_type) == (cuda, "nvlink")
    assert [bool(count) for count in links.matrix[rank]] == [gpu != rank for gpu in range(4)]


def the_pool_takes_only_what_is_on_the_gpu(rank):
    with torch.cuda.use_mem_pool(symm_mem.get_mem_pool(torch.device("cuda", rank))):
        t, host = torch.ones(4, device="cuda") * 2, torch.ones(4)
    assert (symm_mem.is_symm_mem_tensor(t), symm_mem.is_symm_mem_tensor(host)) == (True, False)
    assert torch.ops.symm_mem.one_shot_all_reduce(t, "sum", "0").tolist() == [4] * 4


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=[])
@triton.jit
def _fetch(pointers, out, peer, BLOCK: tl.constexpr):
    theirs = tl.load(pointers.to(tl.pointer_type(tl.uint64)) + peer).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, BLOCK), tl.load(theirs + tl.arange(0, BLOCK)))


def kernels_are_interpreted(rank):
    t, handle = _shared(8, value=rank + 1)
    out = torch.zeros(8, device="cuda")
    handle.barrier()
    _fetch[(1,)](handle.buffer_ptrs_dev, out, 1 - rank)
    handle.barrier()
    assert out.tolist() == [2 - rank] * 4 + [0] * 4
    driver = triton.runtime.driver.active
    assert (driver.get_current_target().arch, driver.get_current_device()) == (90, rank)
    assert driver.utils.get_device_properties(0)["max_shared_mem"] == 232448
    with pytest.raises(ValueError, match="out cannot be accessed from Triton"):
        _fetch[(1,)](handle.buffer_ptrs_dev, out.cpu(), 1 - rank)
    with pytest.raises(RuntimeError, match="symmem emulate cannot emulate triton"):
        triton.testing.do_bench(t.sum)


def a_race_is_named_at_the_programs_line(rank):
    t, handle = _shared(4)
    with pytest.raises(RaceError) as caught, assert_no_races():  # noqa: PT012
        site = here(1)
        handle.get_buffer(1 - rank, (4,), t.dtype).cpu()
        t.fill_(1)
    assert site in str(caught.value)


def a_leak_is_named_at_the_programs_line(rank):
    with assert_no_leaks():
        _shared(4)[0].cpu()
    with pytest.raises(LeakError) as caught, assert_no_leaks():  # noqa: PT012
        site = here(1)
        kept = symm_mem.empty(4, device="cuda")
    assert site in str(caught.value)
    del kept


def _races_in(program):
    """Returns the race check's report on a program that has a tensor, its handle and a stream."""
    try:
        with assert_no_races():
            t, handle = _shared(4)
            program(t, handle, torch.cuda.Stream())
    except RaceError as error:
        return str(error)
    return None


def a_missing_wait_for_a_stream_is_named(rank):
    def after(wait):
        def program(t, handle, side):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                t.fill_(1)
            wait(side)
            t.sum()

        return _races_in(program)

    assert "wait_stream" in after(lambda side: None)
    assert "wait_stream" in after(lambda side: side.wait_stream(torch.cuda.current_stream()))
    assert "wait_stream" in after(lambda side: torch.ones(1, device="cuda").item())
    for wait in (
        lambda side: torch.cuda.current_stream().wait_stream(side),
        lambda side: side.record_event().wait(),
        lambda side: side.record_event().synchronize(),
        lambda side: side.synchronize(),
        lambda side: torch.cuda.synchronize(),
    ):
        assert after(wait) is None


def a_side_stream_follows_only_what_the_host_has_waited_for(rank):
    def after(step):
        def program(t, handle, side):
            step(t)
            with side:
                t.fill_(1)

        return _races_in(program)

    assert "wait_stream" in after(lambda t: t.sum())
    assert "wait_stream" in after(lambda t: t.to("cpu", non_blocking=True))
    for step in (
        torch.Tensor.cpu,
        lambda t: t.tolist(),
        lambda t: int(t[0]),
        lambda t: dist.barrier(),
    ):
        assert after(step) is None


def the_host_waits_only_where_it_would(rank):
    ones, other = torch.ones(2, dtype=torch.int64, device="cuda"), rank + 2

    def after(step):
        def program(t, handle, side):
            step()
            with side:
                t.sum()

        return _races_in(program)

    for step in (
        lambda: torch.cuda.synchronize(other),
        lambda: torch.ones(1, device=other).item(),
        lambda: torch.cuda.default_stream(other).synchronize(),
        lambda: ones.repeat_interleave(ones, output_size=2),
        lambda: torch.nn.functional.one_hot(ones, 2),
    ):
        assert "wait_stream" in after(step)
    assert after(lambda: ones.repeat_interleave(ones)) is None
    assert after(lambda: torch.nn.functional.one_hot(ones)) is None


def _poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def copies_masks_and_barriers_may_hold_up_the_host(rank):
    host, gpu = torch.ones(2), torch.ones(2, device="cuda")
    pinned, mask, first = host.pin_memory(), gpu > 0, gpu.long() * 0

    def races_after(step):
        def program(t, handle, side):
            step()
            with side:
                t.sum()

        return _races_in(program) is not None

    waiting = [
        host.cuda,
        lambda: gpu.copy_(pinned),
        lambda: torch.tensor([1], device="cuda"),
        lambda: gpu.__setitem__(0, 1),
        lambda: gpu[mask],
        lambda: gpu[torch.tensor([0])],
        lambda: gpu.__setitem__(mask, gpu + 1),
        lambda: dist.barrier(async_op=True).wait(),
        lambda: gpu[[0, 1]],
        lambda: gpu.__setitem__([0, 1], gpu + 1),
        lambda: dist.group.WORLD.barrier().wait(),
        lambda: dist.all_reduce(gpu, async_op=True).wait(timedelta(seconds=60)),
        lambda: dist.broadcast(gpu, 0, async_op=True).wait(timeout=timedelta(seconds=60)),
        lambda: _poll(dist.all_reduce(gpu, async_op=True)),
    ]
    not_waiting = [
        lambda: host[[0, 1]],
        lambda: gpu[0, None, True],
        lambda: pinned.cuda(non_blocking=True),
        torch.inference_mode()(lambda: pinned.to("cuda", torch.half, non_blocking=True)),
        lambda: gpu.copy_(pinned, True),
        lambda: gpu.copy_(gpu + 1),
        lambda: gpu.to(rank + 2),
        lambda: host.to(rank + 2),
        host[:0].cuda,
        lambda: gpu.__setitem__(slice(None), 1),
        lambda: gpu[first],
        lambda: gpu[host > 0],
        lambda: gpu.__setitem__(mask, 1),
        lambda: dist.barrier(async_op=True).get_future().wait(),
        lambda: dist.all_reduce(gpu, async_op=True).wait(),
    ]
    assert [at for at, step in enumerate(waiting) if races_after(step)] == []
    assert [at for at, step in enumerate(not_waiting) if not races_after(step)] == []


def two_threads_queue_their_work_in_any_order(rank):
    def after(wait):
        def program(t, handle, side):
            queued = []
            thread = threading.Thread(target=lambda: queued.append(t.fill_(1).shape))
            thread.start()
            while not queued:
                time.sleep(0.001)
            wait(thread)
            handle.barrier()
            handle.get_buffer(1 - rank, (4,), t.dtype).sum()
            thread.join()

        return _races_in(program)

    assert "threads are ordered only by" in after(lambda thread: None)
    assert after(lambda thread: thread.join()) is None


def work_is_on_the_gpu_of_its_tensors(rank):
    """These programs lack a ``set_device``, but a kernel goes to the current GPU all the same."""

    def forgets(t, handle, side):
        with torch.cuda.device(rank + 2):
            t.fill_(1)
            torch.cuda.synchronize()
        with side:
            t.sum()

    def has_a_stream_elsewhere(t, handle, side):
        with torch.cuda.Stream(rank + 2):
            t.fill_(1)
        t.sum()

    def launches_elsewhere(t, handle, side):
        with torch.cuda.device(rank + 2):
            _fetch[(1,)](handle.buffer_ptrs_dev, t, rank)

    assert "wait_stream" in _races_in(forgets)
    assert _races_in(has_a_stream_elsewhere) is None
    assert "on the default stream of cuda:" in _races_in(launches_elsewhere)


def streams_that_overlap_need_a_channel_each(rank):
    def on(channel):
        def program(t, handle, side):
            side.wait_stream(torch.cuda.current_stream())
            handle.barrier(0)
            with side:
                handle.barrier(channel)

        return _races_in(program)

    assert "signal pad" in on(0)
    assert on(1) is None


def a_backward_pass_on_two_streams_gets_no_verdict(rank):
    def on(stream_of_first):
        def program(t, handle, side):
            class Fill(torch.autograd.Function):
                forward = staticmethod(lambda _, x: x * 2)
                backward = staticmethod(lambda _, grad: (t.fill_(1), grad)[1])

            leaf = torch.ones(1, device="cuda", requires_grad=True)
            with stream_of_first(side):
                first = Fill.apply(leaf)
            (first + Fill.apply(leaf)).backward()

        return _races_in(program)

    assert on(lambda side: torch.cuda.default_stream()) is None
    with pytest.raises(RuntimeError, match="a GPU would run on different streams"):
        on(lambda side: side)


def only_work_on_the_stream_orders_ranks(rank):
    hosts = dist.new_group(backend="gloo")

    def after(meet):
        def program(t, handle, side):
            meet(handle)
            handle.get_buffer(1 - rank, (4,), t.dtype).sum()

        return _races_in(program)

    assert after(lambda handle: None)  # The rendezvous is the host's, and the fill is still queued.
    assert after(lambda handle: dist.barrier(hosts))
    for meet in (
        lambda handle: handle.barrier(),
        lambda handle: dist.barrier(),
        lambda handle: dist.barrier(async_op=True).wait(),
        lambda handle: dist.all_reduce(torch.ones(1, device="cuda")),
        lambda handle: (torch.cuda.synchronize(), dist.barrier(hosts)),
    ):
        assert after(meet) is None


@triton.jit
def _wait_for(flag, out):
    tl.store(out, 1)
    while tl.atomic_add(flag, 0) == 0:
        pass


def _hopeless(why):
    return pytest.raises(RuntimeError, match=f"since {why}.* streams in program order")


def a_wait_for_later_work_says_so(rank):
    flag, (t, handle) = torch.ones(1, dtype=torch.int32, device="cuda"), _shared(4)
    with torch.cuda.Stream():
        _wait_for[(1,)](flag, t)
        with _hopeless("no other rank can write there"):
            _wait_for[(1,)](flag.zero_(), [t, torch.ones(1, device="cuda")][rank])
        with pytest.raises(RuntimeError, match="streams in program order"):
            handle.wait_signal(1 - rank, timeout_ms=10)
    dist.barrier()


def ranks_that_all_wait_for_later_work_say_so(rank):
    t, handle = _shared(4)
    waits = [lambda: handle.wait_signal(1), lambda: _wait_for[(2,)](t.view(torch.int32), t[1:])]
    with _hopeless("every rank is waiting"):
        waits[rank]()
    dist.barrier()


def a_long_wait_goes_on_while_something_may_end_it(rank):
    """Rank 0 waits for a peer, which waits for a thread of its own."""
    t, handle = _shared(4)
    handle.barrier()
    if rank == 1:
        flag = torch.zeros(1, dtype=torch.int32, device="cuda")
        threading.Thread(target=lambda: (time.sleep(2), flag.fill_(1))).start()
        _wait_for[(1,)](flag, t)
        handle.put_signal(0)
    else:
        handle.wait_signal(1)
    handle.barrier()
    assert handle.get_buffer(1, (1,), t.dtype).item() == 1
    handle.barrier()
