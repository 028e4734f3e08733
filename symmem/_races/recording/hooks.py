"""Installs the hooks through which a recorder sees the process. None stays between checks."""

import functools
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from ..._base import compat, imports
from ..._base.every_thread import ThreadSetting
from ..._runtime.context import context
from ..._runtime.observers import Condition, KernelChecker, Observer
from . import atomics, compiled, own_calls
from .distributed import Distributed
from .exports import Exports
from .foreign import ForeignCode
from .kernels import KernelRecorder
from .operators import AccessMode
from .patches import Patches
from .raw_accesses import RawAccesses
from .recorder import Recorder
from .threads import Threads
from .unseen import Unseen
from .works import Works


class Hooks(Observer):
    """The hooks of one recorder. This is an observer of the context until it is closed."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.unseen = Unseen()
        self._patches = Patches()
        #: These go beneath the others, some of which wrap the same methods.
        self._thread_patches, self._order = Patches(), Threads(recorder)
        self._order.open(self._thread_patches)
        self._foreign = ForeignCode(self.unseen, self._patches)
        self.works = Works(
            recorder, self._order, self._patches, lambda: self._mode.on_this_thread()
        )
        recorder.catch_up = self.works.catch_up
        self._mode: AccessMode = AccessMode(recorder, self.works, self.unseen, self._foreign)
        self._threads = ThreadSetting(self._mode.put_beneath, self._mode.remove)
        self._distributed = Distributed(recorder, self.works, self.unseen)
        self._exports, self._raw_accesses = Exports(recorder), RawAccesses(recorder)
        self.compiled = compiled.CompiledCode(recorder, self.unseen, self._patches)
        # The keys are ids, since a native method cannot be hashed.
        self._models = {id(each): model for each, model in own_calls.MODELS}
        # These may be called in the middle of a compiled function.
        compat.hide_from_compiler(
            Hooks.call, Hooks.kernel, Distributed.kernel, RawAccesses.composite, Exports.ended
        )
        self._mode.push(lowest=True)
        context.add_observer(self)
        try:
            self._raw_accesses.open(self._patches)
            self._exports.open()
            self._foreign.open()
            self.compiled.open()
            for module in filter(sys.modules.__contains__, compiled.MODULES):
                self.compiled.hook_into(module)
            _await_imports()
            self._threads.start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._mode.withdraw()
        self._threads.stop()
        context.remove_observer(self)
        self._exports.close()
        self._raw_accesses.close()
        self._distributed.close()
        self._patches.undo()
        self._thread_patches.undo()

    def call(self, run: Callable[[], Any], function: object, arguments: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        self.unseen.look_at_heaps()
        return self._models[id(function)](self.recorder, run, *arguments)

    def kernel(self, program: Callable[[], Hashable]) -> KernelChecker:
        return KernelRecorder(self.recorder, program)

    def record_event(self, event: int) -> None:
        self.recorder.log("record_event", None, event)

    def wait_event(self, event: int) -> None:
        self.recorder.log("wait_event", None, event)

    def stream_write(self, name: str, word: int, size: int) -> AbstractContextManager[None]:
        return atomics.logged(self.recorder, name, [[word]], size, atomics.SIGNAL_SET)

    def stream_waited(self, name: str, word: int, size: int, condition: Condition) -> None:
        atomics.log_wait(self.recorder, name, word, size, condition)


@functools.cache
def _await_imports() -> None:
    """These callbacks are never removed, so all checks share them."""
    for module in compiled.MODULES:
        imports.after_import(module, functools.partial(_imported, module))
    imports.after_tritons_interpreter(_see_kernels)


def _imported(module: str) -> None:
    for each in context.observers:
        if isinstance(each, Hooks):
            each.compiled.hook_into(module)


def _see_kernels() -> None:
    """After this import, interpreted kernels go through symmem's launch, which tells observers."""
    from ... import triton  # noqa: F401
