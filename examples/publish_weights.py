"""A trainer publishes its weights to an inference worker, once, and never copies them.

    python examples/publish_weights.py

The worker is in no process group. It maps the trainer's own memory, so it sees every later step.
"""

from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as mp

import symmem
from symmem.testing import assert_all_freed

STEPS = 3


def new_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def serve(trainer: Connection) -> None:
    with torch.device("meta"):
        model = new_model()
    model.load_state_dict(trainer.recv(), assign=True)
    while (batch := trainer.recv()) is not None:
        with torch.no_grad():
            trainer.send(model(torch.tensor(batch)).tolist())


def train() -> None:
    with symmem.use_mem_pool(symmem.MemPool(), capture=True):
        model = new_model()

    context = mp.get_context("spawn")
    worker, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    worker.send(model.state_dict())

    inputs = torch.randn(32, 16)
    for step in range(STEPS):
        # Nothing locks the weights, so the two take turns.
        model(inputs).sub(1).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
        model.zero_grad()
        worker.send(inputs.tolist())
        served = torch.tensor(worker.recv())
        torch.testing.assert_close(served, model(inputs).detach())
        print(f"step {step}: the worker's mean output is {served.mean():.3f}, as the trainer's is")
    worker.send(None)
    process.join()


if __name__ == "__main__":
    train()
    assert_all_freed()
    print("all freed")
