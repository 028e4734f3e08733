"""The four defects in examples/, before and after their fixes."""

import inspect

import pytest

from examples import log_probs_peak, pipeline_hooks, ulysses_attention, unwaited_collective
from symmem.testing import run_ranks
from tests.support.kernel import MIB


def site_of(module, text):
    lines = inspect.getsource(module).splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.strip().startswith(text)]
    return f"{module.__file__}:{number}"


def test_pipeline_hooks():
    example = pipeline_hooks
    leaky, fixed = (run_ranks(example.measure, 2, fixed) for fixed in (False, True))
    report = leaky[0].leak_report
    assert f"allocated at {site_of(example, 'gradient = symmem.empty')}" in report
    assert "held by a reference cycle" in report
    assert f"keep_gradient ({site_of(example, 'def keep_gradient')})" in report
    assert fixed[0].leak_report is fixed[1].leak_report is None

    buffer = 4 * example.TOKENS * example.WIDTH
    assert leaky[0].peak_bytes == (example.STEPS * example.MICROBATCHES + 1) * buffer
    assert fixed[0].peak_bytes == (example.MICROBATCHES + 1) * buffer
    assert all(outcome.error < 1e-3 for outcome in leaky + fixed)


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.with_dynamo
def test_unwaited_collective():
    example = unwaited_collective

    def both(rank):
        return [example.measure(rank, fixed) for fixed in (True, False)]

    fixed, leaky = run_ranks(both, 2, timeout=300)[0]
    site = site_of(example, "def step")
    assert f"collective never waited on: all_reduce at {site}" in leaky.leak_report
    unread = leaky.idle[: example.STEPS]
    assert {(each.site, each.nbytes, each.last_use, each.released) for each in unread} == {
        (site, MIB, None, False)
    }
    assert fixed.leak_report is None
    assert leaky.peak_bytes // MIB == example.STEPS + 1
    # Each of Gloo's two threads may let go of a result late, even after the recording has ended.
    assert sum(not each.released for each in fixed.idle) <= 2
    assert fixed.peak_bytes // MIB <= 4


def test_ulysses_attention():
    example = ulysses_attention

    def all_three(rank):
        return [example.measure(rank, *how) for how in [(16, True), (2, False), (2, True)]]

    buffer = 4 * example.TOKENS * example.HEAD_SIZE
    for unchunked, leaky, fixed in run_ranks(all_three, 2):
        assert example.HEADS == 16
        assert max(unchunked.error, leaky.error, fixed.error) < 1e-5
        assert unchunked.peak_bytes == 3 * 8 * buffer
        assert (leaky.peak_bytes, fixed.peak_bytes) == (5 * buffer, 3 * buffer)
        assert 6 * fixed.peak_bytes <= unchunked.peak_bytes < 6 * leaky.peak_bytes

        attends, stores = site_of(example, "attended ="), site_of(example, "result[stage] =")
        assert {(each.site, each.nbytes, each.last_use) for each in leaky.idle} == {
            *((site_of(example, f"{name} = symmem"), buffer, attends) for name in "qkv"),
            (site_of(example, "out = symmem"), buffer, stores),
        }
        assert fixed.idle == []


def test_log_probs_peak(capfd):
    example = log_probs_peak
    for outcome in run_ranks(example.measure, 2, example.TOKENS):
        assert outcome.samples == (0, 0)
        assert outcome.phase.peak_active_bytes == 12 * MIB
        assert f"at {site_of(example, 'normalised =')}" in outcome.out_of_memory
    assert (
        "[rank 1] log_probs (raised OutOfMemoryError): peak active 12.0" in capfd.readouterr().err
    )
    for outcome in run_ranks(example.measure, 2, 64):
        assert outcome.out_of_memory is None
        assert outcome.phase.peak_active_bytes == 2.5 * MIB
        assert outcome.error < 1e-4
