"""A rank is killed, stopped or interrupted at a random moment, from the first set-up on."""

import os
import random
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import symmem
from symmem.testing import RankError, run_ranks
from tests.support import kernel
from tests.support.ranks import launcher_store

FAULTS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT]
ANSWERS = (symmem.PeerLostError, symmem.PeerTimeoutError, symmem.StaleHandleError)


def work(rank, world, group):
    """Never ends by itself."""
    pool = symmem.MemPool()
    while True:
        with symmem.use_mem_pool(pool):
            tensor = symmem.full((100_000,), 1.0)
        handle = symmem.rendezvous(tensor)
        handle.put_signal((rank + 1) % world, channel=1)
        handle.wait_signal((rank - 1) % world, channel=1)
        assert symmem.ops.all_reduce(tensor).eq(world).all()
        handle.barrier()
        plain = torch.ones(100_000)
        dist.all_reduce(plain, group=group)
        assert plain.eq(world).all()
        sent, room = symmem.full((50_000,), 1.0 * rank), torch.empty(50_000)
        in_flight = [
            dist.irecv(room, (rank - 1) % world, group),
            dist.all_reduce(plain, group=group, async_op=True),
            dist.isend(sent, (rank + 1) % world, group),
        ]
        in_flight[1].get_future().wait()
        assert all(each.wait() for each in in_flight)
        assert plain.eq(world * world).all()
        assert room.eq((rank - 1) % world).all()
        del sent, in_flight
        symmem.rendezvous(symmem.zeros(50_000))
        del tensor
        symmem.collect()


def rank_main(rank, world, victim, fault, delay, timeout):
    store = launcher_store()
    symmem.init(timeout=timeout)
    store.set(f"pid {rank}", str(os.getpid()))
    group = dist.new_group(backend="symmem", timeout=timedelta(seconds=timeout))
    dist.barrier()

    start = time.monotonic()
    answer = None
    try:
        if rank == victim:
            threading.Timer(delay, os.kill, [os.getpid(), fault]).start()
        work(rank, world, group)
    except (KeyboardInterrupt, *ANSWERS) as error:
        answer = type(error).__name__
    seconds = time.monotonic() - start - delay

    survivors = [each for each in range(world) if each != victim]
    store.set(f"answered {rank}", "")
    if fault == signal.SIGSTOP and rank == survivors[0]:
        store.wait([f"answered {each}" for each in survivors])
        os.kill(int(store.get(f"pid {victim}")), signal.SIGCONT)
    living = survivors if fault == signal.SIGKILL else range(world)
    store.wait([f"answered {each}" for each in living])
    try:
        symmem.finalize()
    except symmem.PeerTimeoutError:  # This rank had yet to learn that the group is poisoned.
        symmem.finalize()
    assert (symmem.memory_stats().reserved_bytes, kernel.mappings()) == (0, 0)
    return answer, seconds, [int(store.get(f"pid {each}")) for each in range(world)]


def trial(seed, timeout):
    """Returns the fault's name, and each survivor's error with the seconds that it took."""
    generator = random.Random(seed)
    world = generator.randint(2, 4)
    victim, fault = generator.randrange(world), FAULTS[seed % len(FAULTS)]
    delay = 10 ** generator.uniform(-3.7, -0.7)
    try:
        results = dict(
            enumerate(
                run_ranks(
                    rank_main,
                    world,
                    world,
                    victim,
                    fault,
                    delay,
                    timeout,
                    strict=seed % 2,
                    timeout=30,
                )
            )
        )
    except RankError as error:
        if fault != signal.SIGKILL or error.failures != {victim: "was killed by SIGKILL"}:
            raise AssertionError(f"seed {seed}, {fault.name} for rank {victim}") from error
        results = error.results
    _, _, pids = next(iter(results.values()))
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
    return fault.name, [result[:2] for rank, result in results.items() if rank != victim]
