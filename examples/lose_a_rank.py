"""Data-parallel training that loses a rank, goes on without it, and leaks nothing.

    python examples/lose_a_rank.py

torchrun ends all ranks when one dies, so this script is its own launcher. It starts three ranks,
of which one is killed in the middle of a step, and tells the others which one that was.
"""

import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import symmem

RANKS, STEPS, WIDTH, BATCH = 3, 40, 16, 32
VICTIM, FATAL_STEP = 0, 15


def run_steps(model: nn.Module, samples: torch.Tensor, step: torch.Tensor, doomed: bool) -> None:
    """Trains in the present default group, until the end or a failure."""
    # A step may have failed on some ranks only, so all take rank 0's count and parameters.
    dist.broadcast(step, 0)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    while step < STEPS:
        inputs = torch.randn(BATCH, WIDTH)
        loss = nn.functional.mse_loss(parallel(inputs), inputs.sum(1, keepdim=True))
        if doomed and step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        samples += BATCH
        step += 1
        if dist.get_rank() == 0 and step % 10 == 0:
            ranks = dist.get_world_size()
            print(f"step {step.item()} on {ranks} ranks: loss {loss.item():.3f}", flush=True)


def train(store: dist.Store) -> None:
    model, step = nn.Linear(WIDTH, 1), torch.tensor(0)
    samples = symmem.zeros(1, dtype=torch.int64)  # Any rank can read how many this one has seen.
    symmem.rendezvous(samples)
    try:
        run_steps(model, samples, step, doomed=dist.get_rank() == VICTIM)
    except RuntimeError:  # DDP passes symmem.PeerLostError on as a plain RuntimeError.
        lost = int(store.get("lost"))
    else:
        raise SystemExit("no rank was lost")

    dist.shrink_group([lost])  # The survivors are now the default group, numbered from 0.
    handle = symmem.rendezvous(samples)  # The tensor has kept its contents, but needs a new handle.
    if handle.rank == 0:
        print(f"lost rank {lost} after step {step.item()}", flush=True)
    run_steps(model, samples, step, doomed=False)

    handle.barrier()
    seen = [handle.get_buffer(peer, [1], torch.int64).item() for peer in range(handle.world_size)]
    if handle.rank == 0:
        print(f"the survivors have seen {seen} samples", flush=True)


def run_rank(rank: int, path: str) -> None:
    torch.manual_seed(rank)
    store = dist.FileStore(path)  # The ranks meet again through the store, so no rank may host it.
    dist.init_process_group("symmem", store=store, rank=rank, world_size=RANKS)
    train(store)
    symmem.testing.assert_all_freed()
    if dist.get_rank() == 0:
        print("all symmetric memory was freed")
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, fork = f"{folder}/store", multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, path)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        sentinels = [process.sentinel for process in ranks]
        ended = multiprocessing.connection.wait(sentinels)
        lost = next(rank for rank, sentinel in enumerate(sentinels) if sentinel in ended)
        dist.FileStore(path).set("lost", str(lost))
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks if process is not ranks[lost]))


if __name__ == "__main__":
    main()
