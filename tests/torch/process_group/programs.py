"""Seeded random torch.distributed calls, which any backend can run."""

import math
import random

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import symmem

INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ORDERED = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]

#: Everything that Gloo can reduce.
REDUCTIONS = [
    *((dtype, op) for dtype in [*INTEGERS, torch.bool] for op in ORDERED + BITWISE),
    *((dtype, op) for dtype in FLOATS for op in [*ORDERED, ReduceOp.AVG]),
    *((each, op) for each in (torch.cfloat, torch.cdouble) for op in (ReduceOp.SUM, ReduceOp.AVG)),
]
SHAPES = [(), (0,), (3, 0), (1,), (7,), (5, 3), (2, 3, 4), (1025,), (300, 257)]

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Case:
    """One call's terms, which are equal on all ranks, and this rank's tensors for it.

    With ``varied``, each tensor is symmetric, strided or plain as this rank's own dice fall.
    """

    def __init__(self, seed, group, *, varied, reduction=None):
        self.dice = random.Random(seed)
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.dtype, self.op = reduction or self.dice.choice(REDUCTIONS)
        self.shape = self.dice.choice(SHAPES)
        self.root = self.dice.randrange(self.size)
        self.at_root = self.rank == self.root
        self.async_op = self.dice.random() < 0.4
        self._values = torch.Generator().manual_seed(seed * 16 + self.rank)
        self._layouts = random.Random(seed * 16 + self.rank) if varied else None

    def new(self, shape=None):
        """Small whole numbers, whose sums and products are exact in any order."""
        shape = self.shape if shape is None else shape
        if self.dtype.is_complex:
            parts = torch.randint(-3, 4, (*shape, 2), generator=self._values)
            values = torch.view_as_complex(parts.double()).to(self.dtype)
        else:
            low, high = (0, 2) if self.dtype is torch.bool else (-3, 4)
            values = torch.randint(low, high, shape, generator=self._values).to(self.dtype)
        layout = self._layouts and self._layouts.choice(["plain", "symmetric", "strided"])
        if layout == "symmetric":
            return symmem.empty_like(values).copy_(values)
        if layout == "strided":
            return values.new_empty(*shape, 2)[..., 1].copy_(values)
        return values

    def each(self):
        return [self.new() for _ in range(self.size)]

    def rows(self):
        """A shape with at least one dimension, and the same for all ranks' shares together."""
        first, *rest = self.shape or (1,)
        return (first, *rest), (first * self.size, *rest)

    def call(self, function, *args, **keywords):
        work = function(*args, **keywords, group=self.group, async_op=self.async_op)
        if self.async_op:
            work.wait()


def all_reduce(case):
    case.call(dist.all_reduce, tensor := case.new(), case.op)
    return [tensor]


def all_reduce_coalesced(case):
    tensors = [case.new(), case.new((4,)), case.new((2, 2))]
    case.call(dist.all_reduce_coalesced, tensors, case.op)
    return tensors


def reduce(case):
    case.call(dist.reduce, tensor := case.new(), op=case.op, group_dst=case.root)
    return [tensor] if case.at_root else []


def broadcast(case):
    case.call(dist.broadcast, tensor := case.new(), group_src=case.root)
    return [tensor]


def all_gather(case):
    case.call(dist.all_gather, outs := case.each(), tensor := case.new())
    return [*outs, tensor]


def all_gather_one(case):
    share, whole = case.rows()
    case.call(all_gather_single, out := case.new(whole), tensor := case.new(share))
    return [out, tensor]


def all_gather_coalesced(case):
    outs = [[case.new(), case.new((3,))] for _ in range(case.size)]
    case.call(dist.all_gather_coalesced, outs, [case.new(), case.new((3,))])
    return [out for pair in outs for out in pair]


def gather(case):
    outs = case.each() if case.at_root else None
    case.call(dist.gather, case.new(), outs, group_dst=case.root)
    return outs or []


def scatter(case):
    tensors = case.each() if case.at_root else None
    case.call(dist.scatter, out := case.new(), tensors, group_src=case.root)
    return [out]


def reduce_scatter(case):
    case.call(dist.reduce_scatter, out := case.new(), case.each(), case.op)
    return [out]


def reduce_scatter_one(case):
    share, whole = case.rows()
    case.call(reduce_scatter_single, out := case.new(share), tensor := case.new(whole), case.op)
    return [out, tensor]


def singles_coalesced(case):
    share, whole = case.rows()
    gathered, reduced = [case.new(whole), case.new(whole)], [case.new(share), case.new(share)]
    with dist._coalescing_manager(case.group):
        for out in gathered:
            all_gather_single(out, case.new(share), case.group)
    with dist._coalescing_manager(case.group):
        for out in reduced:
            reduce_scatter_single(out, case.new(whole), case.op, case.group)
    return gathered + reduced


def all_to_all_even(case):
    _, whole = case.rows()
    case.call(dist.all_to_all_single, out := case.new(whole), tensor := case.new(whole))
    return [out, tensor]


def all_to_all_uneven(case):
    rows = [[case.dice.randrange(4) for _ in range(case.size)] for _ in range(case.size)]
    sent, wanted = rows[case.rank], [row[case.rank] for row in rows]
    out, tensor = case.new((sum(wanted), *case.shape)), case.new((sum(sent), *case.shape))
    case.call(dist.all_to_all_single, out, tensor, wanted, sent)
    return [out, tensor]


def ring(case):
    if case.size == 1:
        return []
    out, tensor, tag = case.new(), case.new(), case.dice.randrange(100)
    steps = [(dist.isend, tensor, 1), (dist.irecv, out, -1)]
    batch = [
        dist.P2POp(op, each, group=case.group, tag=tag, group_peer=(case.rank + step) % case.size)
        for op, each, step in steps
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return [out, tensor]


def objects(case):
    own = {"rank": case.rank, "text": "x" * math.prod(case.shape[:1]) * case.rank}
    gathered, sent, scattered = [None] * case.size, [own, case.rank], [None]
    at_root = [None] * case.size if case.at_root else None
    dist.all_gather_object(gathered, own, case.group)
    dist.broadcast_object_list(sent, group=case.group, group_src=case.root)
    dist.gather_object(own, at_root, group=case.group, group_dst=case.root)
    dist.scatter_object_list(scattered, gathered[::-1], group=case.group, group_src=case.root)
    case.call(dist.barrier)
    return [torch.tensor(list(repr([gathered, sent, at_root, scattered]).encode()))]


CALLS = [
    *(all_reduce, all_reduce_coalesced, reduce, broadcast, all_gather, all_gather_one),
    *(all_gather_coalesced, gather, scatter, reduce_scatter, reduce_scatter_one),
    *(singles_coalesced, all_to_all_even, all_to_all_uneven, ring, objects),
]

#: The calls in which Gloo takes no complex tensors.
_REAL_ONLY = (gather, reduce, reduce_scatter, reduce_scatter_one, singles_coalesced)


def compare_with_gloo(members, rounds):
    """Collective over the world. Returns how many calls agreed on this rank."""
    ours, gloo = dist.new_group(members), dist.new_group(members, backend="gloo")
    if dist.get_rank() not in members:
        return 0
    assert dist.get_backend(ours) == "symmem"
    plan = [(all_reduce, each) for each in REDUCTIONS] + [(call, None) for call in CALLS] * rounds
    for seed, (call, reduction) in enumerate(plan, start=1000 * len(members)):
        cases = [
            Case(seed, group, varied=group is ours, reduction=reduction) for group in (ours, gloo)
        ]
        for case in cases:
            if case.dtype.is_complex and call in _REAL_ONLY:
                case.dtype = torch.float32
        terms = f"{call.__name__}, seed {seed}, {case.dtype}{list(case.shape)}, {case.op}"
        for got, expected in zip(*map(call, cases), strict=True):
            if case.dtype is torch.bool and expected.dtype is torch.bool:
                expected = expected.view(torch.uint8) != 0  # Gloo's sums of bools exceed 1.
            # Only a mean is inexact: Gloo may multiply by a rounded reciprocal.
            inexact = case.op == ReduceOp.AVG and (got.is_floating_point() or got.is_complex())
            error = 2 * torch.finfo(got.dtype).eps if inexact else 0
            assert got.shape == expected.shape, terms
            assert torch.allclose(got, expected, rtol=error, atol=0), terms
    return len(plan)
