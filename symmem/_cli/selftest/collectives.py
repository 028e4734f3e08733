"""Checks each collective against the reference library, NCCL or Gloo, and times both."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ... import ops
from ..._base import dtypes
from ..._base.units import format_bytes
from .trial import Timing, Trial

SMALLEST = 4096

_SECONDS_FOR_A_FIGURE = 0.05
_MOST_REPEATS = 50
_PEER_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# Later releases of torch have renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class _Comparison:
    name: str
    #: These take the output and the input. The reference library's takes its group too.
    ours: Callable[[torch.Tensor, torch.Tensor], object]
    peers: Callable[[torch.Tensor, torch.Tensor, dist.ProcessGroup | None], object]
    #: Given the number of ranks, this is the share of the larger operand that crosses a link.
    bus_factor: Callable[[int], float] = lambda ranks: (ranks - 1) / ranks
    #: Whether the output, or the input, has one piece where the other has one for each rank.
    small_output: bool = False
    small_input: bool = False


# The two that work in place use only the output.
_COLLECTIVES = [
    _Comparison(
        "all_reduce",
        lambda out, _: ops.all_reduce(out),
        lambda out, _, group: dist.all_reduce(out, group=group),
        lambda ranks: 2 * (ranks - 1) / ranks,
    ),
    _Comparison("all_gather", ops.all_gather, _all_gather, small_input=True),
    _Comparison(
        "reduce_scatter",
        ops.reduce_scatter,
        lambda out, given, group: _reduce_scatter(out, given, group=group),
        small_output=True,
    ),
    _Comparison(
        "all_to_all",
        ops.all_to_all,
        lambda out, given, group: dist.all_to_all_single(out, given, group=group),
    ),
    _Comparison(
        "broadcast",
        lambda out, _: ops.broadcast(out, dist.get_world_size() - 1),
        lambda out, _, group: dist.broadcast(out, dist.get_world_size() - 1, group),
        lambda ranks: 1,
    ),
]


def _sizes(largest: int) -> list[int]:
    sizes = [SMALLEST]
    while sizes[-1] < largest:
        sizes.append(min(16 * sizes[-1], largest))
    return sizes


def _seconds_of(trial: Trial, call: Callable[[], object]) -> float:
    """Times one call among many in a row, on the slowest rank. All ranks get the same figure."""

    def mean_of(repeats: int) -> float:
        trial.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        trial.target.synchronize()
        seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds)

    once = mean_of(1)
    repeats = min(int(_SECONDS_FOR_A_FIGURE / once), _MOST_REPEATS)
    return mean_of(repeats) if repeats > 1 else once


def _compare(trial: Trial, collective: _Comparison, piece: int, *, timed: bool) -> None:
    """Compares results. Unless ``timed``, the input is ordinary, so peers cannot reach it."""
    values = [
        trial.numbers(piece if small else piece * trial.ranks)
        for small in (collective.small_output, collective.small_input)
    ]
    out = trial.symmetric(values[0])
    given = trial.symmetric(values[1]) if timed else values[1].to(trial.target.plain_device)
    expected, peers_input = map(trial.for_peer, values)
    calls = [
        functools.partial(collective.ours, out, given),
        functools.partial(collective.peers, expected, peers_input, trial.peer_group),
    ]
    for call in calls:
        call()
        trial.barrier()  # Two libraries' kernels must not wait for peers at the same time.
    nbytes = max(out.nbytes, given.nbytes)
    what = f"{collective.name} of {format_bytes(nbytes)}, against {trial.peer}"
    trial.expect_equal(what, out, expected)
    if timed:
        ours, peers = (1e6 * _seconds_of(trial, call) for call in calls)
        moved = nbytes * collective.bus_factor(trial.ranks) / 1e3
        trial.timings.append(
            Timing(collective.name, nbytes, ours, moved / ours, peers, moved / peers)
        )


def equal_pieces(trial: Trial) -> None:
    for collective in _COLLECTIVES:
        for piece in (3, 10_007):
            _compare(trial, collective, piece, timed=False)
        for nbytes in _sizes(trial.largest):
            _compare(trial, collective, max(nbytes // 16 // trial.ranks, 1) * 4, timed=True)


def reductions(trial: Trial) -> None:
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        # Sums and products of these are exact, in whatever order a library takes the ranks.
        values = (trial.numbers(1001) % 2 * 2 - 1).to(dtype)
        for op in (*_PEER_OPS, "avg"):
            expected = trial.for_peer(values)
            dist.all_reduce(expected, _PEER_OPS.get(op, dist.ReduceOp.SUM), trial.peer_group)
            expected = expected.cpu()
            if op == "avg":  # Gloo has none.
                expected = (expected.double() / trial.ranks).to(dtype)
            what = f"all_reduce with {op!r} of {dtypes.name_of(dtype)}, against {trial.peer}"
            trial.expect_equal(what, ops.all_reduce(trial.symmetric(values), op), expected)


def uneven_pieces(trial: Trial) -> None:
    most, width = 4, 33
    splits = (trial.numbers(trial.ranks) % (most + 1)).long()
    incoming = trial.of_all_ranks(splits)[:, trial.rank]
    rows = trial.numbers(most * trial.ranks * width).view(-1, width)
    expected = trial.for_peer(torch.zeros_like(rows))
    dist.all_to_all_single(
        expected[: int(incoming.sum())],
        trial.for_peer(rows[: int(splits.sum())]),
        incoming.tolist(),
        splits.tolist(),
        trial.peer_group,
    )
    trial.barrier()
    out, given = trial.symmetric(torch.zeros_like(rows)), trial.symmetric(rows)
    received = ops.all_to_all_v(out, given, splits.to(trial.target.plain_device))
    trial.expect_equal(f"all_to_all_v's counts, against {trial.peer}", received, incoming)
    trial.expect_equal(f"all_to_all_v's rows, against {trial.peer}", out, expected)


def graph(trial: Trial) -> None:
    def step(tensor: torch.Tensor) -> torch.Tensor:
        return ops.all_reduce(tensor.mul_(2))

    tensor = trial.symmetric(trial.numbers(20_000))
    step(tensor)  # Across the network, a collective must run once before it is recorded.
    trial.barrier()
    replay = trial.target.record(step, tensor)
    for turn in range(3):
        values = trial.numbers(len(tensor))
        expected = 2 * trial.of_all_ranks(values).sum(0)
        tensor.copy_(values)
        replay()
        trial.expect_equal(f"replay {turn + 1}, against {trial.peer}", tensor, expected)
