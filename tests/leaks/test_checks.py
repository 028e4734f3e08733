"""Each check catches a planted leak, and passes once the leak is gone."""

import asyncio
import dataclasses
import gc
import threading
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._leaks import checks as _leaks
from symmem._runtime import settling
from symmem.testing import (
    LeakError,
    assert_all_freed,
    assert_no_active_allocations,
    assert_no_leaks,
    expect_persistent,
    run_ranks,
)
from tests.support import kernel
from tests.support.lines import here


def failure_of(check, **options):
    try:
        check(**options)
    except LeakError as error:
        return str(error)
    return None


@pytest.mark.usefixtures("impatient")
class TestNoActiveAllocations:
    def test_lists_size_site_and_holder_and_keeps_nothing(self):
        leaked, site = symmem.empty(256, 4), here()
        spare = symmem.empty(1)
        with pytest.raises(LeakError) as caught:
            assert_no_active_allocations(ignore=[spare])
        assert isinstance(caught.value, AssertionError)
        heading, entry, holder = str(caught.value).splitlines()
        assert heading == "1 symmetric allocation still active (4.0 KiB):"
        assert entry == f"  4.0 KiB float32[256, 4] on cpu, allocated at {site}"
        assert holder.startswith("    held by local leaked of ")
        del leaked, spare
        assert_no_active_allocations()

    def test_does_not_collect_a_cycle(self):
        cycle = [symmem.empty(1)]
        cycle.append(cycle)
        gc.collect()  # Makes it old, so that no collection comes before the check.
        del cycle
        assert "reference cycle" in failure_of(assert_no_active_allocations)
        assert gc.isenabled()
        assert symmem.num_active_allocations() == 1

    def test_ignore_persistent_and_device(self):
        with expect_persistent():
            with expect_persistent():
                pass
            cache = symmem.empty(1)
        ignored = symmem.empty(4)
        assert_no_active_allocations(ignore=[ignored[2:], torch.ones(1)])
        assert_no_active_allocations(ignore=ignored)
        assert_no_active_allocations("cuda")
        assert failure_of(assert_no_active_allocations, device="cpu").startswith("1 symmetric")
        for wrong in (3, ["ignored"]):
            with pytest.raises(TypeError, match="ignore must be"):
                assert_no_active_allocations(ignore=wrong)
        del cache

    def test_many_leaks_make_a_short_report(self):
        alike = [symmem.empty(100) for _ in range(500)]
        unlike = [symmem.empty(size) for size in range(30)]
        report = failure_of(assert_no_active_allocations)
        lines = report.splitlines()
        assert lines[1].startswith("  195.3 KiB in 500 allocations held by local alike[*] of ")
        assert lines[2].startswith("  1.7 KiB in 30 allocations held by local unlike[*] of ")
        assert lines[4].startswith("    500 x 400 B")
        assert report.endswith("and 27 more allocations")
        assert len(lines) < 15
        del alike, unlike


def test_a_check_waits_for_a_worker_thread(monkeypatch):
    monkeypatch.setattr(settling, "SECONDS", 60)
    held = [symmem.empty(1)]
    threading.Timer(0.05, held.clear).start()
    assert_no_active_allocations()
    assert not held


@pytest.mark.usefixtures("impatient")
class TestNoLeaks:
    def test_blames_only_what_the_body_kept(self):
        earlier, kept = symmem.empty(1), []

        def body():
            with assert_no_leaks():
                symmem.empty(2)
                kept.append(symmem.empty(3))
                kept.append(torch.empty(4))

        report = failure_of(body)
        assert report.startswith("1 symmetric allocation still active (12 B)")
        assert "kept[0]" in report
        with assert_no_leaks(ignore=kept):
            kept.append(symmem.empty(5))
            with expect_persistent():
                cache = symmem.empty(6)
        del earlier, cache

    def test_a_cycle_is_a_leak_however_much_garbage_follows(self):
        @assert_no_leaks()
        def body():
            cycle = [symmem.empty(1)]
            cycle.append(cycle)
            del cycle
            return len([[] for _ in range(200_000)])

        assert "reference cycle" in failure_of(body)
        assert gc.isenabled()

    def test_the_bodys_exception_passes_unchanged(self):
        @dataclasses.dataclass(frozen=True)
        class FrozenError(Exception):
            tensor: object

        @assert_no_leaks(track="all")
        def body():
            raise FrozenError(symmem.empty(1))

        with pytest.raises(FrozenError) as caught:
            body()
        assert caught.value.__context__ is None
        assert gc.isenabled()
        assert torch._C._len_torch_dispatch_stack() == 0

    def test_as_a_decorator_it_spans_generators_and_coroutines(self):
        kept = []

        @assert_no_leaks()
        def generator():
            yield
            kept.append(symmem.empty(1))

        @assert_no_leaks()
        async def coroutine():
            await asyncio.sleep(0)
            return symmem.empty(2)

        assert "float32[1]" in failure_of(lambda: list(generator()))
        assert "local return_value" in failure_of(lambda: asyncio.run(coroutine()))

    @pytest.mark.every_torch
    def test_track_all_sees_backward(self):
        weight, kept = torch.ones(256, requires_grad=True), []

        @assert_no_leaks(track="all", ignore=kept)
        def step():
            (weight * 2).sum().backward()
            kept.append(torch.tensor([1.0, 2.0]))

        report = failure_of(step)
        assert report.startswith("1 ordinary tensor still active (1.0 KiB)")
        assert "weight.grad" in report
        step()  # The gradient is older than this run.

    @pytest.mark.every_torch
    @pytest.mark.filterwarnings("ignore:.*nested tensors")
    def test_track_all_sees_inside_other_kinds_of_tensor(self):
        from torch.testing._internal.two_tensor import TwoTensor

        pair, kept = TwoTensor(torch.ones(3), torch.ones(3)), []

        def body():
            kept.append(pair + 1)
            kept.append(torch.nested.nested_tensor([torch.ones(2), torch.ones(5)]))

        report = failure_of(assert_no_leaks(track="all")(body))
        assert "2 x 12 B float32[3]" in report
        assert "52 B in 3 allocations held by local kept[*]" in report
        assert "kept[0].a" in report
        assert "28 B float32[7]" in report
        with assert_no_leaks(track="all", ignore=kept):
            kept.append(pair + 1)

    def test_bad_arguments_fail_before_the_body(self):
        with pytest.raises(symmem.InvalidArgumentError, match="track is 'everything'"):
            assert_no_leaks(track="everything")
        with pytest.raises(TypeError, match="each of ignore"):
            assert_no_leaks(ignore=[1])
        check = assert_no_leaks()
        with check, pytest.raises(symmem.SymmemError, match="open already"), check:
            pass


@pytest.mark.parametrize("strict", [False, True])
def test_all_freed_names_the_cause_on_every_rank(strict):
    def rank_main(rank):
        settling.SECONDS = 0
        seen = {}

        def shared_and_kept_by_rank_1():
            tensor = symmem.full((kernel.MIB,), 1.0)
            view = symmem.rendezvous(tensor).get_buffer(0, [1], torch.float32)
            return [view] if rank == 1 else []

        views, site = shared_and_kept_by_rank_1(), here(-4)
        seen["view"] = site, failure_of(assert_all_freed)
        seen["ignored"] = failure_of(assert_all_freed, ignore=views)
        own = symmem.empty(7)
        if rank != 2:
            del own
        seen["beside ignored"] = failure_of(assert_all_freed, ignore=views)
        views = own = None

        pool, site = symmem.MemPool(), here()
        with symmem.use_mem_pool(pool):
            symmem.rendezvous(symmem.empty(3))
        seen["pool"] = site, failure_of(assert_all_freed)
        pool.empty_cache()
        seen["clean"] = failure_of(assert_all_freed)
        seen["pages"] = kernel.heap_pages()
        dist.barrier()

        with expect_persistent():
            views = shared_and_kept_by_rank_1()
        seen["persistent"] = failure_of(assert_all_freed)
        for mistake in ({"ignore": [0]}, {"timeout": -1}, {"device": "nowhere"}):
            with pytest.raises((TypeError, symmem.SymmemError), match=next(iter(mistake))):
                assert_all_freed(**(mistake if rank == 0 else {}))
        assert_all_freed()
        return seen

    results = run_ranks(rank_main, 3, strict=strict)
    assert all(seen.pop("pages") < kernel.MIB for seen in results)
    assert results[0] == results[1] == results[2]
    seen = results[0]
    site, report = seen["view"]
    assert report.startswith("rank 1: 1 symmetric allocation still active (4.0 MiB)")
    assert f"allocated at {site}" in report
    assert "held by local views[0]" in report
    assert "rank 0, rank 2: pending: released here, and still held by rank 1" in report
    assert seen["beside ignored"].startswith("rank 2: 1 symmetric allocation still active (28 B)")
    assert "MiB" not in seen["beside ignored"]
    site, report = seen["pool"]
    assert f"cached by <symmem.MemPool on cpu from {site}>; call its empty_cache()" in report
    assert seen["ignored"] is seen["clean"] is seen["persistent"] is None


def test_the_reports_of_many_ranks_are_cut():
    findings = {f"leak {rank}\nholder\n" + "path\n" * 28: [rank] for rank in range(64)}
    lines = _leaks._join(findings).splitlines()
    assert lines[30:32] == ["rank 1: leak 1", "holder"]
    assert (len(lines), lines[-1]) == (52, "and more on ranks 8-63")


def test_all_freed_times_out_on_a_missing_rank_but_not_on_a_slow_report():
    def rank_main(rank):
        leaked = symmem.empty(1) if rank == 1 else None
        settling.SECONDS = 2.5
        symmem.collect()
        assert "local leaked" in failure_of(assert_all_freed, timeout=2)
        del leaked
        if rank == 0:
            started = time.monotonic()
            with pytest.raises(symmem.PeerTimeoutError, match="rank 1"):
                assert_all_freed(timeout=0.1)
            assert time.monotonic() - started < 30
        dist.barrier()

    run_ranks(rank_main, 2)


@pytest.mark.every_torch
@pytest.mark.with_dynamo
def test_a_collective_that_is_never_waited_on():
    def rank_main(rank):
        from torch.distributed import _functional_collectives as functional

        ops, group = torch.ops._c10d_functional, dist.group.WORLD
        functional.all_reduce(torch.ones(1), "sum", group).wait()
        with assert_no_leaks(track="all"):
            (functional.all_reduce(torch.ones(1), "sum", group) + 1).sum()
            ops.wait_tensor(ops.all_reduce_(symmem.zeros(2), "sum", group.group_name))

        def body():
            ops.all_reduce_(symmem.zeros(3), "sum", group.group_name)

        settling.SECONDS = 0
        tracked = failure_of(assert_no_leaks(track="all")(body))
        untracked = failure_of(assert_no_leaks()(body))
        dist.barrier()
        return here(-6), tracked, untracked

    ((site, tracked, untracked),) = run_ranks(rank_main, 1)
    assert f"collective never waited on: all_reduce at {site}" in tracked
    assert "Python cannot see" in untracked
    assert "work registry has 2 collectives never waited on" in untracked


def test_among_very_many_tensors_a_librarys_garbage_is_still_no_leak(impatient, monkeypatch):
    def leak(kept, with_garbage):
        kept += [torch.ones(1) for _ in range(3)]
        if with_garbage:
            torch.fx.Graph().placeholder("x").meta["value"] = torch.ones(1)

    monkeypatch.setattr(symmem._leaks.checks, "_VERY_MANY", 2)
    for with_garbage in (False, True):
        with pytest.raises(LeakError, match=r"^3 ordinary"), assert_no_leaks(track="all"):
            leak(kept := [], with_garbage)
        kept.clear()
