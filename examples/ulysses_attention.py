"""Staged attention that keeps each stage's buffers too long: found by held_after_last_use.

Ulysses attention trades sequence shards for head shards with an all-to-all, attends over the whole
sequence, and trades back. Doing so a few heads at a time (UPipe) divides the exchange buffers by
the number of stages, but only if a stage's buffers go when it has finished with them, and not when
the next stage overwrites their names.

    python examples/ulysses_attention.py [FOLDER]    # then: symmem view FOLDER/*.json
"""

import logging
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

import symmem
from symmem.testing import run_ranks

HEADS, TOKENS, HEAD_SIZE = 16, 512, 64


@dataclass
class Outcome:
    peak_bytes: int
    idle: list[symmem.IdleBuffer]
    #: The largest difference from attention on one rank.
    error: float


def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads_per_stage: int, fixed: bool
) -> torch.Tensor:
    """Takes and returns this rank's shard of the sequence, as [heads, tokens, head size]."""
    ranks = dist.get_world_size()
    heads, tokens, size = query.shape
    # Piece r of a buffer goes to, or comes from, rank r.
    pieces = (ranks, heads_per_stage // ranks, tokens, size)

    def whole_sequence(buffer: torch.Tensor) -> torch.Tensor:
        return buffer.transpose(0, 1).reshape(1, -1, ranks * tokens, size)

    result = torch.empty_like(query)
    for first in range(0, heads, heads_per_stage):
        stage = slice(first, first + heads_per_stage)
        with symmem.report_peak_memory(f"heads {first}-{stage.stop - 1}"):
            q = symmem.ops.all_to_all(symmem.empty(pieces), query[stage])
            k = symmem.ops.all_to_all(symmem.empty(pieces), key[stage])
            v = symmem.ops.all_to_all(symmem.empty(pieces), value[stage])
            attended = scaled_dot_product_attention(
                whole_sequence(q), whole_sequence(k), whole_sequence(v), is_causal=True
            )
            if fixed:
                for buffer in (q, k, v):
                    symmem.free(buffer)
            shards = attended.view(-1, ranks, tokens, size).transpose(0, 1).contiguous()
            out = symmem.ops.all_to_all(symmem.empty(pieces), shards)
            result[stage] = out.view(-1, tokens, size)
            if fixed:
                symmem.free(out)
    return result


def measure(rank: int, heads_per_stage: int, fixed: bool, path: str | None = None) -> Outcome:
    logging.getLogger("symmem.memory").setLevel(logging.WARNING)  # The phases are for the trace.
    torch.manual_seed(0)
    query, key, value = torch.randn(3, HEADS, TOKENS, HEAD_SIZE)

    def shard(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.chunk(dist.get_world_size(), dim=1)[rank].contiguous()

    expected = shard(scaled_dot_product_attention(query, key, value, is_causal=True))
    shards = shard(query), shard(key), shard(value)
    dist.barrier()
    with symmem.record() as trace:
        result = attention(*shards, heads_per_stage, fixed)
    if path:
        trace.save(path)
    error = (result - expected).abs().max().item()
    return Outcome(trace.peak_bytes, trace.held_after_last_use(), error)


if __name__ == "__main__":
    for name, heads, fixed in [("unchunked", HEADS, True), ("leaky", 2, False), ("fixed", 2, True)]:
        path = f"{sys.argv[1]}/{name}-{{rank}}.json" if sys.argv[1:] else None
        outcome = run_ranks(measure, 2, heads, fixed, path)[0]
        print(f"{name}: exchange buffers peak at {outcome.peak_bytes // 1024} KiB")
        worst_by_site = {buffer.site: buffer for buffer in reversed(outcome.idle)}
        print(*worst_by_site.values(), sep="\n", end="\n\n", flush=True)
