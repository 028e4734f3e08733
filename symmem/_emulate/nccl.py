"""``"nccl"`` is symmem's backend, under NCCL's name.

The tensors are really on the CPU, so torch gives them all to a group's backend for the CPU. That
is symmem's too, whatever the program asked for there.
"""

import contextlib
import copy
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .._base import _C
from .._base import compat as base
from .._base.arguments import tensors_in
from .._runtime import streams as checked
from .._runtime.groups import BACKEND, backend_names
from . import compat, patches, placement, streams, symmetric
from .card import CPU
from .patches import Function

_NAMES = ("nccl", BACKEND)
_VERSION = (2, 28, 9)
_TIMEOUT = timedelta(minutes=10)

_ours: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
#: Those that have no backend for the host's tensors, as far as the program knows.
_only_for_gpus: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
#: Those for which the program has asked for NCCL, and not for symmem's backend by its own name.
_as_nccl: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
#: The GPUs from which this rank has used each group, in order. NCCL has a communicator for each.
_gpus_used: weakref.WeakKeyDictionary[dist.ProcessGroup, list[int]] = weakref.WeakKeyDictionary()
#: These collectives work in place, on one run of memory.
_IN_PLACE = ("allreduce_", "broadcast_", "reduce_")
_BITWISE = ("BAND", "BOR", "BXOR")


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
            self._timeout = _TIMEOUT

    __new__ = patches.refusal(
        "a ProcessGroupNCCL that init_process_group or new_group did not make"
    )


def _add_nccls_members(kind: Any) -> None:
    """torch uses these on any backend that it takes for NCCL's."""

    def lack(_: object, name: str) -> None:
        raise AttributeError(str(patches.cannot(f"{name} of ProcessGroupNCCL")))

    compat.add_private_methods_of_nccl(kind)
    kind.uid = property(lambda backend: id(backend.membership))
    kind.__getattr__ = lack


def _new_group(usual: Function, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    given = patches.by_name(usual, args, kwargs)
    name, device = given["backend"], given.get("device_id")
    configuration = dist.BackendConfig(name)
    backends = configuration.get_device_backend_map()
    if backends.get("cuda") not in _NAMES and name != BACKEND:
        return usual(*args, **kwargs)
    ours = {"backend": dist.Backend(BACKEND), "backend_options": None, "device_id": None}
    group, store = usual(**given | ours)
    if isinstance(group, dist.ProcessGroup):
        compat.serve_cuda_too(group, name, str(configuration))
        _add_nccls_members(type(base.backend_of(group, CPU)))
        group.bound_device_id = device
        _ours.add(group)
        if backends.get("cuda") == "nccl" and name != BACKEND:
            _as_nccl.add(group)
        if "cpu" not in backends:
            _only_for_gpus.add(group)
    return group, store


def _split_group(usual: Function, parent: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    if parent in _ours:  # The options that the program gives are NCCL's.
        options = copy.copy(base.backend_of(parent, CPU).options)
        kwargs |= {"opts": options, "device_types": None}
    group = usual(parent, *args, **kwargs)
    for kind in (_ours, _only_for_gpus, _as_nccl):
        if group is not None and parent in kind:
            kind.add(group)
    return group


def _claim(group: dist.ProcessGroup, index: int) -> None:
    """Refuses two ranks on one GPU. The same number may mean another GPU to another process."""
    used = _gpus_used.setdefault(group, [])
    if index in used:
        return
    scope = [os.environ.get(name) for name in ("GROUP_RANK", "CUDA_VISIBLE_DEVICES")]
    key, rank = f"symmem/emulate/gpu/{scope}/{len(used)}/{index}", str(dist.get_rank())
    with contextlib.suppress(dist.DistError):  # The rank that served the store has gone.
        if (first := base.store_of(group).compare_set(key, "", rank).decode()) != rank:
            raise RuntimeError(
                f"Duplicate GPU detected: rank {first} and rank {rank} are both on cuda:{index}, "
                "which NCCL refuses. Call torch.cuda.set_device on each rank"
            )
    used.append(index)


def _check_as_nccl_does(name: str, group: dist.ProcessGroup, tensor: torch.Tensor) -> None:
    if name in _IN_PLACE and type(tensor) is torch.Tensor and tensor.layout is torch.strided:
        if tensor.dtype is torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
        with base.without_torch_dispatch():
            by_stride = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1])
        if not by_stride.is_contiguous():
            raise ValueError("Tensors must be contiguous")
    if not (label := placement.label_of(tensor)).is_guess:
        _claim(group, label.index)


def _refuse_bitwise(reduction: str) -> None:
    if reduction in _BITWISE:
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")


def check_functional(args: Any) -> None:
    """A functional collective names its reduction first and its group last."""
    reduction = args[1].upper() if len(args) > 2 and isinstance(args[1], str) else ""
    if reduction in _BITWISE and not any(map(placement.is_on_host, tensors_in(args))):
        given = args[-1]
        group = dist.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given
        if any(group in (each, each.group_name) for each in _as_nccl):
            _refuse_bitwise(reduction)


@contextlib.contextmanager
def calling(name: str, args: Any) -> Iterator[None]:
    """Is around an operator of c10d. One on the host's tensors is no work for a stream."""
    objects: list[Any] = [each for each in args if isinstance(each, torch.ScriptObject)]
    boxed, *reductions = objects
    on_host = "barrier" not in name and any(map(placement.is_on_host, tensors_in(args)))
    group, first = dist.ProcessGroup.unbox(boxed), next(tensors_in(args), None)
    if on_host and group in _only_for_gpus:
        raise RuntimeError("No backend type associated with device type cpu")
    if group in _as_nccl and not (on_host or first is None or "barrier" in name):
        for reduction in reductions:
            _refuse_bitwise(dist.ReduceOp.RedOpType(reduction.op()).name)
        _check_as_nccl_does(name, group, first)
    with symmetric.on_the_host() if on_host else streams.explaining_timeouts():
        yield


class _BarrierWork(dist.Work):
    """Passes for the work of a barrier, whose ``wait`` also holds up the host."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work = work

    def __getattribute__(self, name: str) -> Any:
        is_own = name in ("wait", "_work") or name.startswith("__")
        return super().__getattribute__(name) if is_own else getattr(self._work, name)

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        __tracebackhide__ = True
        is_done = self._work.wait(*args, **kwargs)
        checked.wait_for(checked.thread.stream, None)
        return is_done


def _barrier(usual: Function, *args: Any, **kwargs: Any) -> Any:
    """NCCL's barrier is work for the stream, which the host waits for. Gloo's knows no stream."""
    __tracebackhide__ = True
    given = patches.by_name(usual, args, kwargs)
    group = given.get("group") or dist.group.WORLD
    names_a_gpu = given.get("device_ids") or getattr(group, "bound_device_id", None)
    if not isinstance(group, dist.ProcessGroup):
        return usual(*args, **kwargs)
    if group not in _only_for_gpus and not (names_a_gpu and group in _ours):
        with symmetric.on_the_host():
            return usual(*args, **kwargs)
    work = usual(*args, **kwargs)
    if work is not None:
        return _BarrierWork(work)
    checked.wait_for(checked.thread.stream, None)
    return None


def _barrier_of_group(usual: Function, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    work = usual(group, *args, **kwargs)
    return _BarrierWork(work) if work is not None and group in _only_for_gpus else work


def install() -> None:
    _C.engine.use_ring_order()
    backend_names.update({*_NAMES, dist.Backend.UNDEFINED})
    usual_types = compat.find("device_types").__get__

    def device_types(group: dist.ProcessGroup) -> Any:
        return [torch.device("cuda")] if group in _only_for_gpus else usual_types(group)

    compat.replace("device_types", property(device_types))
    compat.replace("nccl_is_built", True)
    compat.replace("NcclBackend", ProcessGroupNCCL)
    for module in (dist, dist.distributed_c10d):
        vars(module)["ProcessGroupNCCL"] = ProcessGroupNCCL
    patches.export(dist.constants, default_pg_nccl_timeout=_TIMEOUT)
    patches.export(dist.distributed_c10d, default_pg_nccl_timeout=_TIMEOUT)
    patches.wrap(*compat.place_of("new_group"), _new_group, for_symmem=True)
    patches.export(base.look_up("torch.cuda.nccl"), version=lambda: _VERSION)
    patches.wrap(dist.ProcessGroup, "split_group", _split_group)
    patches.wrap(dist.ProcessGroup, "barrier", _barrier_of_group)
    vars(dist)["barrier"] = patches.wrap(dist.distributed_c10d, "barrier", _barrier)
