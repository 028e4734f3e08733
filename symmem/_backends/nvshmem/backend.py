"""The running back end, and the checks that must pass on all ranks before NVSHMEM is entered."""

import threading
import weakref
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from ..._base import _C, cuda
from ..._base.errors import BackendUnavailableError, InvalidArgumentError, SymmemError
from ..._bootstrap import consensus

# NVSHMEM ends the process if it runs out of teams while it is making one, so we count the most
# that it could need: its predefined teams, two more inside each of ours, and copies for multicast.
_PREDEFINED_TEAMS = 12
_TEAM_AND_PARTS = 3
_MULTICAST_COPIES = 15


@dataclass
class NvshmemBackend:
    """A process has at most one: NVSHMEM serves one device and one world."""

    index: int
    heap: _C.Heap
    session: _C.nvshmem.Session
    workspace: torch.Tensor
    timeout: float
    #: NVSHMEM_MAX_TEAMS.
    teams: int
    #: ``None`` in a world of one without torch.distributed.
    world: "weakref.ref[dist.ProcessGroup] | None"
    #: Held while the workspace or a team is in use on the host.
    lock: threading.RLock = field(default_factory=threading.RLock)
    #: For each collective and team, the most bytes that it has moved outside a graph capture.
    warm: dict[tuple[str, int], int] = field(default_factory=dict)

    def stream(self) -> int:
        return cuda.current_stream(self.index)

    def check_world(self) -> None:
        current = dist.group.WORLD
        if (self.world is None) != (current is None) or (
            self.world and self.world() is not current
        ):
            raise SymmemError(
                f"symmetric memory on {self.heap.device} belongs to an earlier world: "
                "drop its tensors and call symmem.finalize() first"
            )

    def check_may_wait(self, call: str) -> None:
        """For a call that may wait for the device or for NVSHMEM's own barrier."""
        if self.session.capturing(self.stream()):
            raise SymmemError(
                f"{call} cannot be called while a CUDA graph is being captured; allocate and "
                "rendezvous first, and those tensors can be captured"
            )
        self.session.check_usable()

    def check_device(self, device: torch.device) -> None:
        index = cuda.current_device() if device.index is None else device.index
        if index != self.index:
            raise InvalidArgumentError(
                f"device is cuda:{index}, but symmem is running on cuda:{self.index}, and NVSHMEM "
                "serves one GPU in a process; call symmem.finalize() first"
            )

    def admit(self, group: _C.Group, call: str, device: torch.device | None = None) -> None:
        """If this rank may not make the collective ``call``, makes all ranks raise."""
        try:
            if device is not None:
                self.check_device(device)
            self.check_world()
            self.check_may_wait(call)
        except SymmemError as error:
            consensus.refuse(group, call, error, self.timeout)

    def before_rendezvous(self, address: int, group: _C.Group) -> None:
        """Collective at the first rendezvous of a CUDA allocation in a group."""
        if not self.contains(address) or _C.nvshmem.has_joined(address, group):
            return
        self.admit(group, "rendezvous")
        self.make_team(group)  # The multicast pointer belongs to the team.

    def contains(self, address: int) -> bool:
        """Whether an address is in one of this rank's active CUDA allocations."""
        return _C.nvshmem.contains(self.heap, address)

    def make_team(self, group: _C.Group) -> int | None:
        """Collective unless the team exists. ``None``, on all ranks, if there cannot be one."""
        session = self.session
        if session.limited or group.size == 1:
            return None
        if (team := session.team_of(group)) is not None:
            return team

        def propose() -> bytes:
            self.check_may_wait("a group's first collective")
            each = _TEAM_AND_PARTS + _MULTICAST_COPIES * session.has_multicast
            if _PREDEFINED_TEAMS + each * (session.teams_created + 2) > self.teams:
                return b""
            session.drain(self.timeout)
            return str(session.team_id()).encode()

        def create() -> None:
            if not session.create_team(group, int(proposals[0])):
                raise BackendUnavailableError("NVSHMEM could not create a team for the group")

        proposals = consensus.gather(group, "creating a team", propose, self.timeout)
        if not all(proposals):
            return None
        try:
            consensus.gather(group, "creating a team", create, self.timeout)
        except SymmemError:
            session.forget_team(group)  # The members must agree on whether there is one.
            raise
        return session.team_of(group)
