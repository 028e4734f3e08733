"""Has symmem imported right after torch. Python runs this file as it starts, under a supervisor.

The end of ``symmem/__init__.py`` does the rest. If it is symmem that is importing torch, our import
returns at once, and that end comes a moment later. Every process runs this file, even one of
another installation of Python, so it imports nothing that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class TorchFinder:
    """Has the other finders locate torch, and extends the loader that they make for it."""

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, None)) and spec.loader:
                break
        else:
            return None
        usual = spec.loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            usual(module)
            _import_if_present("symmem")

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _import_if_present(name: str) -> None:
    try:
        __import__(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    ours = sys.modules.pop(__name__)
    try:
        _import_if_present(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, TorchFinder())
    _run_the_hidden_sitecustomize()
