"""Hooks into Dynamo, ``make_fx`` and Inductor. A hook that no longer fits leads to an error."""

import functools
import importlib.machinery
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from .. import imports
from ..errors import BackendUnavailableError
from . import eager, losses, names

F = TypeVar("F", bound=Callable[..., object])


def once_loaded(module: str, tracer: losses.Tracer, set_hooks: Callable[[], None]) -> None:
    """Sets hooks once a declared module is imported. A module that torch has moved is a loss."""
    path = names.PATHS[module]
    folder = os.path.join(torch.__path__[0], *path.split(".")[1:-1])
    with losses.needed_to_follow(tracer):
        if importlib.machinery.PathFinder.find_spec(path, [folder]) is None:
            raise names.unsupported(path)
        imports.after_import(path, losses.needed_to_follow(tracer)(set_hooks))


def wrap(name: str, wrapper: Callable[..., object]) -> None:
    """Replaces a declared function. ``wrapper`` is given torch's own, and then its arguments."""
    owner, attribute = names.place_of(name)
    usual = getattr(owner, attribute)
    setattr(owner, attribute, functools.wraps(usual)(lambda *a, **k: wrapper(usual, *a, **k)))


def hide_from_compiler(*functions: Callable[..., object]) -> None:
    """Has ``torch.compile`` run these functions and their callees untraced. It imports nothing."""
    with losses.needed_to_follow("dynamo"):
        for function in functions:
            names._set_strategy(function.__code__, names._Strategy(names._skip, names._skip))


def keep_out_of_graphs(why: str, *functions: Callable[..., object]) -> None:
    """Acts as ``torch.compiler.disable``, but in place: it costs a call nothing, nor any import."""
    hide_from_compiler(*functions)
    mark = names.attribute_of("_disabled_mark")
    for function in functions:
        vars(function).update({mark: True, f"{mark}_msg": why})


def run_while_compiling(function: F) -> F:
    """Acts as ``torch.compiler.assume_constant_result``, which would import the compiler."""
    vars(function)[names.attribute_of("_constant_mark")] = True
    return function


def substitute_in_dynamo(native: Callable[..., object], python: Callable[..., object]) -> None:
    """Has Dynamo trace ``python`` in place of ``native``, since it cannot read a function in C."""

    def substitute() -> None:
        torch.compiler.substitute_in_graph(native, skip_signature_check=True)(python)

    once_loaded("dynamo", "dynamo", substitute)


def check_marks() -> None:
    """Raises unless torch's decorators still set the attributes that symmem sets by hand."""
    names._disabled_mark(torch.compiler.disable(lambda: None))
    names._constant_mark(torch.compiler.assume_constant_result(lambda: None))


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """Has compilers neither drop, merge nor reorder the calls of an operator."""
    with losses.needed_to_follow("make_fx"):
        names._register_effect(library, f"{library.ns}::{name}", names._ordered)


def _dynamos_translator() -> object:
    try:
        return names._translator() if "torch._dynamo" in sys.modules else None
    except AttributeError:  # Dynamo has never traced on this thread.
        return None


def graph_may_break() -> bool:
    """Whether Dynamo is tracing on this thread, and a graph break would be no error."""
    if (translator := _dynamos_translator()) is None:
        return False
    innermost = names._innermost_translator(names._output(translator))
    return not (names._one_graph(translator) or names._refuses_breaks(innermost))


def is_saved_for_later(output: object) -> bool:
    """Whether Dynamo's graph is exported or precompiled, so that what it returns will not run."""
    return bool(names._is_exported(output)) or names._package(output) is not None


def symmetric_inputs_of(target: Any) -> list[tuple[int, str]]:
    """Lists the position and name of each argument that Inductor puts in a symmetric buffer."""
    name, wanted = eager.operator_name(target), None
    if name == "symm_mem::one_shot_all_reduce":
        wanted = ["input"]
    elif name:
        try:
            wanted = names._symmetric_arguments(names._library_entries.find(name)).get()
        except BackendUnavailableError:
            if torch.__version__ >= "2.13":  # In an older torch, no other operator has any.
                raise
    if not wanted:
        return []
    operator = getattr(target, "default", target)
    read = set(wanted) - eager.written_by(operator)
    return [(at, each) for at, each in enumerate(eager.parameters_of(operator)) if each in read]


def is_compilers(variables: dict[str, Any], keys: list[str]) -> bool:
    """Whether these globals of a module are where ``torch.compile`` keeps its graphs or code."""
    module = variables.get("__name__")
    is_own = type(module) is str and module.startswith(("torch._dynamo", "torch._inductor"))
    return is_own or any(name.startswith("__compiled_fn") for name in keys)


def in_place_of_inductor(callback: object, backend: str) -> object:
    """Returns Dynamo's callback with ``backend`` in place of Inductor. Other backends are kept.

    A stance's ``force_backend`` would also replace the others, and would forget ``fullgraph``.
    """
    if not callback or not isinstance(callback, names._Callback):
        return callback
    converter = names._inner_backend(callback)
    innermost = names._inner_backend(converter)
    while inner := getattr(innermost, names.attribute_of("_inner_backend"), None):
        innermost = inner
    is_by_name = innermost is names._backend_named("inductor")  # A stance names it in this way.
    if not (is_by_name or isinstance(innermost, names._Inductor)):
        return callback
    return with_backend(callback, backend)


def with_backend(callback: object, backend: str) -> Any:
    """A copy of Dynamo's callback that compiles with the back end of that name."""
    converter = names._with_backend(names._inner_backend(callback))(names._backend_named(backend))
    return names._Callback(converter, names._hooks(callback))


#: Where torch looks for the policy of a checkpoint, in the ``meta`` of its graph.
_POLICY_KEY = "_checkpoint_context_fn"


def never_recompute(module: torch.fx.GraphModule, saved: Callable[[object], bool]) -> None:
    """Has a checkpointed part of Dynamo's graph save the results of the operators named."""
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    if _POLICY_KEY not in inspect.getsource(names._checkpoints):  # Any key can be set.
        raise names.unsupported(f"GraphModule.meta[{_POLICY_KEY!r}]")
    usual = module.meta.get(_POLICY_KEY) or functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
    )

    def contexts() -> tuple[object, object]:
        forward, again = usual()
        policy = names._checkpoint_policy(forward)
        forward.policy_fn = lambda context, op, *given, **keywords: (
            CheckpointPolicy.MUST_SAVE if saved(op) else policy(context, op, *given, **keywords)
        )
        return forward, again

    module.meta[_POLICY_KEY] = contexts


def replace_comm_buffer_line(write: Callable[..., None]) -> None:
    """Replaces Inductor's line for a symmetric buffer. ``write`` gets the original method first.

    If torch has lost the method, only a graph that needs such a buffer is refused.
    """

    def refuse(*_: object, **__: object) -> NoReturn:
        raise names.unsupported(names.PATHS["_write_comm_buffer"])

    if names.exists("_write_comm_buffer"):
        wrap("_write_comm_buffer", write)
    else:
        wrap("_lay_out_comm_buffer", refuse)
