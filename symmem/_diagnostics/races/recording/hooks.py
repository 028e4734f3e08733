"""Everything through which a recorder sees the process. None of it is in place between checks."""

import contextlib
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ...._base import _C, imports
from ...._runtime.checker import KernelChecker
from ...._runtime.context import context
from ..events import READ
from . import own_calls
from .distributed import Distributed
from .kernels import Kernel
from .patches import Patches
from .recorder import Recorder
from .works import Works

_DYNAMO, _INTERPRETER = "torch._dynamo", "triton.runtime.interpreter"
#: The modules whose import some check has waited for. That watch stays.
_awaited: set[str] = set()


class Hooks:
    """It is the context's ``checker`` until it is closed."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.has_seen_cuda = context.nvshmem.running is not None
        self._undo = contextlib.ExitStack()
        self._patches = Patches()
        self._undo.callback(self._patches.undo)
        self.works = Works(self._patches)
        recorder.catch_up = self.works.catch_up
        distributed = Distributed(recorder, self.works)
        self._undo.callback(distributed.close)
        # A native method cannot be hashed.
        self._models = {id(each): model for each, model in (*own_calls.MODELS, *distributed.models)}
        for name in ("tolist", "__repr__"):  # They read a tensor without an operator.
            self._patches.wrap(Tensor, name, self._reading)
        context.checker = self
        _C.set_checking(True)
        for module in (_DYNAMO, _INTERPRETER):
            if module in sys.modules:
                self.hook_into(module)
            elif module not in _awaited:
                _awaited.add(module)
                imports.after_import(module, lambda module=module: _imported(module))  # type: ignore[misc]

    def close(self) -> None:
        _C.set_checking(False)
        context.checker = None
        self._undo.close()

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        self.has_seen_cuda |= context.nvshmem.running is not None
        return self._models[id(function)](self.recorder, lambda: function(*arguments), *arguments)

    def kernel(self, program: Callable[[], Hashable]) -> KernelChecker:
        return Kernel(self.recorder, program)

    def hook_into(self, module: str) -> None:
        if module == _DYNAMO:  # Compiled code reaches memory by pointers, so it runs uncompiled.
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            self._patches.wrap(sys.modules[module].InterpretedFunction, "run", _launch)

    def _reading(self, usual: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
        result = usual(tensor, **options)
        name = "print" if isinstance(result, str) else "tolist"
        self.recorder.log_access(name, self.recorder.touch_of(READ, tensor))
        return result


def _imported(module: str) -> None:
    if isinstance(context.checker, Hooks):
        context.checker.hook_into(module)


def _launch(
    usual: Callable[..., Any], kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    """Runs a plain ``triton.jit`` kernel as one that calls NVSHMEM is run, so that we see it."""
    given = (*args, *kwargs.values())
    if warmup or any(isinstance(each, Tensor) and not each.is_cpu for each in given):
        return usual(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    from ....triton import requires_nvshmem

    return requires_nvshmem(kernel).run(*args, grid=grid, warmup=False, **kwargs)
