"""CPU kernels for ``torch.ops.symm_mem``. Each function has the name of the op that it serves.

They refuse what torch's GPU kernels refuse, so that a program which passes here can run there.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...._base import _C, compat
from ...._base.errors import InvalidArgumentError
from . import all_to_all, gathers, no_gradients, one_sided, reductions, scaled_matmuls, traced_forms
from .op_call import OpCall

KERNELS = {
    kernel.__name__: kernel
    for module in (all_to_all, gathers, one_sided, reductions, scaled_matmuls)
    for kernel in module.KERNELS
}

# This list keeps each Library alive, since dropping one withdraws its kernels.
_libraries: list[torch.library.Library] = []


def register() -> None:
    library = torch.library.Library("symm_mem", "IMPL")
    _libraries.append(library)
    for name, kernel in KERNELS.items():
        if hasattr(torch.ops.symm_mem, name):
            library.impl(name, _opaque(kernel), "CPU")
    no_gradients.register(library, KERNELS, "AutogradCPU")
    traced_forms.register(library)
    traced_forms.keep_from_compilers(KERNELS)
    compat.wrap_symmetric_get(one_sided.get)


def _opaque(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a kernel's steps from autograd, which would find gradients that leave out the peers."""
    name = kernel.__name__
    parameters = list(compat.parameters_of(getattr(torch.ops.symm_mem, name).default))

    def run(*arguments: Any, **keywords: Any) -> Any:
        with compat.below_autograd(), torch.no_grad():
            _check_bounds(name, dict(zip(parameters, arguments, strict=False)) | keywords)
            return kernel(*arguments, **keywords)

    return run


def _check_bounds(op: str, given: dict[str, Any]) -> None:
    """Checks that tensors lie within their memory, since torch's operators trust their shapes."""
    try:
        for name, value in given.items():
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, torch.Tensor):
                    _C.bridge.check_bounds(each, name)
    except InvalidArgumentError as error:
        if "group_name" not in given:
            raise
        OpCall(op, given["group_name"]).refuse(str(error))
