"""Compiled code reaches memory by pointers. It is run as operators instead, or fails the check."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._api.shared_memory import any_is_shared, process_shares_memory
from ..._base import compat
from .patches import Patches
from .recorder import Recorder
from .unseen import Unseen

#: The modules that have something to wrap, and that torch imports only when it needs them.
MODULES = [compat.PATHS[each] for each in ("dynamo", "inductor_output", "aot_package")]
#: The nodes of a TorchScript graph that use pointers.
_OPAQUE_NODES = ("prim::TensorExprGroup", "prim::oneDNNFusionGroup", "prim::tolist")

_INDUCTOR = (
    "code that Inductor had compiled ran on symmetric memory",
    "run the forward pass inside the check too, raise torch._dynamo.config.recompile_limit if "
    "Dynamo has reached it, or call the function uncompiled",
)
_AHEAD_OF_TIME = (
    "a model that was compiled ahead of time ran on symmetric memory",
    "check the exported program's module() instead",
)
_SCRIPT = (
    "TorchScript ran a fused kernel or tolist() beside symmetric memory",
    "call the function unscripted, as with PYTORCH_JIT=0",
)


class CompiledCode:
    def __init__(self, recorder: Recorder, unseen: Unseen, patches: Patches) -> None:
        self._recorder, self._unseen, self._patches = recorder, unseen, patches

    def open(self) -> None:
        for kind in (torch.ScriptFunction, torch.ScriptMethod):
            self._patches.wrap(kind, "__call__", self._run_script)

    def hook_into(self, module: str) -> None:
        name, wrapper = [
            ("choose_callback", _without_inductor),
            ("run_inductors_code", functools.partial(self._run_opaque, _INDUCTOR)),
            ("run_aot_model", functools.partial(self._run_opaque, _AHEAD_OF_TIME)),
        ][MODULES.index(module)]
        self._patches.wrap(*compat.place_of(name), wrapper)  # type: ignore[arg-type]

    def _run_opaque(
        self, why: tuple[str, str], usual: Callable[..., Any], code: Any, *args: Any, **named: Any
    ) -> Any:
        __tracebackhide__ = True
        # The code empties its list of inputs. It may also allocate, and call symmem with that.
        is_given = any_is_shared(compat.tree_leaves((args, named, getattr(code, "constants", ()))))
        logged = self._recorder.thread.logged
        result = usual(code, *args, **named)
        if is_given or (self._recorder.thread.logged != logged and process_shares_memory()):
            self._unseen.note_here(*why)
        return result

    def _run_script(self, usual: Callable[..., Any], code: Any, /, *args: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        result = usual(code, *args, **named)
        is_method = isinstance(code, torch.ScriptMethod)  # Its module's tensors are out of sight.
        if (
            process_shares_memory()
            if is_method
            else any_is_shared(compat.tree_leaves((args, named)))
        ):
            graph = str(compat.last_script_graph())
            if any(node in graph for node in _OPAQUE_NODES):
                self._unseen.note_here(*_SCRIPT)
        return result


def _without_inductor(usual: Callable[[object], object], callback: object) -> object:
    """Runs the same graph as Inductor would, but as operators.

    A stance may hide the callback inside a function of its own, or make another, so Inductor is
    replaced both before and after. ``False`` would run any cached code, so it becomes eager.
    """
    chosen = usual(compat.in_place_of_inductor(callback, "aot_eager"))
    return compat.in_place_of_inductor(chosen, "aot_eager") or None
