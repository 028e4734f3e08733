"""Waits for a module that is too slow to import for programs that never use it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Triton imports this only under ``TRITON_INTERPRET``, but torch may import it without.
TRITON_INTERPRETER = "triton.runtime.interpreter"


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls ``callback`` once, as soon as the module has been imported."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportHook(name, callback))


def after_tritons_interpreter(callback: Callable[[], None]) -> None:
    """Triton may import its interpreter midway through its own import, so this waits for both."""
    after_import("triton", lambda: after_import(TRITON_INTERPRETER, callback))


class _ImportHook:
    """An import finder that has the usual finders locate its module, and then wraps the loader."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._standing_aside = False
        self._loader: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._standing_aside:
            return None
        self._standing_aside = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._standing_aside = False
        if spec is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)  # type: ignore[no-any-return]

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # This finder stays in sys.meta_path, over which another thread may be iterating.
        self._standing_aside = True
        self._callback()
