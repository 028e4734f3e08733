"""Logs what an interpreted kernel does. Each of its programs is an actor of its own."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from ..._base import _C
from ..._runtime.observers import ANY_VALUE, Condition, KernelChecker, Runs, Strong
from .. import regions
from ..events import (
    ACQUIRES,
    ADD,
    ADDS,
    ALL_RANKS,
    ATOMIC,
    LOADS,
    ONE_PROGRAM,
    ONE_RANK,
    POLLABLE,
    POLLS,
    READ,
    RELEASES,
    REPLACES,
    SEQUENTIAL,
    SET,
    STORES,
    UNTIL_QUIET,
    UNUSED,
    WRITE,
    Program,
    Touch,
)
from . import atomics
from .calls import LoggedCollective
from .flows import DataFlow
from .polls import Polls
from .recorder import Recorder, run_of

#: For each of a kernel's collectives, the row of the table whose data flows in the same way.
_FLOWS = {"alltoall": "all_to_all", "broadcast": "scatter_list", "reduce": "reduce_scatter"}
#: A cluster has one program, since ``num_ctas`` is 1.
_SCOPES = {"cta": ONE_PROGRAM, "cluster": ONE_PROGRAM, "gpu": ONE_RANK, "sys": ALL_RANKS}
_ORDERS = {"relaxed": 0, "acquire": ACQUIRES, "release": RELEASES}
_ORDERS |= {"acquire_release": ACQUIRES | RELEASES, "sc": ACQUIRES | RELEASES | SEQUENTIAL}
_INSTRUCTIONS = {
    "ld": LOADS,
    "st": STORES | REPLACES,
    "red": STORES | ADDS,
    "atom": LOADS | STORES | ADDS,
    "cas": LOADS | STORES,
    "exch": LOADS | STORES,
}
_next_launch = itertools.count().__next__


def _effect_of(how: Strong) -> int:
    effect = _INSTRUCTIONS[how.instruction] | _ORDERS[how.order]
    effect |= UNUSED if how.needs is ANY_VALUE else 0
    return effect | POLLS if how.polls and effect & LOADS else effect


class KernelRecorder(KernelChecker):
    is_on = True

    def __init__(self, recorder: Recorder, program: Callable[[], Hashable]) -> None:
        self._recorder, self._index, self._launch = recorder, program, _next_launch()
        self._polls = collections.defaultdict[Hashable, Polls](Polls)
        #: How often each program has moved data. Memory then carries something to its next attempt.
        self._writes = collections.Counter[Hashable]()
        recorder.log("launch", None, self._launch)

    def _program(self) -> Program:
        """Names the program that is running, for an event that is not a poll."""
        if polls := self._polls.get(index := self._index()):
            polls.interrupt()
        return self._launch, index

    def _note_write(self) -> None:
        self._writes[self._index()] += 1

    def access(
        self, name: str, stores: bool, runs: Sequence[Runs], how: Strong | None
    ) -> AbstractContextManager[None]:
        recorder, kind, scope = self._recorder, WRITE | POLLABLE if stores else READ, ALL_RANKS
        if how:
            effect, scope = _effect_of(how), _SCOPES[how.scope]
            kind |= ATOMIC | (SET if effect & REPLACES else ADD if effect & ADDS else 0)
        if stores:
            self._note_write()
        touches, places = [], {}
        for starts, lengths in runs:
            if found := recorder.place_of(starts[0]):
                offsets = [start - starts[0] + found[1] for start in starts]
                touches.append((kind, found[0], regions.of_runs(offsets, lengths)))
                places[found[0][0]] = starts[0]
        if not touches:
            return contextlib.nullcontext()
        recorder.log("access", program := self._program(), recorder.label(name), touches, scope)
        return atomics.in_turn(recorder, places, program) if stores else contextlib.nullcontext()

    def atomic(
        self, name: str, words: Sequence[Sequence[int]], size: int, how: Strong
    ) -> AbstractContextManager[None]:
        effect, scope, index = _effect_of(how), _SCOPES[how.scope], self._index()
        polls = self._polls[index] if effect & POLLS else None
        program = (self._launch, index) if effect & POLLS else self._program()
        attempt = how.attempt and ((how.attempt[0], self._writes[index]), how.attempt[1])
        return atomics.logged(
            self._recorder, name, words, size, effect, how.needs, program, scope, polls, attempt
        )

    def signal(self, name: str, flag: int, *, adds: bool) -> AbstractContextManager[None]:
        effect = _INSTRUCTIONS["red" if adds else "st"]
        return atomics.logged(self._recorder, name, [[flag]], 8, effect, None, self._program())

    def waited(self, name: str, word: int, size: int, condition: Condition) -> None:
        atomics.log_wait(self._recorder, name, word, size, condition, self._program())

    def copy(
        self, name: str, kind: str, dest: int, source: int, nbytes: int
    ) -> AbstractContextManager[None]:
        self._note_write()
        recorder, program, is_put = self._recorder, self._program(), kind.endswith("put")
        read = self._touch(READ, source, nbytes)
        write = self._touch(WRITE | POLLABLE * is_put, dest, nbytes)
        if kind == "deferred get":
            self._transfer(name, [each for each in (read, write) if each], None, signalled=False)
            return contextlib.nullcontext()
        if read:
            recorder.log("copy", program, recorder.label(name), read)
        if not (is_put and write):
            recorder.log_access(name, write, program=program)
            return contextlib.nullcontext()
        self._transfer(name, [write], write[1][0], signalled=kind == "signalled put")
        return atomics.putting(recorder, name, dest, nbytes, 0, program)

    def _transfer(
        self, name: str, touches: list[Touch], to: int | None, *, signalled: bool
    ) -> None:
        self._recorder.has_transfers = True
        label = self._recorder.label(name, UNTIL_QUIET)
        self._recorder.log("transfer", self._program(), label, touches, to, signalled)

    def _touch(self, kind: int, address: int, nbytes: int) -> Touch | None:
        found = self._recorder.place_of(address)
        return found and run_of(kind, *found, nbytes)

    def memory_fence(self, name: str, order: str, scope: str) -> None:
        label = self._recorder.label(name)
        self._recorder.log("memory_fence", self._program(), label, _ORDERS[order], _SCOPES[scope])

    def fence(self) -> None:
        self._recorder.log("fence", self._program(), self._recorder.label("fence"), False)

    def quiet(self) -> None:
        self._recorder.log("fence", self._program(), self._recorder.label("quiet"), True)

    @contextlib.contextmanager
    def collective(
        self, name: str, dest: Tensor | None, source: Tensor | None, root: int
    ) -> Iterator[None]:
        """A peer may write this rank's ``dest`` as soon as it has made the call itself. In
        ``reduce`` it may also read this rank's ``source``.
        """
        recorder, flow = self._recorder, DataFlow(_C.collectives.TABLE["barrier"])
        if dest is not None and source is not None:
            flow = DataFlow(_C.collectives.TABLE[_FLOWS[name]], [dest], [source], root)
        self._note_write()
        world, program = range(recorder.size), self._program()
        with LoggedCollective(recorder, name, "kernels", world, [flow], program=program) as call:
            yield
            call.receives(piecemeal=True)
            if (
                name == "reduce"
                and source is not None
                and (read := recorder.touch_of(READ, source))
            ):
                call.parts.append((read, [(peer,) for peer in world if peer != recorder.rank]))

    def end(self) -> None:
        self._recorder.log("land", None, self._launch)
