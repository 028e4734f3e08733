"""Random programs, run on real ranks and checked against a model of the ownership rules.

Every rank draws the same script from the seed and keeps the same model of all ranks, but carries
out only its own steps. Each tensor is filled with a number of its own, so that a view of a later
tenant, or of returned pages, shows up as a wrong value.

Ranks differ as far as the rules allow. Where allocation is local, each makes extra tensors of its
own. In a collective on the CPU, each passes a different tensor, which must make nobody a sharer.
"""

import contextlib
import gc
import random
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import assert_all_freed

SIZES = [0, 1, 100, 1024, 5000, 70_000]
COLLECTIVES = ["all_gather", "all_reduce", "broadcast"]


@dataclass
class Tracked:
    number: int
    count: int
    #: How many references each rank holds.
    references: list[int]
    #: Indexes of the groups in which it has been rendezvoused.
    groups: set[int] = field(default_factory=set)

    def value(self, rank):
        return self.number * 16 + rank


class Program:
    def __init__(self, backend, seed, rank):
        self.backend, self.rank, self.world = backend, rank, dist.get_world_size()
        self.random = random.Random(seed)
        self.members = [list(range(self.world))]
        if self.world > 2:
            self.members += [[0, 1], list(range(1, self.world))]
        self.groups = [None, *map(dist.new_group, self.members[1:])]
        self.pools = [symmem.MemPool(backend.device) for _ in range(2)]
        self.tracked = []
        self.made = 0
        self.references = {}  # By number: this rank's (tensor, whose counterpart it shows).
        self.handles = {}  # By number and group.

    def run(self, steps):
        weights = {self.allocate: 4, self.rendezvous: 4, self.view: 4, self.drop: 12 * self.world}
        weights |= {self.allocate_alone: 2, self.collective: 3, self.pool: 1, self.audit: 1}
        weights |= self.more_steps()
        for _ in range(steps):
            self.step(weights)
            active = [each for each in self.tracked if each.references[self.rank]]
            assert symmem.num_active_allocations() == len(active)
            assert symmem.memory_stats().active_bytes == sum(4 * each.count for each in active)
        self.audit()
        self.finish()

    def more_steps(self):
        return {}

    def finish(self):
        self.references.clear()
        self.pools.clear()
        assert_all_freed()
        stats = symmem.memory_stats()
        assert stats.reserved_bytes == stats.internal_bytes

    def step(self, weights):
        self.random.choices(list(weights), list(weights.values()))[0]()

    def pick(self, wanted):
        candidates = [each for each in self.tracked if wanted(each)]
        return self.random.choice(candidates) if candidates else None

    def allocate(self, ranks=None):
        ranks = range(self.world) if ranks is None else ranks
        self.made += 1
        references = [int(rank in ranks) for rank in range(self.world)]
        new = Tracked(self.made, self.random.choice(SIZES), references)
        pool = self.random.choice([None, *self.pools])
        self.tracked.append(new)
        self.references[new.number] = []
        if self.rank in ranks:
            with symmem.use_mem_pool(pool) if pool else contextlib.nullcontext():
                tensor = symmem.full(
                    new.count, new.value(self.rank), dtype=torch.int32, device=self.backend.device
                )
            self.backend.synchronize()
            self.references[new.number].append((tensor, self.rank))
        if self.random.random() < 0.5 and all(references):
            self.rendezvous(new)

    def allocate_alone(self):
        """Gives one rank a history of allocations that the others lack."""
        if not self.backend.collective:
            self.allocate([self.random.randrange(self.world)])

    def collective(self):
        """Each member passes a part of a tensor of its own choice, or one of two temporaries."""
        if self.backend.device != "cpu":
            return
        index, name = self.random.randrange(len(self.groups)), self.random.choice(COLLECTIVES)
        members, group = self.members[index], self.groups[index]
        count, root = self.random.choice(SIZES[1:4]), self.random.randrange(len(members))
        chosen = [
            self.pick(lambda each, rank=rank: each.count >= count and each.references[rank])
            for rank in members
        ]
        if not all(chosen):
            return
        starts = [self.random.randint(0, each.count - count) for each in chosen]
        sides = [self.random.randrange(2) for _ in members]
        temporaries = [symmem.empty(count, dtype=torch.int32) for _ in range(2)]
        if self.rank not in members:
            return
        at = members.index(self.rank)
        values = [each.value(rank) for each, rank in zip(chosen, members, strict=True)]
        # Peers may be checking the tracked tensor at any moment, so it is only read.
        source = self.own_memory(chosen[at])[starts[at] : starts[at] + count]
        target = temporaries[sides[at]]
        if name == "all_gather":
            out = symmem.ops.all_gather(source.new_empty(len(members), count), source, group)
            assert out.eq(torch.tensor(values)[:, None]).all()
        elif name == "broadcast":
            out = symmem.ops.broadcast(source if at == root else target, root, group)
            assert out.eq(values[root]).all()
        else:
            assert symmem.ops.all_reduce(target.copy_(source), "sum", group).eq(sum(values)).all()

    def own_memory(self, each):
        """This rank's whole tensor, whichever views of it or of its counterparts are left."""
        tensor, owner = self.references[each.number][0]
        if owner == self.rank:
            return tensor.as_strided([each.count], [1], 0)
        handle = next(filter(None, (self.handles.get((each.number, g)) for g in each.groups)))
        return handle.get_buffer(handle.rank, [each.count], torch.int32)

    def rendezvous(self, chosen=None):
        index = self.random.randrange(len(self.groups))
        # Before its first rendezvous, every reference is to the rank's own memory.
        chosen = chosen or self.pick(lambda each: not each.groups and all(each.references))
        if chosen is None:
            return
        for group in sorted({index, self.random.choice([index, 0])}):
            chosen.groups.add(group)
            if self.rank in self.members[group]:
                tensor, _ = self.references[chosen.number][0]
                handle = symmem.rendezvous(tensor, self.groups[group])
                assert handle.world_size == len(self.members[group])
                assert not handle.get_signal_pad(handle.rank).view(torch.int32).any()
                self.handles[chosen.number, group] = handle

    def view(self):
        rank, draw = self.random.randrange(self.world), self.random.randrange(1 << 20)
        chosen = self.pick(lambda each: each.references[rank])
        if chosen is None:
            return
        chosen.references[rank] += 1
        if rank != self.rank:
            return
        held = self.references[chosen.number]
        joined = [group for group in sorted(chosen.groups) if rank in self.members[group]]
        if joined and draw % 3:
            group = joined[draw % len(joined)]
            peer = (draw >> 4) % len(self.members[group])
            handle = self.handles[chosen.number, group]
            if handle.buffer_ptrs[peer]:
                view = handle.get_buffer(peer, [chosen.count], torch.int32)
                held.append((view, self.members[group][peer]))
                return
        held.append((held[0][0][chosen.count // 2 :], held[0][1]))

    def drop(self):
        rank, draw = self.random.randrange(self.world), self.random.randrange(1 << 20)
        # Some live long enough to see many tenants come and go.
        chosen = self.pick(
            lambda each: each.references[rank] and (each.number % 4 or draw % 16 == 0)
        )
        if chosen is None or len(self.tracked) < 4:
            return
        chosen.references[rank] -= 1
        if rank == self.rank:
            held = self.references[chosen.number]
            cycle = [held.pop(draw % len(held))]
            self.check(chosen, *cycle[0])
            if draw % 7 == 0:
                with paused_collector():
                    garbage = [cycle.pop()]
                    garbage.append(garbage)
                    del garbage
                    gc.collect(0)
            cycle.clear()
            self.check_handles(chosen)
        if not any(chosen.references):
            self.tracked.remove(chosen)

    def pool(self):
        index, rank = self.random.randrange(2), self.random.randrange(self.world + 1)
        if rank == self.world:
            self.pools[index] = symmem.MemPool(self.backend.device)
        elif rank == self.rank:
            self.pools[index].empty_cache()

    def audit(self):
        symmem.collect()
        assert symmem.memory_stats().pending_allocations == len(self.pending())
        for each in self.tracked:
            for reference in self.references[each.number]:
                self.check(each, *reference)
        dist.barrier()

    def pending(self):
        """The numbers of the tensors that must be pending on this rank."""
        return {
            each.number
            for each in self.tracked
            if not each.references[self.rank]
            and any(each.references[peer] for peer in self.sharers(each, self.rank))
        }

    def sharers(self, each, rank):
        groups = [0] if self.backend.collective else each.groups
        return {
            peer for group in groups if rank in self.members[group] for peer in self.members[group]
        }

    def check(self, each, tensor, owner):
        assert tensor.eq(each.value(owner)).all(), f"tensor {each.number} of rank {owner} changed"

    def check_handles(self, each):
        for group in each.groups:
            if handle := self.handles.get((each.number, group)):
                assert handle.is_valid == bool(each.references[self.rank])
                if not handle.is_valid:
                    with pytest.raises(symmem.StaleHandleError):
                        handle.get_buffer(0, [0], torch.int32)


@contextlib.contextmanager
def paused_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
