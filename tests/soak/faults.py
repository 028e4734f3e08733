"""A rank is killed, stopped or interrupted at a random moment, from `init_process_group` on."""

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
from tests.support.ranks import launcher_store, pretend_host

FAULTS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT]
ANSWERS = (symmem.PeerLostError, symmem.PeerTimeoutError, symmem.StaleHandleError)


def exchange(rank, world, group, sent):
    """A synchronous collective, and then one in flight beside a ring of messages."""
    plain, room = torch.ones(100_000), torch.empty_like(sent)
    dist.all_reduce(plain, group=group)
    assert plain.eq(world).all()
    in_flight = [
        dist.irecv(room, (rank - 1) % world, group),
        dist.all_reduce(plain, group=group, async_op=True),
        dist.isend(sent, (rank + 1) % world, group),
    ]
    in_flight[1].get_future().wait()
    assert all(each.wait() for each in in_flight)
    assert plain.eq(world * world).all()
    assert room.eq((rank - 1) % world).all()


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
        exchange(rank, world, group, symmem.full((50_000,), 1.0 * rank))
        symmem.rendezvous(symmem.zeros(50_000))
        del tensor
        symmem.collect()


def wait_for_answers(store, rank, world, victim, fault):
    """Returns the ranks' process ids."""
    survivors = [each for each in range(world) if each != victim]
    store.set(f"answered {rank}", "")
    if fault == signal.SIGSTOP and rank == survivors[0]:
        store.wait([f"answered {each}" for each in survivors])
        os.kill(int(store.get(f"pid {victim}")), signal.SIGCONT)
    living = survivors if fault == signal.SIGKILL else range(world)
    store.wait([f"answered {each}" for each in living])
    return [int(store.get(f"pid {each}")) for each in range(world)]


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

    pids = wait_for_answers(store, rank, world, victim, fault)
    try:
        symmem.finalize()
    except symmem.PeerTimeoutError:  # This rank had yet to learn that the group is poisoned.
        symmem.finalize()
    assert (symmem.memory_stats().reserved_bytes, kernel.mappings()) == (0, 0)
    return answer, seconds, pids


def set_up_main(rank, hosts, victim, fault, delay, timeout):
    """Makes worlds and groups without end, and uses each a little."""
    pretend_host(hosts[rank])
    store, size = launcher_store(), len(hosts)
    store.set(f"pid {rank}", str(os.getpid()))
    store.wait([f"pid {each}" for each in range(size)])
    limit = timedelta(seconds=timeout)

    start = time.monotonic()
    try:
        if rank == victim:
            threading.Timer(delay, os.kill, [os.getpid(), fault]).start()
        dist.init_process_group("symmem", None, limit, size, rank, launcher_store())
        while True:
            group = dist.new_group(timeout=limit)
            exchange(rank, size, group, torch.full((50_000,), 1.0 * rank))
            dist.barrier(group)
            dist.destroy_process_group(group)
    except (KeyboardInterrupt, *ANSWERS) as error:
        answer = type(error).__name__
    seconds = time.monotonic() - start - delay
    return answer, seconds, wait_for_answers(store, rank, size, victim, fault)


def trial(seed, timeout):
    """Returns the fault's name, and each survivor's error with the seconds that it took."""
    generator = random.Random(seed)
    world = generator.randint(2, 4)
    victim, fault = generator.randrange(world), FAULTS[seed % len(FAULTS)]
    delay = 10 ** generator.uniform(-3.7, -0.7)
    terms = victim, fault, delay, timeout
    try:
        if seed // len(FAULTS) % 2:
            hosts = generator.choices("ab", k=world)
            returned = run_ranks(set_up_main, world, hosts, *terms, backend=None, timeout=30)
        else:
            returned = run_ranks(rank_main, world, world, *terms, strict=seed % 2, timeout=30)
        results = dict(enumerate(returned))
    except RankError as error:
        if fault != signal.SIGKILL or error.failures != {victim: "was killed by SIGKILL"}:
            raise AssertionError(f"seed {seed}, {fault.name} for rank {victim}") from error
        results = error.results
    _, _, pids = next(iter(results.values()))
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
    return fault.name, [result[:2] for rank, result in results.items() if rank != victim]
