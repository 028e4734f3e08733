"""``"nccl"`` is symmem's backend, under NCCL's name.

The tensors are really on the CPU, so torch gives them all to a group's backend for the CPU. That
is symmem's too, whatever the program asked for there.
"""

import weakref
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import compat as base
from .._runtime.groups import BACKEND, backend_names
from . import compat, patches, placement
from .patches import Function

_NAMES = ("nccl", BACKEND)
_VERSION = (2, 28, 9)

#: The groups that have no backend for the host's tensors, as far as the program knows.
_only_for_gpus: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class _IsOurBackend(type):
    def __instancecheck__(cls, backend: object) -> bool:
        return hasattr(backend, "membership")


class ProcessGroupNCCL(metaclass=_IsOurBackend):
    """Its options tune NCCL's speed, so they are accepted and change nothing."""

    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    NCCLConfig = SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()
            self._timeout = timedelta(minutes=10)

    __new__ = patches.refusal(
        "a ProcessGroupNCCL that init_process_group or new_group did not make"
    )


def _new_group(usual: Function, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    given = compat.bound_arguments(usual, args, kwargs)
    name, device = given["backend"], given.get("device_id")
    configuration = dist.BackendConfig(name)
    backends = configuration.get_device_backend_map()
    if backends.get("cuda") not in _NAMES and name != BACKEND:
        return usual(*args, **kwargs)
    ours = {"backend": dist.Backend(BACKEND), "backend_options": None, "device_id": None}
    group, store = usual(**given | ours)
    if isinstance(group, dist.ProcessGroup):
        compat.serve_cuda_too(group, name, str(configuration))
        group.bound_device_id = device
        if "cpu" not in backends:
            _only_for_gpus.add(group)
    return group, store


def _split_group(usual: Function, parent: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    group = usual(parent, *args, **kwargs | {"opts": None, "device_types": None})
    if group is not None and parent in _only_for_gpus:
        _only_for_gpus.add(group)
    return group


def _split(usual: Function, *args: Any, **kwargs: Any) -> Any:
    """torch would copy the parent's options, which only those of its own backends allow."""
    given = compat.bound_arguments(usual, args, kwargs)
    return usual(**given | {"pg_options": ProcessGroupNCCL.Options()})


def check_operands(name: str, args: Any, tensors: list[Tensor]) -> None:
    """Refuses the host's tensors in an operator of c10d, if the group has only NCCL."""
    if any(map(placement.is_on_host, tensors)) and "barrier" not in name:
        boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
        if dist.ProcessGroup.unbox(boxed) in _only_for_gpus:
            raise RuntimeError("No backend type associated with device type cpu")


def install() -> None:
    backend_names.update({*_NAMES, dist.Backend.UNDEFINED})
    usual_types = compat.find("device_types").__get__

    def device_types(group: dist.ProcessGroup) -> Any:
        return [torch.device("cuda")] if group in _only_for_gpus else usual_types(group)

    compat.replace("device_types", property(device_types))
    compat.replace("nccl_is_built", True)
    compat.replace("NcclBackend", ProcessGroupNCCL)
    for module in (dist, dist.distributed_c10d):
        vars(module)["ProcessGroupNCCL"] = ProcessGroupNCCL
    patches.wrap(*compat.place_of("new_group"), _new_group, for_symmem=True)
    patches.export(base.look_up("torch.cuda.nccl"), version=lambda: _VERSION)
    patches.wrap(dist.ProcessGroup, "split_group", _split_group)
    vars(dist)["split_group"] = patches.wrap(dist.distributed_c10d, "split_group", _split)
