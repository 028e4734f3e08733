"""A phase that runs out of memory between two samples: found by report_peak_memory.

Each rank has the logits for its part of the vocabulary. Computing log-probabilities gathers all of
them, and then wants as much again. Samples of ``memory_stats`` before and after show nothing; the
phase reports its peak on the way out, and the error passes unchanged. The fix is to take a few
tokens at a time.

    python examples/log_probs_peak.py
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks

TOKENS, WIDTH, VOCABULARY = 512, 32, 4096
HEAP_LIMIT = "16 MiB"


@dataclass
class Outcome:
    #: ``active_bytes`` before and after the phase.
    samples: tuple[int, int]
    phase: symmem.PeakMemory
    out_of_memory: str | None
    #: The largest difference from log-probabilities on one rank.
    error: float | None


def log_probs(hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """``head`` has this rank's rows of the output embedding."""
    tokens = len(hidden)
    own_logits = torch.mm(head, hidden.T, out=symmem.empty(len(head), tokens))
    logits = symmem.ops.all_gather(symmem.empty(VOCABULARY, tokens), own_logits)
    normalised = torch.log_softmax(logits, 0, out=symmem.empty(VOCABULARY, tokens))
    return normalised[targets, torch.arange(tokens)]


def measure(rank: int, tokens_at_a_time: int) -> Outcome:
    symmem.init(heap_limit=HEAP_LIMIT)
    torch.manual_seed(0)
    hidden, embedding = torch.randn(TOKENS, WIDTH), torch.randn(VOCABULARY, WIDTH)
    targets = torch.randint(VOCABULARY, (TOKENS,))
    head = embedding.chunk(dist.get_world_size())[rank]
    expected = torch.log_softmax(hidden @ embedding.T, 1)[torch.arange(TOKENS), targets]

    out_of_memory = error = None
    before = symmem.memory_stats().active_bytes
    try:
        with symmem.report_peak_memory("log_probs") as phase:
            chunks = zip(
                hidden.split(tokens_at_a_time), targets.split(tokens_at_a_time), strict=True
            )
            result = torch.cat([log_probs(some, head, wanted) for some, wanted in chunks])
        error = (result - expected).abs().max().item()
    except torch.OutOfMemoryError as failure:
        out_of_memory = str(failure)
    return Outcome((before, symmem.memory_stats().active_bytes), phase, out_of_memory, error)


if __name__ == "__main__":
    for tokens in (TOKENS, 64):
        outcome = run_ranks(measure, 2, tokens)[0]
        print(f"{tokens} tokens at a time: the samples show {outcome.samples} bytes.")
        print(outcome.out_of_memory or "It fits.", end="\n\n", flush=True)
