"""report_peak_memory."""

import copy
import io
import logging
import os
import threading

import pytest
import torch

import symmem
from symmem import report_peak_memory
from symmem.testing import run_ranks
from tests.support.lines import here


def floats(nbytes):
    return symmem.empty(nbytes // 4)


def test_nested_phases_have_exact_peaks_and_leave_the_global_ones(caplog):
    floats(1 << 20)
    before, earlier = symmem.memory_stats(), floats(100)
    with report_peak_memory("outer") as outer:
        floats(8000)
        with report_peak_memory("inner") as inner:
            kept, site = symmem.empty(100), here()
            floats(1000)
        later = floats(40)
    assert (inner.start_bytes, inner.peak_active_bytes, inner.retained_bytes) == (100, 1500, 400)
    assert (outer.peak_active_bytes, outer.retained_bytes) == (8100, 440)
    assert 8100 < outer.peak_reserved_bytes < before.peak_reserved_bytes
    assert outer.peak_accelerator_allocated_bytes is None
    assert symmem.memory_stats().peak_active_bytes == before.peak_active_bytes
    assert [record.phase for record in symmem.active_allocations()] == [None, "inner", "outer"]
    assert caplog.messages[0] == str(inner)
    assert caplog.messages[0].startswith("[rank 0] inner: peak active 1.5 KiB, peak reserved ")
    assert caplog.messages[0].endswith(f"\n  retained 400 B in 1 allocation from {site}")
    del earlier, kept, later
    assert symmem.num_active_allocations() == 0  # Though the reports are still here.


def test_resetting_the_global_peaks_does_not_lower_a_phases():
    with report_peak_memory("step") as phase:
        floats(4000)
        symmem.reset_peak_memory_stats()
    assert phase.peak_active_bytes == 4000


def test_it_reports_when_the_body_raises(caplog):
    error = KeyError("mine")

    @report_peak_memory("log_probs")
    def body(depth):
        if depth:
            return body(depth - 1)
        floats(2048)
        raise error

    with pytest.raises(KeyError) as caught:
        body(1)
    assert caught.value is error
    assert [text.split(",")[0] for text in caplog.messages] == 2 * [
        "[rank 0] log_probs (raised KeyError): peak active 2.0 KiB"
    ]


def test_the_logger_can_be_silenced(caplog):
    logger = logging.getLogger("symmem")
    logger.setLevel(logging.WARNING)
    try:
        with report_peak_memory("quiet"):
            pass
    finally:
        logger.setLevel(logging.NOTSET)
    assert not caplog.messages


def test_phases_may_end_in_any_order():
    def stage(name):
        with report_peak_memory(name):
            yield

    first, second = stage("first"), stage("second")
    next(first), next(second), next(first, None)
    during = floats(4)
    next(second, None)
    after = floats(4)
    assert [record.phase for record in symmem.active_allocations()] == ["second", None]
    del during, after


def test_other_threads_count():
    meeting = threading.Barrier(4)

    def work():
        for _ in range(200):
            with report_peak_memory("worker"):
                floats(4)
        meeting.wait()
        held = floats(1000)
        meeting.wait()
        del held

    with report_peak_memory("all") as phase:
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert (phase.peak_active_bytes, phase.retained_bytes) == (4000, 0)


@pytest.mark.every_torch
def test_track_all_counts_each_new_storage_once():
    earlier = torch.ones(1000)
    with report_peak_memory("outer", track="all") as outer:
        first = torch.ones(100)
        views = first[1:], earlier.view(10, 100), earlier.add_(1), torch.ones(9, device="meta")
        with report_peak_memory("inner", track=" All ") as inner:
            symmetric = symmem.zeros(10)
            torch.tensor([1.0] * 50)
        with report_peak_memory("symmetric only") as narrow:
            torch.ones(5)
        grown = torch.empty(0)
        torch.add(first, 1, out=grown)
        shrunk = torch.empty(20)
        shrunk.untyped_storage().resize_(0)
        torch.ones(2).to_sparse()
    assert (inner.peak_active_bytes, inner.retained_bytes) == (240, 40)
    assert narrow.peak_active_bytes == 40
    assert outer.retained_bytes == 400 + 40 + 400
    assert "local first" in symmem.explain(outer.retained[0])
    del views, symmetric


@pytest.mark.every_torch
@pytest.mark.parametrize("inference", [False, True])
def test_track_all_counts_copies_and_loads_but_not_aliases(inference):
    earlier, file = torch.ones(1000), io.BytesIO()
    torch.save(torch.ones(10, dtype=torch.uint8), file)
    with torch.inference_mode(inference), report_peak_memory("copying", track="all") as phase:
        kept = copy.copy(earlier), copy.deepcopy(earlier), torch.load(io.BytesIO(file.getvalue()))
    assert sorted(record.nbytes for record in phase.retained) == [10, 4000]
    del kept


@pytest.mark.every_torch
def test_track_all_includes_backward_and_changes_no_result():
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(64, 64, bias=False), torch.randn(8, 64)
    expected = torch.autograd.grad(model(batch).square().sum(), model.weight)[0]
    loss = model(batch).square().sum()
    with report_peak_memory("backward", track="all") as phase:
        loss.backward()
    assert phase.retained_bytes == model.weight.nbytes < phase.peak_active_bytes
    assert torch.equal(model.weight.grad, expected)


@pytest.mark.every_torch
def test_a_phase_may_begin_in_one_backward_hook_and_end_in_another():
    phase, weight = report_peak_memory("hooks", track="all"), torch.ones(4, requires_grad=True)
    loss = weight.sum()
    loss.register_hook(lambda _: phase.__enter__() and None)
    weight.register_hook(lambda _: phase.__exit__(None, None, None))
    loss.backward()
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


class Allocator:
    """Stands in for torch's caching allocator on an accelerator."""

    def __init__(self, monkeypatch):
        self.now = self.peak = 0
        self.broken = False
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "memory_stats", self.stats)
        monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", self.reset)

    def hold(self, *levels):
        self.now, self.peak = levels[-1], max(self.peak, *levels)

    def reset(self):
        self.peak = self.now

    def stats(self):
        if self.broken:
            raise RuntimeError("device-side assert triggered")
        return {"allocated_bytes.all.peak": self.peak, "reserved_bytes.all.peak": 2 * self.peak}


def test_the_accelerators_peaks_nest(monkeypatch):
    allocator = Allocator(monkeypatch)
    allocator.hold(9999, 10)
    with report_peak_memory("outer") as outer:
        allocator.hold(500, 20)
        with report_peak_memory("inner") as inner:
            allocator.hold(100, 20)
    assert inner.peak_accelerator_allocated_bytes == 100
    assert outer.peak_accelerator_allocated_bytes == 500
    assert str(outer).endswith("; accelerator peak allocated 500 B, peak reserved 1000 B")

    @report_peak_memory("failing")
    def fail():
        allocator.broken = True
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        fail()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([len], {}, TypeError, "phase must be a name"),
        ([" "], {}, symmem.InvalidArgumentError, "phase is blank"),
        (["step"], {"track": "cuda"}, symmem.InvalidArgumentError, "track is 'cuda'"),
        (["step"], {"track": True}, TypeError, "track must be"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        report_peak_memory(*arguments, **options)


def test_each_rank_reports_without_logging_set_up_and_a_fork_is_harmless(capfd):
    def rank_main(rank):
        stop = threading.Event()

        def churn():
            while not stop.is_set():
                symmem.empty(0)

        with symmem.record(track="all") as trace, report_peak_memory("parent") as phase:
            held = symmem.empty(25 * (rank + 1))
            (thread := threading.Thread(target=churn)).start()
            if (child := os.fork()) == 0:
                del held
                with report_peak_memory("child") as own:
                    symmem.empty(250)
                os._exit(own.peak_active_bytes != 1000)
            stop.set()
            thread.join()
            assert os.waitpid(child, 0)[1] == 0
        return phase.peak_active_bytes, trace.peak_bytes

    assert run_ranks(rank_main, 2) == [(100, 100), (200, 200)]
    errors = capfd.readouterr().err
    assert "[rank 0] parent: peak active 100 B" in errors
    assert "[rank 1] parent: peak active 200 B" in errors
