"""Random kernels on streams, and their races by the definitions of PTX's memory model.

A program is a list of steps in the order in which they ran. Each write to a flag gives it a value
that it has never had, so a read says which write it saw. Nothing here shares code with the checker.
"""

import itertools
import random
from dataclasses import dataclass, replace

PROGRAM, RANK, SYSTEM = range(3)
STRONG = ("ld", "poll", "st", "red", "atom", "exch")
LOADS, UPDATES = ("ld", "poll", "atom", "exch"), ("red", "atom", "exch")
IN_A_KERNEL = {"read": 3, "write": 3, "put": 2, "membar": 3, "fence": 2, "quiet": 1, "land": 1}
IN_A_KERNEL |= dict.fromkeys(STRONG, 2)
OUTSIDE = {"launch": 6, "read": 2, "write": 2, "record_event": 2, "wait_event": 2, "st": 1, "ld": 1}
FLAGS = range(0, 8), range(8, 16)


@dataclass(frozen=True)
class Step:
    kind: str
    rank: int = 0
    #: A launch's number with a program's, the name of a stream, or None for the host.
    actor: object = None
    #: A launch's number, or an event's.
    number: int = 0
    owner: int = 0
    bytes: range = range(0)
    scope: int = SYSTEM
    acquires: bool = False
    releases: bool = False
    #: A flag's value before and after.
    values: tuple = ()

    @property
    def writes(self):
        return self.kind in ("write", "put", "st", *UPDATES)


def random_program(seed, world):
    rng, steps, running, flags = random.Random(seed), [], {}, {}
    for at in range(1, rng.randint(30, 90)):
        rank = rng.randrange(world)
        kinds = IN_A_KERNEL if rank in running else OUTSIDE
        (kind,) = rng.choices(list(kinds), kinds.values())
        if kind == "land":
            steps.append(running.pop(rank))
            if not running and rng.random() < 0.2:
                steps.append(Step("meet"))
            continue
        if rank in running:
            scope = rng.choice([PROGRAM, RANK, RANK, *[SYSTEM] * 6])
            step = Step(kind, rank, (running[rank].number, rng.randrange(2)), scope=scope)
            step = replace(step, acquires=rng.random() < 0.6, releases=rng.random() < 0.6)
        else:
            actor = rng.choice([None, "stream 1", "stream 2"])
            number = at if kind == "launch" else rng.randrange(2)
            step = Step(kind, rank, actor, number, acquires=True, releases=True)
        if kind == "launch":
            running[rank] = replace(step, kind="land")
        elif kind in STRONG or (kind in ("read", "write") and rng.random() < 0.2):
            step = replace(step, owner=rng.randrange(min(world, 2)), bytes=rng.choice(FLAGS))
            old = flags.get((step.owner, step.bytes), 0)
            new = flags[step.owner, step.bytes] = at if step.writes else old
            step = replace(step, values=(old, new), acquires=step.acquires and kind in LOADS)
            step = replace(step, releases=step.releases and step.writes)
        elif kind in ("read", "write", "put"):
            start = rng.randrange(16, 22)
            step = replace(step, owner=rng.randrange(min(world, 2)), bytes=range(start, start + 4))
        elif kind in ("fence", "quiet"):
            step = replace(step, scope=SYSTEM, acquires=True, releases=True)
        steps.append(step)
    return steps


def in_scope(one, other, scopes=None):
    """Whether the scope of each step, or else each of `scopes`, includes the other's actor."""
    same = (one.rank, one.actor) == (other.rank, other.actor)
    needed = PROGRAM if same else RANK if one.rank == other.rank else SYSTEM
    return min(scopes or (one.scope, other.scope)) >= needed


def conflict(one, other):
    kinds = {one.kind, other.kind}
    if one.owner != other.owner or not set(one.bytes) & set(other.bytes):
        return False
    if kinds <= set(STRONG) and in_scope(one, other):
        return "st" in kinds and bool(kinds & {"red", "atom"})
    polled = polls_for(one, other) or polls_for(other, one)
    return (one.writes or other.writes) and not polled


def polls_for(poll, store):
    is_a_kernels = store.kind == "write" and isinstance(store.actor, tuple)
    return poll.kind == "poll" and is_a_kernels and in_scope(poll, store, [poll.scope])


class Execution:
    """`before[at]` has the steps that happen before that one or are it, and `("done", n)` for each
    put that is complete by then.
    """

    def __init__(self, steps):
        self.steps, self.before = steps, []
        for at, step in enumerate(steps):
            self.before.append(known := {at})
            for each in range(at):
                if self.is_in_sequence(each, step):
                    known |= self.before[each]
            if step.kind == "wait_event":
                for each in self.earlier(at, "record_event", rank=step.rank, number=step.number)[
                    -1:
                ]:
                    known |= self.before[each]
            for read in self.reads_acquired_at(at):
                for write in self.observed_by(read):
                    known |= self.released(
                        write, read, SYSTEM if step.kind == "land" else step.scope
                    )
            if step.kind == "quiet":
                known |= {
                    ("done", n) for n in self.earlier(at, "put", rank=step.rank) if n in known
                }

    def earlier(self, at, *kinds, **fields):
        return [
            n
            for n, step in enumerate(self.steps[:at])
            if step.kind in kinds and all(getattr(step, k) == v for k, v in fields.items())
        ]

    def is_in_sequence(self, at, later):
        """Whether a step precedes a later one by program order, a launch, or a stream's queue."""
        step = self.steps[at]
        if "meet" in (step.kind, later.kind):
            return True
        if step.rank != later.rank:
            return False
        if isinstance(later.actor, tuple):
            is_its_launch = step.kind == "launch" and step.number == later.actor[0]
            return is_its_launch or step.actor == later.actor
        if isinstance(step.actor, tuple):
            return later.kind == "land" and later.number == step.actor[0]
        return step.actor in (None, later.actor)

    def reads_acquired_at(self, at):
        step = self.steps[at]
        reads = self.earlier(at, *LOADS, rank=step.rank)
        if step.kind == "land":
            return [n for n in reads if self.steps[n].actor in [(step.number, 0), (step.number, 1)]]
        if step.kind in ("membar", "fence", "quiet") and step.acquires:
            return [n for n in reads if self.steps[n].actor == step.actor]
        return [at] if step.kind in LOADS and step.acquires else []

    def observed_by(self, at):
        """The writes that precede a read or an update in observation order."""
        step = self.steps[at]
        writes = self.earlier(at, "write", "st", *UPDATES, owner=step.owner, bytes=step.bytes)
        if not writes or (write := self.steps[writes[-1]]).kind == "write":
            return []
        if not in_scope(write, step):
            return []
        return [writes[-1], *(self.observed_by(writes[-1]) if write.kind in UPDATES else [])]

    def released(self, at, read, acquire_scope):
        """What the release patterns that end in a write give to an acquire pattern."""
        write, reader, known = self.steps[at], self.steps[read], set()
        mine = {"rank": write.rank, "actor": write.actor, "releases": True}
        heads = self.earlier(at, "membar", "fence", "quiet", **mine)
        heads += self.earlier(at + 1, "st", *UPDATES, owner=write.owner, bytes=write.bytes, **mine)
        if isinstance(write.actor, tuple):
            heads += self.earlier(at, "launch", number=write.actor[0])
        for head in heads:
            if in_scope(write, reader, [self.steps[head].scope, acquire_scope]):
                known |= self.before[head]
        # A program that reads its own write learns nothing of its puts by a scope of one program.
        if in_scope(write, reader, [acquire_scope]) and acquire_scope > PROGRAM:
            known |= self.arrived_before(at)
        return known

    def arrived_before(self, at):
        """The puts that a fence has put before a write to the same rank."""
        step = self.steps[at]
        fences = [n for n in self.earlier(at, "fence", rank=step.rank) if n in self.before[at]]
        puts = self.earlier(at, "put", rank=step.rank, owner=step.owner) if step.writes else []
        return {("done", n) for n in puts if any(n in self.before[each] for each in fences)}

    def is_ordered(self, first, second):
        one, other = self.steps[first], self.steps[second]
        name = ("done", first) if one.kind == "put" else first
        if name in self.before[second] | self.arrived_before(second):
            return True
        reads = self.earlier(
            second + (other.kind == "poll"), *LOADS, owner=one.owner, bytes=one.bytes
        )
        return any(
            (first < read and polls_for(self.steps[read], one))
            or any(name in self.before[write] for write in self.observed_by(read))
            for read in reads
            if read in self.before[second]
        )


def judge(steps):
    """The pairs of steps that race, and all those that would if nothing ordered them."""
    execution = Execution(steps)
    accesses = [at for at, step in enumerate(steps) if step.bytes]
    pairs = itertools.combinations(accesses, 2)
    conflicts = {(a, b) for a, b in pairs if conflict(steps[a], steps[b])}
    return {pair for pair in conflicts if not execution.is_ordered(*pair)}, conflicts
