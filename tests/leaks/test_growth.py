"""assert_no_growth catches what each step adds, and passes what a step only replaces."""

import collections
import copy
import gc
import io
import itertools
import random
import types

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._runtime import settling
from symmem.testing import LeakError, assert_no_growth, expect_persistent, run_ranks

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
    assert steady.calls == 14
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

    heading, *holders = report_of(make().step, warmup=4, steps=3)[:6]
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

    heading, holder, *_ = report_of(step, steps=3)
    assert "grew in each of 3 steps, by 9 nodes (+3 nodes, +3 nodes, +3 nodes)" in heading
    assert holder.startswith("  9 new nodes held by local total of ")
    del larger


def counting(step):
    count = itertools.count()
    return lambda: step(next(count))


def clean_habits(dice):
    """Steps that keep a bounded amount. Most allocate at one line, that of `kib`."""
    last, gradients, sizes = {}, [], (5, 3, 4, 5, 6, 4)
    window, period = collections.deque(maxlen=dice.randint(1, 9)), dice.randint(2, 4)
    ring = [torch.zeros(256 * 7) for _ in range(40)]

    def accumulate(i):
        gradients.append(kib(9))
        if i % period == 0:
            gradients.clear()

    return [
        lambda i: last.update(batch=kib(sizes[i % 6])),
        lambda i: last.update(
            batches=[kib(dice.randint(1, 99)) for _ in range(dice.randint(1, 4))]
        ),
        lambda i: window.append(torch.ones(dice.randint(1, 999))),
        lambda i: ring.__setitem__(i, torch.ones(256 * 7)),
        lambda i: last.update(late=kib(50)) if i == 5 else None,
        accumulate,
    ]


def leaking_habits(dice, leaked):
    period = dice.randint(2, 4)
    return [
        lambda i: leaked.append(kib(1)),
        lambda i: i % period or leaked.append(torch.ones(1)),
        lambda i: leaked.append(symmem.empty(dice.randint(1, 99))),
        lambda i: leaked.append(torch.cat([leaked.pop(), torch.ones(1)])),
        lambda i: i % period or leaked.append(torch.cat([leaked.pop(), torch.ones(1)])),
        lambda i: leaked[0].resize_(i + 2),
        lambda i: (leaked.extend([torch.ones(1), torch.ones(1)]), leaked.pop(0)),
    ]


@pytest.mark.parametrize("seed", range(28))
def test_a_leak_is_found_and_named_among_any_clean_habits(seed):
    leaked = [torch.ones(1)]

    def step_of(leaks):
        dice = random.Random(seed)
        habits = dice.sample(clean_habits(dice), dice.randint(1, 4))
        habits += [leaking_habits(dice, leaked)[seed % 7]] if leaks else []
        dice.shuffle(habits)
        return counting(lambda i: [habit(i) for habit in habits])

    assert_no_growth(step_of(leaks=False))
    summary = "\n".join(report_of(step_of(leaks=True))).partition("The largest")[0]
    assert "leaked" in summary, summary


@pytest.mark.parametrize("strict", [False, True])
def test_pending_and_cached_memory_counts_unless_it_comes_back(strict):
    def main(rank):
        gc.freeze()
        settling.SECONDS = 0
        kept, pool = [], symmem.MemPool()

        def shared():
            scratch = symmem.zeros(256)
            symmem.rendezvous(scratch).barrier()

        def pooled(size):
            with symmem.use_mem_pool(pool):
                symmem.zeros(size)

        assert_no_growth(shared)
        assert_no_growth(counting(lambda i: pooled((5, 3, 4, 5, 6, 4)[i % 6] << 12)))
        assert "cached by" in report_of(counting(lambda i: pooled(int(4096 * 1.5**i))))[1]
        if not strict:
            report = report_of(lambda: kept.append(dist.all_reduce(symmem.zeros(9), async_op=True)))
            assert "the result of the Work" in report[1]

    run_ranks(main, 2, backend="symmem", strict=strict)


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
