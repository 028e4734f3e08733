"""A zero-bubble pipeline whose autograd hooks pin its gradients: found by assert_no_leaks.

Such a schedule splits backward in two. The input's gradient comes first, since the previous stage
waits for it; the weight's fills a bubble later. In between, a hook keeps the gradient that reached
the layer. The hook's closure refers to the autograd node that holds the hook, so unless the hook is
removed, nothing of that microbatch is released.

    python examples/pipeline_hooks.py
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

import symmem
from symmem.testing import LeakError, assert_no_leaks, run_ranks

STEPS, MICROBATCHES, TOKENS, WIDTH = 4, 2, 512, 128


@dataclass
class Outcome:
    peak_bytes: int
    leak_report: str | None
    #: The largest difference from the weight's gradient without a pipeline.
    error: float


def backward_input(
    output: torch.Tensor, input: torch.Tensor, gradient: torch.Tensor
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Returns the input's gradient, and what ``backward_weight`` needs."""
    assert output.grad_fn is not None
    deferred: dict[str, Any] = {"node": output.grad_fn}

    def keep_gradient(gradients: tuple[torch.Tensor, ...]) -> None:
        deferred["gradients"] = gradients

    deferred["hook"] = output.grad_fn.register_prehook(keep_gradient)
    return torch.autograd.grad(output, input, gradient, retain_graph=True)[0], deferred


def backward_weight(deferred: dict[str, Any], weight: torch.Tensor, fixed: bool) -> None:
    edge = GradientEdge(deferred["node"], 0)
    torch.autograd.backward([edge], deferred["gradients"], inputs=[weight])
    if fixed:
        hook: RemovableHandle = deferred["hook"]
        hook.remove()


def train_step(rank: int, weight: torch.Tensor, batch: torch.Tensor, fixed: bool) -> None:
    """Two stages of one layer each. The loss is half the sum of the squared outputs."""
    bubbles = []
    for microbatch in batch:
        activation = symmem.empty(TOKENS, WIDTH)
        gradient = symmem.empty(TOKENS, WIDTH)
        if rank == 0:
            input = microbatch.clone().requires_grad_()
            output = input @ weight
            symmem.ops.broadcast(activation.copy_(output.detach()), root=0)
            symmem.ops.broadcast(gradient, root=1)
            _, deferred = backward_input(output, input, gradient)
        else:
            input = symmem.ops.broadcast(activation, root=0).clone().requires_grad_()
            output = input @ weight
            upstream, deferred = backward_input(output, input, output.detach())
            symmem.ops.broadcast(gradient.copy_(upstream), root=1)
        bubbles.append(deferred)
    for deferred in bubbles:
        backward_weight(deferred, weight, fixed)


def measure(rank: int, fixed: bool) -> Outcome:
    torch.manual_seed(0)
    weights = [(torch.randn(WIDTH, WIDTH) / WIDTH).requires_grad_() for _ in range(2)]
    batches = torch.randn(STEPS, MICROBATCHES, TOKENS, WIDTH)

    report = None
    try:
        with assert_no_leaks(), symmem.report_peak_memory("fixed" if fixed else "leaky") as phase:
            for batch in batches:
                train_step(rank, weights[rank], batch, fixed)
    except LeakError as leak:
        report = str(leak)

    loss = (batches @ weights[0] @ weights[1]).square().sum() / 2
    expected, actual = torch.autograd.grad(loss, weights[rank])[0], weights[rank].grad
    assert actual is not None
    return Outcome(phase.peak_active_bytes, report, (actual - expected).abs().max().item())


if __name__ == "__main__":
    for fixed in (False, True):
        first_stage = run_ranks(measure, 2, fixed)[0]
        print(first_stage.leak_report or "No leaks.", end="\n\n", flush=True)
