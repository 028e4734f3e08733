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
#: The modules whose import some check has waited for. Those callbacks are never removed.
_awaited: set[str] = set()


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
            for module in (_DYNAMO, imports.TRITON_INTERPRETER):
                if module in sys.modules:
                    self.hook_into(module)
                elif module not in _awaited:
                    _awaited.add(module)
                    imports.after_import(module, functools.partial(_imported, module))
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

    def hook_into(self, module: str) -> None:
        if module == _DYNAMO:
            self._patches.wrap(*compat.place_of("choose_callback"), _without_inductor)
        else:
            self._patches.wrap(sys.modules[module].InterpretedFunction, "run", _launch)

    def _reading(
        self, name: str, usual: Callable[..., Any], tensor: Tensor, *args: Any, **options: Any
    ) -> Any:
        result = usual(tensor, *args, **options)
        self.recorder.log_access(name, self.recorder.touch_of(READ, tensor))
        return result


def _imported(module: str) -> None:
    for each in context.observers:
        if isinstance(each, Hooks):
            each.hook_into(module)


def _without_inductor(usual: Callable[[object], object], callback: object) -> object:
    """Inductor's code reaches memory by pointers. This runs the same graph, but as operators.

    A stance may hide the callback inside a function of its own, or make another, so Inductor is
    replaced both before and after. ``False`` would run any cached code, so it becomes eager.
    """
    chosen = usual(compat.in_place_of_inductor(callback, "aot_eager"))
    return compat.in_place_of_inductor(chosen, "aot_eager") or None


def _launch(
    usual: Callable[..., Any], kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    """A plain ``triton.jit`` kernel goes through symmem's launch too, which sees its accesses."""
    given = (*args, *kwargs.values())
    if warmup or any(isinstance(each, Tensor) and not each.is_cpu for each in given):
        return usual(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    from ...triton._interpreter.launch import launch

    launch(kernel, args, kwargs, grid, bounded=False)
