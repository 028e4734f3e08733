"""The running back end, and the checks that must pass on all ranks before NVSHMEM is entered."""

import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..._base import _C, cuda
from ..._base.errors import BackendUnavailableError, InvalidArgumentError, SymmemError
from ..._bootstrap import consensus


@dataclass
class NvshmemBackend:
    """A process has at most one: NVSHMEM serves one device and one world.

    csrc/bindings uses ``early_checks``, ``stream``, ``has``, ``check_world`` and ``compile``.
    """

    index: int
    heap: _C.Heap
    session: _C.nvshmem.Session
    timeout: float
    early_checks: bool
    #: Whether NVSHMEM runs its collectives on NCCL.
    uses_nccl: bool
    #: The GPU's compute capability, such as 90 for sm_90.
    capability: int
    #: This is ``None`` in a world of one without torch.distributed.
    world: "weakref.ref[dist.ProcessGroup] | None"
    #: The PEs to which NVSHMEM would send atomics over a link that is not known to have them.
    without_atomics: frozenset[int]

    def stream(self) -> int:
        return cuda.current_stream(self.index)

    def has(self, tensor: torch.Tensor) -> bool:
        return cuda.is_on(tensor, self.index)

    def compile(self, name: str) -> tuple[bytes, int]:
        """Compiles a kernel of ``linked_kernels``, and returns its code and threads per block."""
        try:
            from . import linked_kernels
        except ImportError as error:
            raise BackendUnavailableError(
                "across the network, atomics and all_to_all_v need Triton, which links NVSHMEM's "
                f"device library: pip install 'symmem[triton]' ({error})"
            ) from None
        return linked_kernels.image(name, self.capability)

    def is_of_this_world(self) -> bool:
        current = dist.group.WORLD
        if self.world is None:
            return current is None
        return current is not None and self.world() is current

    def check_world(self) -> None:
        if not self.is_of_this_world():
            raise SymmemError(
                f"symmetric memory on {self.heap.device} belongs to an earlier world: "
                "drop its tensors and call symmem.finalize() first"
            )

    def check_may_wait(self, call: str) -> None:
        """Raises unless a call may now wait for the device, or for NVSHMEM's own barrier."""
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
        self.session.check_faults()  # This comes before any round, which peers may never join.
        try:
            if device is not None:
                self.check_device(device)
            self.check_world()
            self.check_may_wait(call)
        except SymmemError as error:
            consensus.refuse(group, call, error, self.timeout)

    def is_first_rendezvous(self, address: int, group: _C.Group) -> bool:
        """Whether a CUDA allocation is at ``address``, and has had no rendezvous in this group."""
        return _C.nvshmem.contains(self.heap, address) and not _C.nvshmem.has_joined(address, group)

    def prepare_to_end(self, world: _C.Group) -> bool:
        """Collective. Waits for the device, and says whether NVSHMEM can be ended now."""

        def drain() -> bytes:
            self.session.drain(self.timeout)
            return b"!" * would_hang_at_end(self.session, uses_nccl=self.uses_nccl)

        return not any(consensus.gather(world, "finalize", drain, self.timeout))


def would_hang_at_end(session: _C.nvshmem.Session, *, uses_nccl: bool) -> bool:
    """Destroying an NCCL communicator waits for every graph that has captured a call on it."""
    return uses_nccl and session.has_captured_collectives
