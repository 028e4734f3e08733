"""What the c10d backend asks of Python. The group's life is in _runtime/membership.py."""

import dataclasses
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import _C, compat
from ..._base.errors import InvalidArgumentError, PeerLostError, PeerTimeoutError
from ..._runtime import recovery
from ..._runtime.context import context
from ..._runtime.groups import BACKEND
from ..._runtime.membership import DESTROYED, BackendMembership
from . import origins, sparse
from .buffers import BufferPools
from .plans import Member, plan_reconfigure, plan_shrink


class Communicator:
    """One group of the backend. csrc/torch/backend/backend.hpp uses its public members too."""

    def __init__(self, store: dist.Store, rank: int, membership: BackendMembership) -> None:
        self._store = store
        self._used_uuids: set[int] = set()
        self._destroyed = False
        self._adopt(rank, membership)

    def _adopt(self, rank: int, membership: BackendMembership) -> None:
        self.rank = rank
        self.world_ranks = membership.world_ranks
        self.size = len(self.world_ranks)
        self.buffers = BufferPools(self.size)
        self.membership = membership
        self.native = membership.engine

    @staticmethod
    def create(
        store: dist.Store,
        rank: int,
        world_ranks: list[int],
        timeout: float,
        *,
        connect: bool = True,
    ) -> "Communicator":
        """Bootstraps the group, collectively. Without ``connect``, ``reconfigure`` does that."""
        origins.watch()
        store, groups = dist.PrefixStore(BACKEND, store), context.groups
        if connect:
            return Communicator(
                store, rank, groups.join_for_backend(store, rank, world_ranks, timeout)
            )
        why = "the group was made with enable_reconfigure=True; call dist._reconfigure first"
        return Communicator(store, rank, groups.unconnected(store, rank, world_ranks, timeout, why))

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
        return Communicator.create(store, ranks.index(self.rank), members, timeout)

    def shrink(self, excluded: list[int], abort: bool, timeout: float) -> "Communicator":
        """Makes a group of the other ranks, collectively over them. torch then destroys this."""
        plan = plan_shrink(self.membership, self.rank, excluded, timeout)
        try:
            membership = self._recover(plan, abort=abort)
        except (PeerLostError, PeerTimeoutError) as error:
            raise type(error)(
                f"{error}\nThe new group, whose numbers count here, was to have the old group's "
                f"ranks {plan.old_ranks} in that order."
            ) from None
        compat.expect_shrunk_group(BACKEND, membership.name)
        return Communicator(self._store, plan.rank, membership)

    def reconfigure_handle(self) -> str:
        return self._member().handle()

    def _member(self) -> Member:
        return Member(self.world_ranks[self.rank], self.membership.name, self.rank)

    def reconfigure(self, uuid: int, handles: list[str], ordered: bool, timeout: float) -> None:
        """Makes this the group of the handles' owners, collectively over them."""
        old, members = self.membership, [Member.of(each) for each in handles]
        plan = plan_reconfigure(
            old, self._member(), uuid, members if ordered else sorted(members), timeout
        )
        if uuid in self._used_uuids:
            used = InvalidArgumentError(f"uuid {uuid} was already used; pass a new one each time")
            plan = dataclasses.replace(plan, refusal=used)
        self._adopt(plan.rank, self._recover(plan, abort=True))
        self._used_uuids.add(uuid)
        context.groups.note_reconfigured(old, self.membership)

    def _recover(self, plan: recovery.Plan, *, abort: bool) -> BackendMembership:
        if self._destroyed:
            raise InvalidArgumentError(DESTROYED)
        self.buffers.empty_cache()
        return recovery.replace(self.membership, self._store, plan, None if abort else self.drain)

    def set_timeout(self, seconds: float) -> None:
        self.native.timeout = seconds

    def flush(self) -> None:
        self.native.flush()

    def drain(self) -> None:
        """Finishes the collectives that were started, unless they are stuck: those fail."""
        self.native.drain(InvalidArgumentError(f"{DESTROYED} before all ranks joined the call"))

    def shutdown(self) -> None:
        self._destroyed = True
        try:
            self.drain()
        finally:
            self.membership.end()
            self.buffers.empty_cache()

    def abort(self) -> None:
        """Leaves the group at once. Calls in progress fail."""
        self.membership.abort("the group has been aborted")
        self.buffers.empty_cache()


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


# DDP rebuilds its buckets in the middle of a compiled function.
compat.hide_from_compiler(Communicator.can_allocate, Communicator.allocate)
