"""``torch.compile`` runs its functions uncompiled, and gives them what Inductor would.

Inductor would write kernels for a GPU, and its code would reach memory past every check.
"""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._api.tensors import is_symm_mem_tensor
from .._base import compat as base
from .._base import imports
from . import compat, patches, whole_graphs
from .patches import Function

#: Inductor puts the leading operands of these operators of ``symm_mem`` into symmetric memory.
#: Each has a letter, which says whether the operator only reads it or also writes it.
_PLACED = {
    "one_shot_all_reduce": "r",
    "one_shot_all_reduce_out": "r",
    "one_shot_all_reduce_copy": "w",
    "one_shot_all_reduce_copy_out": "w",
    "two_shot_all_reduce_": "w",
    "two_shot_all_reduce_out": "r",
    "multimem_all_reduce_": "w",
    "multimem_one_shot_all_reduce": "r",
    "multimem_one_shot_all_reduce_out": "r",
    "multimem_one_shot_reduce_out": "r",
    "reduce_scatter_out": "r",
    "all_to_all_vdev": "rw",
    "all_to_all_vdev_2d": "rw",
    "all_to_all_vdev_2d_offset": "rw",
    "tile_reduce": "rw",
    "multi_root_tile_reduce": "rw",
}

#: These are called when this process first asks for compiled code.
on_first_use: list[Callable[[], None]] = []


def with_symmetric_operands(name: str, args: Any, run: Callable[[Any], Any]) -> Any:
    """Runs an operator of ``symm_mem``. In a compiled function it takes ordinary tensors too."""
    __tracebackhide__ = True
    uses = _PLACED.get(name)
    if not (uses and compat.inductor_would_compile_the_caller()):
        return run(args)
    placed = [_symmetric(each) for each in args[: len(uses)]]
    result = run((*placed, *args[len(uses) :]))
    for given, copy, use in zip(args, placed, uses, strict=False):
        if use == "w" and copy is not given:
            given.copy_(copy)
    return args[0] if result is placed[0] else result


def _symmetric(operand: Tensor | list[Tensor]) -> Any:
    if isinstance(operand, list):
        return [_symmetric(each) for each in operand]
    if is_symm_mem_tensor(operand):
        return operand
    empty = base.look_up(f"{compat.SYMMETRIC_MEMORY}.empty")
    return empty(operand.shape, dtype=operand.dtype, device=operand.device).copy_(operand)


def _compile(usual: Function, *args: Any, **kwargs: Any) -> Any:
    _check_back_end(kwargs.get("backend"))
    _say_that_nothing_is_compiled()
    if compat.torch_compiles_for_itself():
        if args and not base.a_mode_traces() and (plain := _in_place_of_operator(args[0])):
            return plain
        kwargs["fullgraph"] = False
    return usual(*args, **kwargs)


def _in_place_of_operator(function: Function) -> Any:
    """Untraced, a higher-order operator gives no gradient to what its functions close over."""
    if function.__name__ == compat.COND:
        return lambda holds, if_true, if_false, given: (if_true if holds else if_false)(*given)
    if function.__name__ == compat.FLEX_ATTENTION:
        return compat.dense_attention()
    if function.__module__.startswith(compat.HIGHER_ORDER) and torch.is_grad_enabled():
        name = function.__module__.removeprefix(compat.HIGHER_ORDER)
        raise patches.cannot(f"the gradients of {name}", "call it under torch.no_grad()")
    return None


def _set_stance(usual: Function, stance: str = "default", **options: Any) -> Any:
    """Every stance is the eager one. torch's test classes ask for the default before each test."""
    _check_back_end(options.pop("force_backend", None))
    return usual("force_eager", **options)


def _choose_callback(usual: Function, callback: object) -> object:
    """Dynamo asks this at each call of a compiled function."""
    if compat.needs_a_whole_graph(callback) and os.environ.get("TORCH_COMPILE_DISABLE") != "1":
        return whole_graphs.checking(callback)
    return usual(callback)


def _patch_dynamo() -> None:
    torch.compiler.set_stance("force_eager")
    patches.wrap(*base.place_of("choose_callback"), _choose_callback, for_symmem=True)
    whole_graphs.install()


def _check_back_end(backend: object) -> None:
    if backend and not _is_torchs(backend):
        name = getattr(backend, "__name__", backend)
        raise patches.cannot(f"torch.compile with the back end {name}, which would never be called")


def _is_torchs(backend: object) -> bool:
    """torch's own back ends keep a function's meaning. Another may be there to change it."""
    if isinstance(backend, str):
        backend = compat.find("compiler_back_end")(backend)
    while isinstance(backend, functools.partial):
        backend = backend.func
    return str(backend.__module__).startswith("torch.")


@functools.cache
def _say_that_nothing_is_compiled() -> None:
    for callback in on_first_use:
        callback()
    warnings.warn("under symmem emulate, torch.compile runs its functions uncompiled", stacklevel=4)


def install() -> None:
    patches.wrap(torch, "compile", _compile)
    imports.after_import(base.PATHS["dynamo"], _patch_dynamo)
    patches.wrap(torch.compiler, "set_stance", _set_stance)
    no_code = patches.refusal("the code that Inductor writes for a GPU")
    imports.after_import(compat.INDUCTOR_UTILS, lambda: compat.replace("inductors_code", no_code))
