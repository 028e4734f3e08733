"""Random programs, and their races by brute force: a graph of every event, and sets of bytes.

A program is a list of steps in an order in which it could run, so it cannot deadlock. Each rank
runs the steps that name it. Nothing here shares code with the checker.
"""

import itertools
import random
from dataclasses import dataclass

import torch

#: So few that lines repeat, and that a report has room for every pair.
LINES = [f"line:{number}" for number in range(4)]
NBYTES = 96
WEIGHTS = {"read": 5, "write": 4, "signal": 3, "barrier": 2} | dict.fromkeys(
    ["put", "get", "broadcast", "reduce", "message", "atomic", "async"], 1
)
DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class View:
    owner: int
    itemsize: int
    sizes: tuple
    strides: tuple
    offset: int

    def bytes(self):
        indices = itertools.product(*map(range, self.sizes))
        elements = (self.offset + sum(map(int.__mul__, each, self.strides)) for each in indices)
        size = self.itemsize
        return {(self.owner, at * size + byte) for at in elements for byte in range(size)}


def random_view(rng, owner, *, contiguous=False):
    while True:
        itemsize = rng.choice(list(DTYPES))
        sizes = tuple(rng.randint(1, 4) for _ in range(1 if contiguous else rng.randint(1, 3)))
        strides = tuple(1 if contiguous else rng.choice([1, 2, 3, 4, 8, 12]) for _ in sizes)
        view = View(owner, itemsize, sizes, strides, rng.randrange(NBYTES // itemsize))
        if max(view.bytes())[1] < NBYTES:
            return view


def random_program(seed, world):
    rng, steps, due = random.Random(seed), [], []
    signals = dict.fromkeys(itertools.permutations(range(world), 2), 0)
    for _ in range(rng.randint(8, 30)):
        rank, peer = rng.sample(range(world), 2)
        line, members = (
            rng.choice(LINES),
            tuple(sorted(rng.sample(range(world), rng.randint(2, world)))),
        )
        (kind,) = rng.choices(list(WEIGHTS), WEIGHTS.values())
        if kind in ("read", "write"):
            steps.append((kind, rank, line, random_view(rng, rng.choice([0, rank]))))
        elif kind in ("put", "get"):
            steps.append((kind, rank, line, random_view(rng, peer, contiguous=True)))
        elif kind in ("barrier", "broadcast", "reduce"):
            steps.append((kind, members, rng.choice(members)))
        elif kind == "message":
            steps.append((kind, rank, peer))
        elif kind == "signal":  # On a counter, which may be higher by the time of the wait.
            signals[rank, peer] += 1
            steps.append((kind, rank, peer, signals[rank, peer]))
            due.append(("wait", peer, rank, signals[rank, peer]))
        elif kind == "atomic":  # On a word of its own.
            steps.append(("add", rank, peer, word := len(steps)))
            due.append(("poll", peer, word))
        elif not any(each[0] == "finish" for each in due):
            steps.append((kind, rank, line, random_view(rng, 0, contiguous=True), len(steps)))
            due += [("finish", each, steps[-1][-1]) for each in range(world)]
        while due and rng.random() < 0.5:
            steps.append(due.pop(rng.randrange(len(due))))
    return steps + due


def racing_lines(steps, world):
    """The pairs of lines that race."""
    before = []  # For each event, all those that happen before it.
    last = dict.fromkeys(range(world))
    accesses, marks = [], {}

    def event(*earlier, on=None):
        earlier = [each for each in (*earlier, last.get(on)) if each is not None]
        before.append(set(earlier).union(*(before[each] for each in earlier)))
        if on is not None:
            last[on] = len(before) - 1
        return len(before) - 1

    for kind, *rest in steps:
        if kind in ("read", "write", "put", "get"):
            rank, line, view = rest
            at = event(on=rank)
            accesses.append((rank, line, kind in ("write", "put"), view.bytes(), at, at, False))
        elif kind in ("barrier", "broadcast", "reduce"):
            members, root = rest
            begun = {rank: event(on=rank) for rank in members}
            for rank in members:
                hears_all = kind == "barrier" or (kind == "reduce" and rank == root)
                hears = members if hears_all else [root] if kind == "broadcast" else []
                event(*(begun[each] for each in hears), on=rank)
        elif kind == "message":
            event(event(on=rest[0]), on=rest[1])
        elif kind == "signal":
            marks[tuple(rest)] = event(on=rest[0])
        elif kind == "wait":
            event(marks[rest[1], rest[0], rest[2]], on=rest[0])
        elif kind == "add":
            marks[rest[2]] = event(on=rest[0])
        elif kind == "poll":
            event(marks[rest[1]], on=rest[0])
        elif kind == "async":  # A broadcast of each rank's own view.
            marks[rest[3]] = rest, [event(on=rank) for rank in range(world)]
        else:
            rank, ((root, line, view, _), begun) = rest[0], marks[rest[1]]
            start = event(begun[rank], begun[root])
            own = {(rank, at) for _, at in view.bytes()}
            accesses.append((rank, line, rank != root, own, start, event(start, on=rank), True))

    return {
        frozenset((one[1], other[1]))
        for one, other in itertools.combinations(accesses, 2)
        if (one[0] != other[0] or one[6] != other[6])
        and (one[2] or other[2])
        and one[3] & other[3]
        and one[5] not in before[other[4]]
        and other[5] not in before[one[4]]
    }
