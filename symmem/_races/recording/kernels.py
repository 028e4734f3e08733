"""Logs what an interpreted kernel does. Each of its programs is an actor of its own."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from ..._base import _C
from ..._runtime.observers import KernelChecker, Strong
from .. import regions
from ..events import (
    ACQUIRES,
    ADDS,
    ALL_RANKS,
    LOADS,
    ONE_PROGRAM,
    ONE_RANK,
    POLLABLE,
    POLLS,
    READ,
    RELEASES,
    REPLACES,
    STORES,
    UNTIL_QUIET,
    WRITE,
    Condition,
    Program,
    Touch,
)
from . import atomics
from .calls import LoggedCollective
from .flows import DataFlow
from .recorder import Recorder, run_of

#: For each of a kernel's collectives, the row of the table whose data flows in the same way.
_FLOWS = {"alltoall": "all_to_all", "broadcast": "scatter_list", "reduce": "reduce_scatter"}
#: A cluster has one program, since ``num_ctas`` is 1.
_SCOPES = {"cta": ONE_PROGRAM, "cluster": ONE_PROGRAM, "gpu": ONE_RANK, "sys": ALL_RANKS}
_ORDERS = {"relaxed": 0, "acquire": ACQUIRES, "release": RELEASES}
_ORDERS |= dict.fromkeys(["acquire_release", "sc"], ACQUIRES | RELEASES)
_INSTRUCTIONS = {
    "ld": LOADS,
    "st": STORES | REPLACES,
    "red": STORES | ADDS,
    "atom": LOADS | STORES | ADDS,
    "cas": LOADS | STORES,
    "exch": LOADS | STORES,
}
_next_launch = itertools.count().__next__


@functools.cache
def _effect_of(how: Strong) -> int:
    effect = _INSTRUCTIONS[how.instruction] | _ORDERS[how.order]
    return effect | POLLS if how.polls and effect & LOADS else effect


class KernelRecorder(KernelChecker):
    is_on = True

    def __init__(self, recorder: Recorder, program: Callable[[], Hashable]) -> None:
        self._recorder, self._index, self._launch = recorder, program, _next_launch()
        self._polled: dict[Hashable, atomics.Polled] = {}
        recorder.log("launch", None, self._launch)

    def _program(self) -> Program:
        """Names the program that is running, for an event that is not a poll."""
        self._polled.pop(index := self._index(), None)
        return self._launch, index

    def access(
        self, name: str, stores: bool, starts: Sequence[int], lengths: Sequence[int]
    ) -> None:
        if found := self._recorder.place_of(starts[0]):
            offsets, program = [start - starts[0] + found[1] for start in starts], self._program()
            touch = (
                WRITE | POLLABLE if stores else READ,
                found[0],
                regions.of_runs(offsets, lengths),
            )
            self._recorder.log_access(name, touch, program=program)
            if stores:
                atomics.log_turn(self._recorder, starts[0], program)

    def atomic(
        self, name: str, words: Sequence[Sequence[int]], size: int, how: Strong
    ) -> AbstractContextManager[None]:
        effect, scope, index = _effect_of(how), _SCOPES[how.scope], self._index()
        polled = self._polled.setdefault(index, {}) if effect & POLLS else None
        program = (self._launch, index) if effect & POLLS else self._program()
        return atomics.logged(
            self._recorder, name, words, size, effect, None, program, scope, polled
        )

    def signal(self, name: str, flag: int, *, adds: bool) -> AbstractContextManager[None]:
        effect = _INSTRUCTIONS["red" if adds else "st"]
        return atomics.logged(self._recorder, name, [[flag]], 8, effect, None, self._program())

    def waited(self, name: str, word: int, size: int, condition: Condition) -> None:
        atomics.log_wait(self._recorder, name, word, size, condition, self._program())

    def copy(
        self, name: str, kind: str, dest: int, source: int, nbytes: int
    ) -> AbstractContextManager[None]:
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
