"""Trains a small transformer with DistributedDataParallel, over shared memory.

    torchrun --standalone --nproc-per-node=2 examples/train.py
    torchrun --standalone --nproc-per-node=2 examples/train.py --backend gloo

The two runs print the same losses. The model learns to count: each token is one more than the last.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import symmem

VOCABULARY, WIDTH, LENGTH, BATCH = 32, 64, 16, 8


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True),
        nn.Linear(WIDTH, VOCABULARY),
    )


def train(steps: int) -> None:
    model = DistributedDataParallel(build_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = torch.Generator().manual_seed(dist.get_rank())
    # Any CPU tensor can take part in a collective. Peers read a symmetric one in place.
    mean_loss = symmem.zeros(())

    for step in range(1, steps + 1):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=data)
        loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % VOCABULARY)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        dist.all_reduce(mean_loss.copy_(loss.detach() / dist.get_world_size()))
        if dist.get_rank() == 0 and step % 5 == 0:
            print(f"step {step:3}  loss {mean_loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small transformer under torchrun.")
    parser.add_argument("--backend", default="symmem")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    train(options.steps)
    symmem.testing.assert_all_freed()
    if dist.get_rank() == 0:
        print("all symmetric memory was freed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
