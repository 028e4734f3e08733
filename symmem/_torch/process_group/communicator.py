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
from .buffers import Buffers

NAME = BACKEND


class Communicator:
    """csrc/torch/backend/backend.hpp uses its public members too."""

    def __init__(
        self, store: dist.Store, rank: int, world_ranks: list[int], timeout: float
    ) -> None:
        """Collective."""
        origins.watch()
        self.rank = rank
        self.size = len(world_ranks)
        self.world_ranks = world_ranks
        self.buffers = Buffers(self.size)
        self.membership = context.groups.join_for_backend(
            dist.PrefixStore(NAME, store), rank, world_ranks, timeout
        )
        self.native = self.membership.engine

    def group(self) -> _C.Group:
        """Collective at the first use after ``symmem.finalize()``."""
        return self.membership.backend_group()

    @property
    def on_one_host(self) -> bool:
        """Ask after ``group``."""
        topology = self.membership.topology
        return topology is not None and topology.on_one_host

    def can_allocate(self, index: int) -> bool:
        """``index`` is a GPU's, or -1 for the CPU. Across hosts, nothing would be gained."""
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
        """Collective over ``ranks``, which are this group's."""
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
        """Leaves at once. What was in progress fails."""
        self.membership.end("the group has been aborted", CloseReason.ABORT)
        self.buffers.empty_cache()


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


# DDP rebuilds its buckets in the middle of a compiled function.
compat.hide_from_compiler(Communicator.can_allocate, Communicator.allocate)
