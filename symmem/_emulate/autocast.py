"""``torch.autocast("cuda")`` casts by CUDA's rules, and only what is on a GPU.

The dispatcher takes every tensor for the CPU's. So autocast for the CPU is really on whenever
either kind is wanted, and its kernels are replaced by ones that look at the labels.
"""

import functools
import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from .._base import compat as base
from .._base.arguments import tensors_in
from . import compat, patches, placement
from .card import HOST
from .patches import Function

# These are the lists of torch's "CUDA Op-Specific Behavior". Its other operators run in float32.
_LOWER = {
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "einsum", "linear"),
    *("linalg_multi_dot", "linalg_vecdot", "matmul", "mm", "mv", "prelu"),
}
_LOWER_FAMILIES = ("conv", "_cell", "scaled_dot_product")
_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot", "vdot"),
}


class _Thread(threading.local):
    #: Whether the program has asked for autocast on the CPU.
    on_host = False


_thread = _Thread()
_is_enabled = torch.is_autocast_enabled


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and not placement.is_on_host(value)
    )


def _dtype_for(name: str, tensors: list[Tensor]) -> torch.dtype:
    if name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast; "
            "use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
        )
    is_lower = name in _LOWER or any(each in name for each in _LOWER_FAMILIES)
    if name in _WIDEST:
        is_lower = not any(each.dtype == torch.float32 for each in filter(_is_eligible, tensors))
    return torch.get_autocast_dtype("cuda") if is_lower else torch.float32


def _kernel(operator: Any, name: str, usual: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """``name`` is empty if CUDA has no rule for the operator, and ``usual`` if the CPU has none."""
    __tracebackhide__ = True
    tensors = list(tensors_in([*args, *kwargs.values()]))
    on_gpu = any(placement.label_of(each).index != HOST for each in tensors)
    if usual and _thread.on_host and not on_gpu:
        return usual.call_boxed(keys, *args, **kwargs)
    with compat.without_autocast(), base.without_torch_function():
        names_its_dtype = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
        if name and on_gpu and _is_enabled("cuda") and not names_its_dtype:
            dtype = _dtype_for(name, tensors)
            args, kwargs = base.tree_map(
                lambda each: each.to(dtype) if _is_eligible(each) else each, (args, kwargs)
            )
        return operator(*args, **kwargs)


@functools.cache  # Dropping a Library withdraws its kernels.
def _replace_kernels() -> torch.library.Library:
    library, has_kernel = torch.library.Library("aten", "IMPL"), compat.find("has_kernel")
    for qualified in compat.find("operator_names")():
        for_cpu, for_cuda = (has_kernel(qualified, f"Autocast{each}") for each in ("CPU", "CUDA"))
        if not (qualified.startswith("aten::") and (for_cpu or for_cuda)):
            continue
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        usual = torch.library.get_kernel(operator, "AutocastCPU") if for_cpu else None
        kernel = functools.partial(_kernel, operator, name if for_cuda else "", usual)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(operator, kernel, "AutocastCPU", with_keyset=True)
    return library


def _set(usual: Function, *args: Any) -> None:
    device_type, enabled = args[0] if len(args) == 2 else "cuda", args[-1]
    if enabled:
        _replace_kernels()
    if device_type == "cpu":
        _thread.on_host = enabled
    else:
        usual(device_type, enabled)
    usual("cpu", _thread.on_host or _is_enabled("cuda"))


def _get(usual: Function, device_type: str = "cuda") -> Any:
    return _thread.on_host if device_type == "cpu" else usual(device_type)


def install() -> None:
    patches.wrap(torch, "set_autocast_enabled", _set)
    patches.wrap(torch, "is_autocast_enabled", _get)
