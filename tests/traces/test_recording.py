"""record(), and the file that it saves."""

import collections
import json
import random

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._runtime.context import context
from symmem._traces import trace_file
from symmem.testing import expect_persistent, run_ranks
from tests.support.lines import here

pytestmark = pytest.mark.every_torch


def test_held_after_last_use():
    with symmem.record() as trace:
        with expect_persistent():
            cache = symmem.empty(9999)
        stale, allocated = symmem.zeros(1000), here()
        total, used = stale[:10].sum(), here()
        unused = symmem.empty(10)
        prompt = symmem.zeros(2000)
        stale.view(-1)  # Not a use.
        prompt.add_(total)
        symmem.free(prompt)
        del stale
        assert len(trace.held_after_last_use()) == 2
    worst, mild = trace.held_after_last_use()
    assert (worst.site, worst.nbytes, worst.last_use) == (allocated, 4000, used)
    assert (worst.last_operation, worst.at_peak, worst.released) == ("sum", True, True)
    assert f"allocated at {allocated}: last used by sum at {used}" in str(worst)
    assert (mild.nbytes, mild.last_use, mild.released) == (40, None, False)
    assert trace.peak_bytes == 4 * (9999 + 1000 + 10 + 2000)

    del cache, unused
    symmem.empty(100_000)
    assert trace.peak_bytes == 4 * (9999 + 1000 + 10 + 2000)
    assert symmem.num_active_allocations() == torch._C._len_torch_dispatch_stack() == 0
    assert not context.observers


def test_backward_is_a_use():
    weight = torch.ones(100, requires_grad=True)
    with symmem.record(track="all") as trace:
        saved, site = torch.rand(100), here()
        loss = (saved * weight).sum()
        loss.backward()
        torch.ones(1)
    (buffer,) = [each for each in trace.held_after_last_use() if each.site == site]
    assert buffer.last_use == here(-3)


def test_copies_in_inference_mode_are_seen():
    with torch.inference_mode(), symmem.record(track="all") as trace:
        source = symmem.zeros(10, 10)
        copy, site = source.T.reshape(-1), here()
        copy.to(torch.float64)
    assert trace.peak_bytes == 400 + 400 + 800
    assert [(each.nbytes, each.last_use) for each in trace.held_after_last_use()] == [(400, site)]


def test_collectives_and_peer_views_are_uses():
    def rank_main(rank):
        with symmem.record() as trace:
            reduced, viewed = symmem.zeros(1), symmem.zeros(2)
            view = symmem.rendezvous(viewed).get_buffer(1 - rank, [2], torch.float32)
            symmem.ops.all_reduce(reduced)
            view.sum()
            torch.ones(1)
        uses = {buffer.nbytes: buffer.last_use for buffer in trace.held_after_last_use()}
        assert uses == {4: here(-4), 8: here(-3)}

        with symmem.record() as trace:
            signalled = symmem.empty(3)
            symmem.rendezvous(signalled).barrier()
            summed = symmem.zeros(4)
            dist.all_reduce(summed)
            torch.ones(1)
        uses = {buffer.nbytes: buffer.last_use for buffer in trace.held_after_last_use()}
        assert uses == {12: here(-5), 16: here(-3)}

    run_ranks(rank_main, 2, backend="symmem")


def test_a_long_recording_stays_bounded_and_keeps_its_peak_and_worst_idler(tmp_path):
    def saved_after(allocations):
        with symmem.record(max_buffers=20) as trace:
            worst = symmem.empty(10_000)
            symmem.empty(5000)
            del worst
            for _ in range(allocations):
                with symmem.report_peak_memory("step"):
                    pair = symmem.empty(1), symmem.empty(1)
                    del pair
        assert trace.peak_bytes == 60_000
        assert trace.held_after_last_use()[0].nbytes == 40_000
        trace.save(tmp_path / "trace.json")
        contents = trace_file.read(tmp_path / "trace.json")
        assert max(level.symmetric for level in contents.levels) == 60_000
        assert len(contents.buffers) + contents.header.dropped_buffers == 2 + 2 * allocations
        return (tmp_path / "trace.json").stat().st_size

    assert saved_after(1500) < 1.1 * saved_after(300)


def test_the_peak_matches_a_model():
    generator, live, peak = random.Random(5), [], 0
    with symmem.record(track="all", max_buffers=7) as trace:
        for _ in range(500):
            if live and generator.random() < 0.45:
                live.pop(generator.randrange(len(live)))
            else:
                make = generator.choice([torch.empty, torch.zeros, symmem.empty, symmem.zeros])
                live.append(make(generator.randrange(2000)))
            peak = max(peak, sum(tensor.nbytes for tensor in live))
            assert trace.peak_bytes == peak


def test_the_file_is_chrome_trace_json_also_after_running_out_of_memory(tmp_path):
    def run():
        nonlocal trace
        with symmem.record() as trace, symmem.report_peak_memory("load"):
            held = symmem.empty(256)
            trace.save(tmp_path / "midway.json.gz")
            symmem.empty(len(held) << 50)

    trace = None
    with pytest.raises(symmem.OutOfMemoryError):
        run()
    trace.save(tmp_path / "new folder" / "rank{rank}.json")

    document = json.loads((tmp_path / "new folder" / "rank0.json").read_text())
    header = document["otherData"]
    assert (header["format"], header["version"]) == ("symmem-trace", 1)
    assert (header["peak_bytes"], header["error"]) == (1024, "OutOfMemoryError")
    events = collections.defaultdict(list)
    for event in document["traceEvents"]:
        assert {"ph", "name", "pid", "tid"} <= event.keys()
        assert event["ph"] == "M" or 0 <= event["ts"] <= header["duration"]
        events[event["ph"]].append(event)
    (phase,), (begin,), (end,) = events["X"], events["b"], events["e"]
    assert (phase["name"], phase["args"]["error"]) == ("load", "OutOfMemoryError")
    assert all(begin[key] == end[key] for key in ("cat", "name", "id2"))
    assert events["C"][-1]["args"]["symmetric"] == begin["args"]["nbytes"] == 1024

    (unfinished,) = trace_file.read(tmp_path / "midway.json.gz").phases
    assert unfinished.peak_bytes is None


def test_a_failed_save_names_the_path_and_keeps_the_earlier_file(tmp_path):
    def pieces():
        yield "half"
        raise OSError(28, "No space left on device")

    with symmem.record() as trace:
        pass
    trace.save(path := tmp_path / "trace.json")
    with pytest.raises(OSError, match=r"No space left.*trace\.json'"):
        trace_file.write_whole(str(path), pieces())
    assert list(tmp_path.iterdir()) == [path]
    assert trace_file.read(path).header.peak_bytes == 0
    with pytest.raises(IsADirectoryError):
        trace.save(tmp_path)
    with pytest.raises(TypeError, match="path must be"):
        trace.save(None)
    with pytest.raises(symmem.InvalidArgumentError, match="max_buffers is 0"):
        symmem.record(max_buffers=0)
