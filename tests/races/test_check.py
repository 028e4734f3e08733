"""The check itself: its report, its ends, its failures, and what it leaves behind."""

import functools
import gc
import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import symmem
from symmem import _C, ops
from symmem._races.judging import accesses, observations, replay, words
from symmem._runtime.context import context
from symmem.testing import RaceError, RankError, assert_no_races, run_ranks
from tests.backends.nvshmem import rig
from tests.races.support import World, lines_in, report_of, reports
from tests.support import kernel
from tests.support.lines import here
from tests.support.ranks import die, run_on


def racing(w):
    w.on(0).zero_()


def test_the_report():
    def main(rank):
        made, t = here(), symmem.zeros(256)
        handle, line = symmem.rendezvous(t), here
        try:
            with assert_no_races():
                for step in range(50):
                    write, _ = line(), rank == 0 and t[4:].fill_(step)
                    barrier, _ = line(), handle.barrier()
                    read, _ = line(), rank == 1 and handle.get_buffer(0, (8,), t.dtype).sum()
        except RaceError as error:
            return str(error), (made, write, barrier, read)

    (report, (made, write, barrier, read)), (same, _) = run_ranks(main, 2)
    assert report == same
    assert report.replace("on rank 0", "on rank 1") == (
        "1 race in symmetric memory:\n"
        f"  bytes 16 to 32 of rank 0's copy of the tensor allocated at {made}\n"
        f"    read by rank 1 at {read} (sum)\n"
        f"    write by rank 0 at {write} (fill_)\n"
        f"    last ordered by barrier at {barrier}, on rank 1\n"
        f"    to mend it: a barrier after {read} and before {write}"
    )


def test_a_long_report_is_cut_short():
    def program(w):
        for line in range(12):
            _C.give_site(f"line:{line}".encode())
            w.on(0).view(-1)[line].zero_()
        _C.give_site(b"")

    report = reports({"": program})[""]
    assert report.startswith("12 races")
    assert report.endswith("\n  and 2 more")
    assert "between the two ranks' turns at line:0" in report


def test_ignore_passes_over_a_file_or_a_line_and_counts():
    def main(rank):
        w, site = World(), f"{__file__}:{racing.__code__.co_firstlineno + 1}"
        for ignored in ("test_check.py", "./races/test_check.py", site):
            # One rank's word is enough, and a nested check inherits it.
            with (check := assert_no_races(ignore=[ignored] * rank)), assert_no_races():
                racing(w)
            assert check.ignored == [(site, site)]
        for other in ("check.py", site[:-1], f"{site}0"):
            with pytest.raises(RaceError), assert_no_races(ignore=[other]):
                racing(w)
        check = assert_no_races(ignore=[site])
        with pytest.raises(RaceError, match=r"^1 race"), check:
            racing(w)
            w.h.barrier()
            w.on(1).zero_()
        assert len(check.ignored) == 1

    run_ranks(main, 2)


@pytest.mark.parametrize(
    "ignore", ["file.py", None, [""], ["file.py:"], ["a.py:x"], [12], ["dir/"]]
)
def test_ignore_must_be_a_list_of_sites(ignore):
    with pytest.raises(symmem.InvalidArgumentError, match=r'"file\.py:12"'):
        assert_no_races(ignore=ignore)


def test_a_site_is_the_users_line_under_their_own_modes():
    def forward(func, args, kwargs):
        return func(*args, **kwargs or {})

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return forward(func, args, kwargs)

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    def under(mode, w):
        with mode():
            racing(w)

    programs = {each.__name__: functools.partial(under, each) for each in (Functions, Operators)}
    for report in reports(programs).values():
        assert lines_in(report) == {f"{__file__}:{racing.__code__.co_firstlineno + 1}"}


def test_its_start_and_end_order_all_ranks_also_when_nested():
    def main(rank):
        w = World()

        @assert_no_races()
        def turn(writer):
            time.sleep(0.02 * (rank == writer))
            w.on(0).fill_(writer + 1) if rank == writer else None

        with assert_no_races():
            for writer in range(3):
                turn(writer)
                assert w.on(0)[0, 0] == writer + 1
            assert report_of(racing, w)  # The outer check does not report it again.
        with pytest.raises(RaceError), assert_no_races():
            racing(w)
            assert report_of(list) is None

    run_ranks(main, 3)


@pytest.mark.parametrize("failing", [0, 1])
def test_the_bodys_exception_passes_at_once_and_the_others_get_a_verdict(failing):
    def main(rank):
        w, error = World(), KeyError("mine")
        for depth in (1, 2):
            outer = assert_no_races() if depth == 2 else torch.no_grad()
            with outer:
                with pytest.raises(KeyError if rank == failing else RaceError) as raised:  # noqa: SIM117
                    with assert_no_races():
                        racing(w)
                        if rank == failing:
                            raise error
                        ops.wait_until(w.flags[0], "==", depth)
                if rank == failing:
                    assert raised.value is error
                    assert error.__context__ is None
                    ops.signal(w.flags[0], depth, w.next)
        assert report_of(racing, w)

    run_ranks(main, 2)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_is_named(victim):
    def main(rank):
        with (
            pytest.raises(symmem.PeerLostError, match=f"rank {victim}.* exited"),
            assert_no_races(),
        ):
            if rank == victim:
                if not os.fork():
                    time.sleep(60)  # A child must not keep the connection open.
                time.sleep(0.1)
                die()
        return "told"

    with pytest.raises(RankError) as raised:
        run_ranks(main, 3, timeout=30)
    assert list(raised.value.failures) == [victim]


def test_ranks_that_differ_or_stay_away_are_named():
    def main(rank):
        symmem.init("cpu", timeout=1)
        with pytest.raises(symmem.AsymmetryError, match="rank 1: starts one at"), assert_no_races():
            if rank:
                report_of(list)
        with (
            pytest.raises(symmem.PeerTimeoutError, match="rank 1 did not reach"),
            assert_no_races(),
        ):
            time.sleep(1.6 * rank)

    run_ranks(main, 2)


def test_a_check_that_begins_before_the_world_says_so():
    def main(rank):
        with (
            pytest.raises(symmem.SymmemError, match="before init_process_group"),
            assert_no_races(),
        ):
            dist.init_process_group("gloo")
            racing(World())
            dist.barrier()
            dist.destroy_process_group()

    run_ranks(main, 2, backend=None)


def test_ranks_that_are_started_inside_a_check_are_checked():
    with pytest.raises(RankError, match="RaceError: 1 race"), assert_no_races():
        run_ranks(lambda rank: racing(World()), 2)


def test_bad_arguments_raise_as_they_do_without_it():
    def main(rank):
        w = World()
        calls = [
            lambda: ops.signal(w.t[0, 0], 1, 0),
            lambda: ops.signal(w.flags[0], 1, 2),
            lambda: ops.signal(w.flags[0], 1, 0, "times"),
            lambda: ops.atomic_swap("word", 1, 0),
            lambda: ops.atomic_swap(w.flags[0], 1 << 70, 0),
            lambda: ops.put(w.t, "handle", 0),
            lambda: ops.put_with_signal(w.t, w.h, 0, w.flags[0], 1, offset=1),
            lambda: ops.wait_until(w.flags[0], "is", 0),
            lambda: ops.wait_until(w.flags[0], "==", 1, timeout=0.01),
            lambda: ops.broadcast(w.t, "root"),
            lambda: ops.all_gather(w.t, w.t),
            lambda: ops.all_to_all_v(w.t, w.t[0, 0], torch.tensor([1, 1])),
            lambda: ops.all_to_all_v(w.t, torch.ones(2, 8), torch.tensor([-5, 1])),
            lambda: w.h.barrier("first"),
            lambda: w.h.barrier(1 << 20),
            lambda: w.h.put_signal(5),
            lambda: w.h.wait_signal(w.next, timeout_ms=10),
            lambda: dist.broadcast(w.t, 7),
            lambda: w.t[torch.tensor([9])],
        ]

        def errors():
            for call in calls:
                with pytest.raises((TypeError, ValueError, IndexError, RuntimeError)) as raised:
                    call()
                yield repr(raised.value)

        usual = list(errors())
        with assert_no_races():
            assert list(errors()) == usual

    run_ranks(main, 2)


def test_a_ranks_threads_are_one_sequence():
    def program(w, signalling):
        if w.rank == 0:
            ops.put(torch.ones(8), w.h, 1)
            thread = threading.Thread(target=ops.signal, args=(w.flags[0], 1, 1))
            thread.start()
            thread.join()
        else:
            signalling and ops.wait_until(w.flags[0], "==", 1)
            w.t.sum()

    found = reports({each: lambda w, each=each: program(w, each) for each in (True, False)})
    assert (found[True], bool(found[False])) == (None, True)


def test_ranks_on_several_hosts():
    def main(rank):
        pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        t = symmem.zeros(4)
        peers = symmem.rendezvous(t, pairs[rank // 2]).get_buffer(0, (4,), t.dtype)

        def program(ordered):
            rank == 2 and t.zero_()
            ordered and dist.barrier()
            rank == 3 and peers.sum()

        return report_of(program, True), report_of(program, False)

    for clean, racy in run_on("aabb", main):
        assert clean is None
        assert "of rank 2's copy" in racy


def test_with_cuda_tensors_it_fails_and_says_that_it_has_not_checked_them():
    def main(rank):
        wanted = "rank 0, rank 1: it has not checked CUDA tensors"
        for _ in range(2):
            with pytest.raises(symmem.SymmemError, match=wanted), assert_no_races():
                t = symmem.zeros(4, dtype=torch.int64, device="cuda")
                symmem.rendezvous(t).barrier()
                ops.signal(t[0], 1, 1 - rank)
                ops.wait_until(t[0], "==", 1)
                ops.all_reduce(t[2:])
                rig.synchronize()
                del t
        assert report_of(list) is None

    rig.gpu().launch(main, 2)


def test_nothing_is_left_when_it_is_off():
    def state():
        return (
            *(torch._C._len_torch_dispatch_stack(), context.observers),
            *(
                dict(vars(each))
                for each in (torch.Tensor, torch.UntypedStorage, dist.Work, torch._C.Future)
            ),
            torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect"),
            *(threading.active_count(), len(kernel.descriptors())),
        )

    def main(rank):
        assert "symmem._races" not in sys.modules
        w = World()
        before = state()
        with assert_no_races():
            dist.all_reduce(w.t, async_op=True).get_future().wait()
            assert state() != before
            libraries = [each for each in gc.get_objects() if type(each) is torch.library.Library]
        assert state() == before
        del w, libraries
        assert symmem.num_active_allocations() == 0

    run_ranks(main, 2)


def test_the_judge_forgets_what_is_ordered():
    def remembered():
        kinds = (
            accesses.Access,
            observations.Observation,
            words.WordHistory,
            replay.Match,
            replay._BegunCall,
        )
        return sum(type(each) in kinds for each in gc.get_objects())

    def main(rank):
        replay._EVENTS_BETWEEN_SWEEPS = 50
        w, counts = World(), []
        with assert_no_races():
            for step in range(1, 401):
                fresh = symmem.zeros(2, dtype=torch.int64)
                ops.put_with_signal(w.flags[:1], symmem.rendezvous(fresh), w.next, fresh[1], 1)
                ops.wait_until(fresh[1], "==", 1)
                dist.isend(torch.ones(1), w.next, tag=step)
                dist.recv(torch.ones(1), w.next, tag=step)
                if step % 200 == 0:
                    report_of(list)  # Now the judge has caught up.
                    counts.append(remembered())
        return counts

    assert max(run_ranks(main, 2, backend="symmem")[0]) < 100


def test_a_backend_that_starts_inside_a_check_still_sees_callbacks_after_it():
    def main(rank):
        with assert_no_races():
            dist.new_group(backend="symmem")
            then = torch._C.Future.then
        assert torch._C.Future.then is then
        (future := torch.futures.Future()).set_result(1)
        assert future.then(lambda done: done.value() + 1).wait() == 2

    run_ranks(main, 2)
