"""The contract suite's random programs, with the holders that only CPU memory has.

Ranks fork children, send tensors to themselves and pass those on, call ``share_memory_()``, and
take views from torch's handles.
"""

import pickle
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import symmem
from symmem.testing import assert_all_freed
from tests.backends.contract.model import Program, Tracked
from tests.support.children import Child


@dataclass(eq=False)
class Holding:
    """Memory that a process holds other than through an active allocation."""

    tracked: Tracked
    #: The ranks whose blocks it keeps pending.
    owners: set[int]
    #: Whose process has it, or whose child.
    rank: int
    child: int | None
    #: In ``Program.references`` if it was inherited from there, and otherwise in ``received``.
    key: int


class HoldersProgram(Program):
    def __init__(self, *arguments):
        symmem.install()
        super().__init__(*arguments)
        self.holdings = []
        self.received = {}  # By a negative key: this rank's (tensor, whose counterpart it shows).
        self.children = {}  # By number: the rank that forked it, and there the Child.
        self.names = 0

    def more_steps(self):
        steps = {self.fork: 0.3, self.end_child: 0.3, self.let_go: 3, self.view_through_torch: 2}
        return steps | {self.share_memory: 1} | ({} if self.backend.collective else {self.send: 1})

    def settle(self):
        """Leaves no reference that the model does not know of, which a child would inherit."""

    def finish(self):
        self.references.clear()
        self.received.clear()
        self.pools.clear()
        assert_all_freed()  # It passes over the children.
        while self.children:
            self.end_child()
        super().finish()

    def fork(self):
        rank = self.random.randrange(self.world)
        if len(self.children) == 3:
            return
        self.names += 1
        inherited = [
            Holding(each, self.sharers(each, rank) | {rank}, rank, self.names, each.number)
            for each in self.tracked
            if each.references[rank]
        ]
        inherited += [
            Holding(each.tracked, each.owners, rank, self.names, each.key)
            for each in self.holdings
            if (each.rank, each.child) == (rank, None)
        ]
        self.holdings += inherited
        child = None
        if rank == self.rank:
            self.settle()
            child = Child(self)
        self.children[self.names] = rank, child

    def end_child(self):
        by_exec = self.random.random() < 0.3
        if not self.children:
            return
        number = self.random.choice(sorted(self.children))
        ended = [each for each in self.holdings if each.child == number]
        self.holdings = [each for each in self.holdings if each.child != number]
        _, child = self.children.pop(number)
        if child:
            for each in ended:
                self.check_holding(each, child)
            if by_exec:
                child.execute()
            child.kill()

    def send(self):
        """A rank sends itself a tensor of its own, a peer view, or one that it has received."""
        rank, draw = self.random.randrange(self.world), self.random.randrange(1 << 20)
        earlier = [each for each in self.holdings if (each.rank, each.child) == (rank, None)]
        chosen = self.pick(lambda each: each.references[rank] and each.count)
        if len(earlier) > 3 or chosen is None:
            return
        source = earlier[draw % len(earlier)] if earlier and draw % 3 == 0 else None
        group, owner = self.counterpart(chosen, rank, draw >> 2)
        if source:
            chosen, (owner,) = source.tracked, source.owners
        self.names += 1
        self.holdings.append(Holding(chosen, {owner}, rank, None, -self.names))
        if rank != self.rank:
            return
        if source:
            ((tensor, _),) = self.received[source.key]
        elif group is None:
            tensor = self.own_memory(chosen)
        else:
            peer = self.members[group].index(owner)
            tensor = self.handles[chosen.number, group].get_buffer(
                peer, [chosen.count], torch.int32
            )
        self.received[-self.names] = [(pickle.loads(ForkingPickler.dumps(tensor)), owner)]

    def counterpart(self, each, rank, draw):
        """A group in which ``rank`` has had its rendezvous, if any, and a rank that it reaches."""
        joined = [group for group in sorted(each.groups) if rank in self.members[group]]
        if not joined:
            return None, rank
        group = joined[draw % len(joined)]
        return group, self.members[group][(draw >> 4) % len(self.members[group])]

    def let_go(self):
        if not self.holdings:
            return
        holding = self.holdings.pop(self.random.randrange(len(self.holdings)))
        if holding.rank == self.rank:
            self.check_holding(holding, self.child_of(holding), drop=True)

    def view_through_torch(self):
        rank, draw = self.random.randrange(self.world), self.random.randrange(1 << 20)
        chosen = self.pick(lambda each: each.references[rank] and each.count)
        group, owner = self.counterpart(chosen, rank, draw) if chosen else (None, None)
        if group is None:
            return
        chosen.references[rank] += 1
        if rank == self.rank:
            name = (self.groups[group] or dist.group.WORLD).group_name
            handle = symm_mem.rendezvous(self.own_memory(chosen), name)
            view = handle.get_buffer(self.members[group].index(owner), [chosen.count], torch.int32)
            self.references[chosen.number].append((view, owner))

    def share_memory(self):
        chosen = self.pick(lambda each: all(each.references))
        for tensor, _ in self.references[chosen.number] if chosen else ():
            address = tensor.untyped_storage().data_ptr()
            assert tensor.share_memory_().untyped_storage().data_ptr() == address

    def child_of(self, holding):
        return holding.child and self.children[holding.child][1]

    def check_holding(self, holding, child, *, drop=False):
        arguments = holding.tracked, holding.key, drop
        child.ask(_check, *arguments) if child else _check(self, *arguments)

    def audit(self):
        for holding in self.holdings:
            if holding.rank == self.rank:
                self.check_holding(holding, self.child_of(holding))
        super().audit()

    def pending(self):
        held = {
            each.tracked.number
            for each in self.holdings
            if (self.backend.collective or self.rank in each.owners)
            and not each.tracked.references[self.rank]
        }
        return super().pending() | held


def _check(program, tracked, key, drop):
    held = program.received if key < 0 else program.references
    assert held[key]
    for tensor, owner in held[key]:
        program.check(tracked, tensor, owner)
    if drop:
        del held[key]
