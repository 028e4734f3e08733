"""assert_no_growth catches what each step adds, and passes what a step only replaces."""

import collections
import copy
import gc
import io
import types

import pytest
import torch

import symmem
from symmem.testing import LeakError, assert_no_growth, expect_persistent

pytestmark = [pytest.mark.usefixtures("impatient"), pytest.mark.every_torch]


def kib(count):
    return torch.ones(256 * count)


def report_of(step, **options):
    with pytest.raises(LeakError) as caught:
        assert_no_growth(step, **options)
    return str(caught.value).splitlines()


class Steady:
    def __init__(self):
        self.model = torch.nn.Linear(256, 256)
        self.window = collections.deque(maxlen=4)
        self.calls = 0

    def step(self):
        self.calls += 1
        self.model.zero_grad()
        self.last = self.model(kib(1))
        self.last.sum().backward()
        self.window.append(kib(100))
        self.scratch = symmem.empty(9999)
        if self.calls == 3:
            self.late = kib(50)
        return kib(1)


def test_what_is_replaced_or_bounded_or_persistent_is_no_leak():
    steady, caches = Steady(), []

    def step():
        with expect_persistent():
            caches.append((kib(1), symmem.empty(1), torch.UntypedStorage(8)))
        return steady.step()

    assert_no_growth(step)
    assert steady.calls == 5
    assert gc.isenabled()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_the_report_credits_each_step_to_the_holders_that_grew():
    class Leaky(Steady):
        def step(self):
            super().step()
            self.newest = kib(8)  # From the same line as the next, and as large.
            self.kept.append(kib(8))
            self.joined = torch.cat([self.joined, kib(self.calls)])
            self.resized.resize_(self.resized.numel() + 512)
            self.shared[f"step {self.calls}"] = symmem.empty(256)

    def make():
        leaky = Leaky()
        leaky.kept, leaky.joined, leaky.resized, leaky.shared = [], kib(1), kib(1), {}
        return leaky

    heading, *holders = report_of(make().step, warmup=4)[:6]
    assert heading == (
        "the memory held by tensors grew in each of 3 steps, "
        "by 51.0 KiB (+16.0 KiB, +17.0 KiB, +18.0 KiB):"
    )
    assert [line.partition(" of ")[0].strip() for line in holders] == [
        "24.0 KiB (+8.0 KiB, +8.0 KiB, +8.0 KiB) held by local step.__self__.kept[*]",
        "18.0 KiB (+5.0 KiB, +6.0 KiB, +7.0 KiB) held by local step.__self__.joined",
        "6.0 KiB (+2.0 KiB, +2.0 KiB, +2.0 KiB) held by local step.__self__.resized",
        "3.0 KiB (+1.0 KiB, +1.0 KiB, +1.0 KiB) held by local step.__self__.shared[*]",
        "The largest",
    ]


def test_copies_loads_and_batches_from_workers_count():
    model, file = torch.nn.Linear(256, 4, bias=False), io.BytesIO()
    torch.save(kib(3), file)
    batches = iter(torch.utils.data.DataLoader(torch.ones(8, 512), num_workers=1))
    kept = types.SimpleNamespace(copies=[], loads=[], batches=[])

    def step():
        kept.copies.append(copy.deepcopy(model.state_dict()))
        kept.loads.append(torch.load(io.BytesIO(file.getvalue())))
        kept.batches.append(next(batches))

    lines = report_of(step, warmup=0, steps=2)
    assert [line.partition(" of ")[0].strip() for line in lines[1:4]] == [
        "8.0 KiB (+4.0 KiB, +4.0 KiB) held by local kept.copies[*]",
        "6.0 KiB (+3.0 KiB, +3.0 KiB) held by local kept.loads[*]",
        "4.0 KiB (+2.0 KiB, +2.0 KiB) held by local kept.batches[*]",
    ]
    sites = [line.rpartition(" at ")[2] for line in lines if "allocated at" in line]
    first = step.__code__.co_firstlineno
    assert sites == [f"{__file__}:{first + offset}" for offset in (1, 2, 3)]
    assert_no_growth(step, warmup=0, steps=2, track=" Symmetric")


def test_an_undetached_loss_and_a_cycle_make_a_short_report():
    model = torch.nn.Sequential(*(torch.nn.Linear(n, n + 1) for n in range(20, 60)))
    total = 0

    class Record:
        def __init__(self):
            self.owner, self.tensor = self, kib(1)

    def step():
        nonlocal total
        total = total + model(torch.ones(20)).sum()
        Record()

    lines = report_of(step, steps=10)
    assert ", ..., " in lines[0]
    assert " held by local total of " in lines[1]
    assert lines[1].endswith(", with its autograd graph")
    assert " held by a reference cycle through " in lines[2]
    assert lines[2].endswith("Record")
    assert len(lines) <= 30


def test_a_sum_of_losses_grows_even_after_backward():
    weight, total = torch.ones(4, requires_grad=True), torch.zeros(())
    larger = sum([weight] * 100)

    def step():
        loss = weight.square().sum()
        loss.backward()
        total.add_(loss)

    heading, holder, *_ = report_of(step)
    assert "grew in each of 3 steps, by 9 nodes (+3 nodes, +3 nodes, +3 nodes)" in heading
    assert holder.startswith("  9 new nodes held by local total of ")
    del larger


def test_mistakes_and_the_steps_own_error():
    def generator():
        yield

    def fail():
        raise KeyError("mine")

    for arguments, error, message in [
        ({"step": kib(1)}, TypeError, "step must be a function, not Tensor"),
        ({"step": generator}, TypeError, "its body has not run"),
        ({"step": fail, "steps": 0}, symmem.InvalidArgumentError, "steps is 0"),
        ({"step": fail, "warmup": -1}, symmem.InvalidArgumentError, "warmup is -1"),
        ({"step": fail, "warmup": 1.5}, TypeError, "warmup"),
        ({"step": fail, "track": "cuda"}, symmem.InvalidArgumentError, "track is 'cuda'"),
        ({"step": fail}, KeyError, "mine"),
    ]:
        with pytest.raises(error, match=message):
            assert_no_growth(**arguments)
    assert gc.isenabled()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_what_the_newest_output_saved_goes_to_the_list_that_also_has_it():
    state, model = types.SimpleNamespace(history=[]), torch.nn.Linear(64, 64)

    def step():
        state.last = model(torch.ones(8, 64))
        state.history.append(state.last)

    with pytest.raises(LeakError) as caught:
        assert_no_growth(step)
    summary = str(caught.value).partition("The largest")[0]
    assert "state.history[*]" in summary
    assert "state.last" not in summary
