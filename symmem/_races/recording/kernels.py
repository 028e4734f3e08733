"""Logs what an interpreted kernel does. Each of its programs is an agent of its own."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from ..._base import _C
from ..._runtime.observers import KernelChecker
from .. import regions
from ..events import ACQUIRES, LOADS, READ, RELEASES, STORES, UNTIL_QUIET, WRITE, Condition, Touch
from . import atomics
from .calls import LoggedCollective
from .flows import DataFlow
from .recorder import Recorder, run_of

#: For each of a kernel's collectives, the row of the table whose data flows in the same way.
_FLOWS = {"alltoall": "all_to_all", "broadcast": "scatter_list", "reduce": "reduce_scatter"}


class KernelRecorder(KernelChecker):
    is_on = True

    def __init__(self, recorder: Recorder, program: Callable[[], Hashable]) -> None:
        self._recorder, self._program = recorder, program
        recorder.log("launch", None)

    def access(
        self, name: str, stores: bool, starts: Sequence[int], lengths: Sequence[int]
    ) -> None:
        if found := self._recorder.place_of(starts[0]):
            offsets = [start - starts[0] + found[1] for start in starts]
            touch = WRITE if stores else READ, found[0], regions.of_runs(offsets, lengths)
            self._recorder.log_access(name, touch, program=self._program())

    def atomic(
        self, name: str, words: Sequence[Sequence[int]], size: int, stores: bool, order: str
    ) -> AbstractContextManager[None]:
        effect = LOADS | STORES * stores
        effect |= ACQUIRES * ("acquire" in order) | RELEASES * ("release" in order)
        return atomics.logged(self._recorder, name, words, size, effect, None, self._program())

    def signal(self, name: str, flag: int, *, adds: bool) -> AbstractContextManager[None]:
        effect = atomics.SIGNAL_ADD if adds else atomics.SIGNAL_SET
        return atomics.logged(self._recorder, name, [[flag]], 8, effect, None, self._program())

    def waited(self, name: str, word: int, size: int, condition: Condition) -> None:
        atomics.log_wait(self._recorder, name, word, size, condition, self._program())

    def copy(self, name: str, kind: str, dest: int, source: int, nbytes: int) -> None:
        recorder, program = self._recorder, self._program()
        read, write = self._touch(READ, source, nbytes), self._touch(WRITE, dest, nbytes)
        if kind == "deferred get":
            lasting, target = [each for each in (read, write) if each], None
        elif kind != "get" and write and recorder.is_strict:
            recorder.log_access(name, read, program=program)
            lasting, target = [write], write[1][0]
        else:
            return recorder.log_access(name, read, write, program=program)
        recorder.has_transfers = True
        label = recorder.label(name, UNTIL_QUIET)
        recorder.log("transfer", program, label, lasting, target, kind == "signalled put")

    def _touch(self, kind: int, address: int, nbytes: int) -> Touch | None:
        found = self._recorder.place_of(address)
        return found and run_of(kind, *found, nbytes)

    def fence(self) -> None:
        if self._recorder.has_transfers:
            self._recorder.log("fence", self._program())

    def quiet(self) -> None:
        if self._recorder.has_transfers:
            self._recorder.log("quiet", self._program())

    @contextlib.contextmanager
    def collective(
        self, name: str, dest: Tensor | None, source: Tensor | None, root: int
    ) -> Iterator[None]:
        flow = DataFlow(_C.collectives.TABLE["barrier"])
        if dest is not None and source is not None:
            flow = DataFlow(_C.collectives.TABLE[_FLOWS[name]], [dest], [source], root)
        world, program = range(self._recorder.size), self._program()
        with LoggedCollective(
            self._recorder, name, "kernels", world, [flow], program=program
        ) as call:
            yield
            call.receives()

    def end(self) -> None:
        self._recorder.log("land", None)
