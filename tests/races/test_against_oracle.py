"""The checker finds just the races that brute force does. Every case is seeded."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import _C, ops
from symmem._races import events, regions
from symmem._races.judging import replay
from symmem._races.judging.segments import Segments
from symmem.testing import run_ranks
from tests.races import kernel_oracle
from tests.races.oracle import DTYPES, NBYTES, racing_lines, random_program, random_view
from tests.races.support import ACCESS, report_of

PROGRAMS = 100


def run(steps, groups, handle, flags):
    rank, works = dist.get_rank(), {}
    counters, words = flags[:4], flags[4:]

    def tensor(view, owner):
        whole = handle.get_buffer(owner, (NBYTES,), torch.uint8).view(DTYPES[view.itemsize])
        return whole.as_strided(view.sizes, view.strides, view.offset)

    for kind, who, *rest in steps:
        _C.give_site(rest[0].encode() if isinstance(rest[0], str) else b"")
        if kind == "async":
            works[rest[2]] = dist.broadcast(tensor(rest[1], rank), who, async_op=True)
        elif kind == "message" and rank == rest[0]:
            dist.recv(torch.ones(1), who)
        elif isinstance(who, tuple):
            if rank in who and kind == "barrier":
                dist.barrier(groups[who])
            elif rank in who:
                getattr(dist, kind)(torch.ones(1), rest[0], group=groups[who])
        elif rank != who:
            continue
        elif kind in ("read", "write"):
            view = tensor(rest[1], rest[1].owner)
            view.sum() if kind == "read" else view.fill_(1)
        elif kind in ("put", "get"):
            view = rest[1]
            local = torch.ones(view.sizes, dtype=DTYPES[view.itemsize])
            getattr(ops, kind)(local, handle, view.owner, view.offset)
        elif kind == "message":
            dist.send(torch.ones(1), rest[0])
        elif kind == "signal":
            ops.signal(counters[rank], rest[1], rest[0])
        elif kind == "wait":
            ops.wait_until(counters[rest[0]], ">=", rest[1])
        elif kind == "add":
            ops.atomic_fetch_add(words[rest[1]], 1, rest[0])
        elif kind == "poll":
            while not ops.atomic_fetch_add(words[rest[0]], 0, rank):
                pass
        else:
            works.pop(rest[0]).wait()
    _C.give_site(b"")


@pytest.mark.parametrize("world", [2, 3, 4])
def test_random_programs(world):
    programs = [random_program(1000 * world + seed, world) for seed in range(PROGRAMS)]

    def main(rank):
        replay._EVENTS_BETWEEN_SWEEPS = 3  # So that it forgets all the time.
        subsets = (itertools.combinations(range(world), n) for n in range(2, world + 1))
        groups = {each: dist.new_group(each) for each in itertools.chain(*subsets)}
        buffer, found = symmem.empty(NBYTES, dtype=torch.uint8), []
        handle = symmem.rendezvous(buffer)
        for steps in programs:
            flags = symmem.zeros(100, dtype=torch.int64)
            symmem.rendezvous(flags)
            sites = [
                each[2]
                for each in ACCESS.findall(report_of(run, steps, groups, handle, flags) or "")
            ]
            found.append(set(map(frozenset, zip(sites[::2], sites[1::2], strict=True))))
        return found

    expected = [racing_lines(steps, world) for steps in programs]
    assert 0.2 < sum(map(bool, expected)) / PROGRAMS < 0.8
    for found in run_ranks(main, world, backend="symmem", timeout=200):
        for steps, lines, right in zip(programs, found, expected, strict=True):
            assert lines == right, steps


def event_of(step, line, ticket):
    """What the recorder logs for one of `kernel_oracle`'s steps."""
    label, buffer = (step.kind, line, ""), (step.owner, 1, "tensor", 1 << 20)
    in_kernel, orders = isinstance(step.actor, tuple), 0
    orders |= events.ACQUIRES * step.acquires | events.RELEASES * step.releases
    if step.kind in kernel_oracle.STRONG:
        effect = {
            "ld": events.LOADS,
            "poll": events.LOADS | events.POLLS,
            "st": events.STORES | events.REPLACES,
            "red": events.STORES | events.ADDS,
            "atom": events.LOADS | events.STORES | events.ADDS,
            "exch": events.LOADS | events.STORES,
        }[step.kind] | orders
        changes = [(step.bytes.start, *step.values)]
        return "atomic", (0, ticket), label, buffer, 8, changes, effect, None, step.scope
    kind = events.WRITE | events.POLLABLE * in_kernel if step.writes else events.READ
    touches = [(kind, buffer, [(step.bytes.start, len(step.bytes), ())])]
    return {
        **dict.fromkeys(["read", "write"], ("access", label, touches)),
        "put": ("transfer", (*label[:2], events.UNTIL_QUIET), touches, step.owner, False),
        "membar": ("memory_fence", label, orders, step.scope),
        **{name: ("fence", label, name == "quiet") for name in ("fence", "quiet")},
        **{name: (name, step.number) for name in ("launch", "land", "record_event", "wait_event")},
    }[step.kind]


@pytest.mark.parametrize("world", [1, 2, 3])
def test_random_kernels_and_streams(world, monkeypatch):
    """The litmus tests show that kernels come to the judge as these events."""
    monkeypatch.setattr(replay, "_EVENTS_BETWEEN_SWEEPS", 2)
    racing = ordered = 0
    for seed in range(300):
        steps, found = kernel_oracle.random_program(1000 * world + seed, world), set()

        def note(race, explain, found=found):
            assert "to mend it: " in explain()
            found.add((int(race.one.label[1][5:]), int(race.other.label[1][5:])))

        judge = replay.Replay(world, note)
        for at, step in enumerate(steps):
            if step.kind == "meet":
                judge.order_all([("meet", "line:0", "")] * world)
            else:
                name, *arguments = event_of(step, f"line:{at}", at)
                judge.play(step.rank, (name, 0, step.actor, *arguments))
        races, conflicts = kernel_oracle.judge(steps)
        assert found == races, (seed, [(at, steps[at]) for at in min(found ^ races)])
        racing, ordered = racing + len(races), ordered + len(conflicts - races)
    assert min(racing, ordered) > 2000


def test_strided_regions_meet_where_their_bytes_do():
    rng = random.Random(0)

    def region_of(view):
        return regions.strided(view.offset * view.itemsize, view.itemsize, view.sizes, view.strides)

    met = 0
    for _ in range(1500):
        stored, asked = random_view(rng, 0), random_view(rng, 0)
        start, run, dims = region_of(stored)
        segments, own = Segments(dims), {at for _, at in stored.bytes()}
        values = {}  # By the distance from the view at which the same shape is stored.
        for _ in range(rng.randint(1, 4)):
            shift, wanted = rng.randint(-start, 20), rng.random() < 0.7
            segments.assign(start + shift, start + shift + run, wanted, lambda _, new=wanted: new)
            values.update(dict.fromkeys(range(shift, shift + run), wanted))
        repeats = [
            sum(steps) for steps in itertools.product(*(range(0, s * n, s) for s, n in dims))
        ]
        assert {start + at + each for at in range(run) for each in repeats} == own
        wanted = {start + at + each for at, value in values.items() if value for each in repeats}
        shared = wanted & {at for _, at in asked.bytes()}
        found = segments.find(region_of(asked), bool, lambda start, end, _: (start, end))
        assert bool(found) == bool(shared)
        assert not found or (found[0] < found[1] and shared.issuperset(range(*found[:2])))
        met += bool(found)
    assert 300 < met < 1200
