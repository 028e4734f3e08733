"""What the c10d backend asks of Python. The group's life is in _runtime/membership.py."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import _C, compat
from ..._base.errors import InvalidArgumentError
from ..._runtime.context import context
from ..._runtime.groups import BACKEND
from ..._runtime.membership import DESTROYED, CloseReason
from . import origins, sparse
from .buffers import BufferPools


class Communicator:
    """One group of the backend. csrc/torch/backend/backend.hpp uses its public members too."""

    def __init__(
        self, store: dist.Store, rank: int, world_ranks: list[int], timeout: float
    ) -> None:
        """Bootstraps the group, which is collective."""
        origins.watch()
        self.rank = rank
        self.size = len(world_ranks)
        self.world_ranks = world_ranks
        self.buffers = BufferPools(self.size)
        self.membership = context.groups.join_for_backend(
            dist.PrefixStore(BACKEND, store), rank, world_ranks, timeout
        )
        self.native = self.membership.engine

    def group(self) -> _C.Group:
        """Returns the native group. The first call after ``symmem.finalize()`` is collective."""
        return self.membership.backend_group()

    @property
    def on_one_host(self) -> bool:
        """Whether all ranks share memory. Call ``group`` first, which connects them."""
        topology = self.membership.topology
        return topology is not None and topology.on_one_host

    def can_allocate(self, index: int) -> bool:
        """Whether buffers can be symmetric, which helps only on one host. Index -1 is the CPU."""
        self.group()
        return self.on_one_host and self.buffers.are_possible(_device(index))

    def allocate(self, count: int, dtype: str, index: int) -> Tensor:
        return self.buffers.allocate(count, getattr(torch, dtype), _device(index))

    def all_reduce_sparse(self, tensor: Tensor, summing: bool, timeout: float) -> _C.engine.Work:
        """A timeout that is not positive means the group's."""
        timeout = timeout if timeout > 0 else self.native.timeout
        task = partial(sparse.all_reduce, self.native, self.size, tensor, summing, timeout)
        return self.native.submit("all_reduce", task, timeout)

    def split(self, store: dist.Store, ranks: list[int], timeout: float) -> "Communicator | None":
        """Makes a subgroup, collectively over ``ranks``, which are ranks in this group."""
        if self.rank not in ranks:
            return None
        members = [self.world_ranks[rank] for rank in ranks]
        return Communicator(store, ranks.index(self.rank), members, timeout)

    def set_timeout(self, seconds: float) -> None:
        self.native.timeout = seconds

    def flush(self) -> None:
        self.native.flush()

    def drain(self) -> None:
        """Finishes the collectives that were started, unless they are stuck: those fail."""
        self.native.drain(InvalidArgumentError(f"{DESTROYED} before all ranks joined the call"))

    def shutdown(self) -> None:
        try:
            self.drain()
        finally:
            self.membership.end()
            self.buffers.empty_cache()

    def abort(self) -> None:
        """Leaves the group at once. Calls in progress fail."""
        self.membership.end("the group has been aborted", CloseReason.ABORT)
        self.buffers.empty_cache()


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


# DDP rebuilds its buckets in the middle of a compiled function.
compat.hide_from_compiler(Communicator.can_allocate, Communicator.allocate)
