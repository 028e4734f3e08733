"""The ops of ``torch.ops.symm_mem`` have no gradients. torch would only warn, and give zeros."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...._api import gradients
from ...._base import _C, compat

#: The arguments that these ops really write, where their schemas say otherwise.
_WRITTEN = {
    "nvshmem_put": set(),
    "one_shot_all_reduce_copy": {"symm_buffer"},
    "one_shot_all_reduce_copy_out": {"symm_buffer", "out"},
}


def register(library: torch.library.Library, names: Iterable[str], key: str) -> None:
    for name in names:
        if hasattr(torch.ops.symm_mem, name):
            library.impl(name, _refusing(name), key)


def _refusing(name: str) -> Callable[..., Any]:
    operator, call = getattr(torch.ops.symm_mem, name).default, f"torch.ops.symm_mem.{name}"
    parameters = list(compat.parameters_of(operator))
    places = [parameters.index(each) for each in _WRITTEN.get(name, compat.written_by(operator))]

    def run(*arguments: Any, **keywords: Any) -> Any:
        with compat.below_autograd():
            results = operator(*arguments, **keywords)
        lists = (each if isinstance(each, list) else [each] for each in arguments)
        tensors = [each for given in lists for each in given if isinstance(each, Tensor)]
        for at in places:
            _C.bump_version(arguments[at])
        gradients.refuse_tangents(call, *tensors)
        if not gradients.are_needed(*tensors):
            return results
        inputs = [each for each in tensors if each.requires_grad]

        def refusing(result: Any) -> object:
            return (
                gradients.refusing_result(result, inputs, call)
                if _has_gradients(result)
                else result
            )

        # An op that returns what it writes makes no new tensor.
        results = results if compat.written_by(operator) else compat.tree_map(refusing, results)
        for at in places:
            # A staging buffer is no result. It must not keep the graph of every step alive.
            sources = [] if parameters[at] == "symm_buffer" else inputs
            if _has_gradients(arguments[at]):
                gradients.refuse_through(arguments[at], sources, call)
        return results

    compat.hide_from_compiler(run)
    return run


def _has_gradients(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
