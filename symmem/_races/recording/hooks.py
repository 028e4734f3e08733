"""Installs the hooks through which a recorder sees the process. None stays between checks."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ..._base import compat, imports
from ..._runtime.context import context
from ..._runtime.observers import KernelChecker, Observer
from ..events import READ
from . import own_calls
from .distributed import Distributed
from .kernels import KernelRecorder
from .patches import Patches
from .recorder import Recorder
from .works import Works

_DYNAMO = compat.PATHS["dynamo"]
#: These methods read a tensor without an operator.
_READERS = {"tolist": "tolist", "__repr__": "print", "__reduce_ex__": "pickle"}


class Hooks(Observer):
    """The hooks of one recorder. This is an observer of the context until it is closed."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.has_seen_cuda = context.nvshmem.running is not None
        self._patches = Patches()
        self.works = Works(self._patches)
        recorder.catch_up = self.works.catch_up
        self._distributed = Distributed(recorder, self.works)
        # The keys are ids, since a native method cannot be hashed.
        self._models = {id(each): model for each, model in own_calls.MODELS}
        for method, name in _READERS.items():
            self._patches.wrap(Tensor, method, functools.partial(self._reading, name))
        # These may be called in the middle of a compiled function.
        compat.hide_from_compiler(Hooks.call, Hooks.kernel, Distributed.kernel)
        context.add_observer(self)
        try:
            if _DYNAMO in sys.modules:
                self.hook_into_dynamo()
            _await_imports()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        context.remove_observer(self)
        self._distributed.close()
        self._patches.undo()

    def call(self, run: Callable[[], Any], function: object, arguments: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        self.has_seen_cuda |= context.nvshmem.running is not None
        return self._models[id(function)](self.recorder, run, *arguments)

    def kernel(self, program: Callable[[], Hashable]) -> KernelChecker:
        return KernelRecorder(self.recorder, program)

    def hook_into_dynamo(self) -> None:
        self._patches.wrap(*compat.place_of("choose_callback"), _without_inductor)

    def _reading(
        self, name: str, usual: Callable[..., Any], tensor: Tensor, *args: Any, **options: Any
    ) -> Any:
        result = usual(tensor, *args, **options)
        self.recorder.log_access(name, self.recorder.touch_of(READ, tensor))
        return result


@functools.cache
def _await_imports() -> None:
    """These callbacks are never removed, so all checks share them."""
    if _DYNAMO not in sys.modules:
        imports.after_import(_DYNAMO, _dynamo_imported)
    imports.after_tritons_interpreter(_see_kernels)


def _dynamo_imported() -> None:
    for each in context.observers:
        if isinstance(each, Hooks):
            each.hook_into_dynamo()


def _see_kernels() -> None:
    """After this import, interpreted kernels go through symmem's launch, which tells observers."""
    from ... import triton  # noqa: F401


def _without_inductor(usual: Callable[[object], object], callback: object) -> object:
    """Inductor's code reaches memory by pointers. This runs the same graph, but as operators.

    A stance may hide the callback inside a function of its own, or make another, so Inductor is
    replaced both before and after. ``False`` would run any cached code, so it becomes eager.
    """
    chosen = usual(compat.in_place_of_inductor(callback, "aot_eager"))
    return compat.in_place_of_inductor(chosen, "aot_eager") or None
