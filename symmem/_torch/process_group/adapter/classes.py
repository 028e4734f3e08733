"""The classes through which torch takes a backend written in Python.

A ``ProcessGroup`` subclass is called directly, and its Work objects reach the user as they are. It
replaces the whole group, so it cannot stand beside NCCL. From torch 2.14 a ``Backend`` subclass
can, behind torch's dispatcher, which passes on only a Work's ``wait`` and ``get_future``.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...._base import compat, devices
from ...._base.errors import BackendUnavailableError
from ..communicator import NAME, Communicator
from .methods import BackendMethods
from .work import Work

_BACKEND_HAS_SUBCLASSES = torch.__version__ >= (2, 14)  # type: ignore[operator]


def create(communicator: Communicator, options: Any, backends: dict[str, str]) -> "Group | Backend":
    """``backends`` has the backend that the group is to have on each device."""
    alone = backends == {"cpu": NAME}
    if backends and not alone and not _BACKEND_HAS_SUBCLASSES:
        raise BackendUnavailableError(
            f"without its native form, {NAME} can share a group with another backend from torch "
            f'2.14, but this is {torch.__version__}; use "{NAME}", and new_group(backend=...) for '
            "the other"
        )
    rank, size = communicator.rank, communicator.size
    if not _BACKEND_HAS_SUBCLASSES:
        return _GroupWithoutBackend(communicator, rank, size)
    backend = Backend(communicator, rank, size)
    if not alone:
        return backend
    group = Group(communicator, options.process_group.get_group_store(), rank, size)
    compat.set_default_backend(group, dist.ProcessGroup.BackendType.CUSTOM)
    compat.register_backend(group, devices.CPU, dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


class Backend(BackendMethods, compat.Backend):
    # torch reads these from the class, and its own properties would ask the class again.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    def __init__(self, communicator: Communicator, rank: int, size: int) -> None:
        compat.Backend.__init__(self, rank, size)
        self._communicator = communicator

    def allreduce_sparse(self, tensors: list[torch.Tensor], opts: Any) -> dist.Work:
        return self.allreduce(tensors, opts)


class Group(BackendMethods, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, communicator: Communicator, *arguments: Any) -> None:
        dist.ProcessGroup.__init__(self, *arguments)
        self._communicator = communicator


class _GroupWithoutBackend(Group):
    """Before torch 2.14. It answers for itself what a group would ask of its backends."""

    _name = _description = ""
    supports_splitting = supports_coalescing = False

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [devices.CPU]

    def _get_backend(self, device: torch.device) -> Any:
        return self if torch.device(device).type == "cpu" else compat.backend_of(self, device)


def _with_overloads(name: str, method: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    """torch's group also takes calls such as ``allreduce(tensor)``, which it expands for us."""
    arity = len(inspect.signature(method).parameters) - 1
    default = _WITHOUT_OVERLOADS.get(method.__name__)

    def call(self: Group, *args: Any, **keywords: Any) -> dist.Work:
        if len(args) == arity and not keywords and hasattr(args[-1], "asyncOp"):
            return method(self, *args)
        if len(args) == arity - 1 and keywords.keys() == {"opts"}:
            return method(self, *args, **keywords)
        if len(args) == arity - 1 and not keywords and default:
            return method(self, *args, default())
        work: dist.Work = getattr(dist.ProcessGroup, name)(self, *args, **keywords)
        return work

    return call


#: The options of the calls that torch, before 2.14, would not pass back to a subclass.
_WITHOUT_OVERLOADS: dict[str, Callable[[], object]] = {
    "all_gather_single": lambda: compat.AllgatherOptions(),
    "allgather_coalesced": lambda: compat.AllgatherOptions(),
    "reduce_scatter_single": dist.ReduceScatterOptions,
    "alltoall": dist.AllToAllOptions,
}

for _name, _method in vars(BackendMethods).items():
    if inspect.isfunction(_method) and "opts" in inspect.signature(_method).parameters:
        setattr(Group, _name, _with_overloads(_name, _method))

# torch.compile would otherwise trace these when DDP's C++ calls them, and crash.
compat.hide_from_compiler(
    *(
        method
        for owner in (BackendMethods, Backend, Group, _GroupWithoutBackend, Work)
        for method in vars(owner).values()
        if inspect.isfunction(method)
    )
)
