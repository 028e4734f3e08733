"""How costs grow: with the number of live tensors, with a wait, and with the number of ranks."""

import argparse
import collections
import ctypes
import gc
import os
import random
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import symmem
from symmem import _C
from symmem._bootstrap.store_exchange import StoreExchange
from symmem.testing import run_ranks

BATCH = 500
LEDGER_ENTRY = 32
PROCESSES = 16


def malloc_bytes() -> int:
    class Info(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    words = mallinfo().words
    return int(words[4] + words[7])  # In use by mmap and in the arenas.


def with_live_tensors(rank: int, count: int, among: int, shared: bool) -> dict[str, float]:
    """Microseconds for each operation, on tensors picked from ``among`` of ``count`` live ones.

    Without ``shared`` they are torch's own, with no data, which shows what is not symmem's doing.
    """
    empty: Any = symmem.empty if shared else torch.empty
    look_up: Any = symmem.rendezvous if shared else torch.Tensor.untyped_storage
    size = 1024 if shared else 0
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-rank]})
    gc.disable()
    symmem.rendezvous(symmem.empty(1))
    before = malloc_bytes()
    live: list[Any] = [empty(size) for _ in range(count)]
    collections.deque(map(look_up, live), 0)
    figures = {"bytes": (malloc_bytes() - before) / count + LEDGER_ENTRY * shared}

    generator = random.Random(0)
    samples = collections.defaultdict(list)

    def timed(name: str, action: Callable[[], object]) -> None:
        start = time.perf_counter()
        action()
        samples[name].append((time.perf_counter() - start) / BATCH * 1e6)

    for _ in range(40):
        places = generator.sample(range(among), BATCH)
        picked = [live[place] for place in places]
        timed("lookup", lambda: collections.deque(map(look_up, picked), 0))  # noqa: B023
        for place in places:
            live[place] = None
        # In turn, so that each rank is the first to release in every sample, or the last.
        for turn in range(2):
            if turn == rank:
                timed("release", picked.clear)
            symmem.collect()
        timed("allocation", lambda: picked.extend(map(empty, [size] * BATCH)))  # noqa: B023
        for place in places:
            live[place] = picked.pop()
            look_up(live[place])
    return figures | {name: statistics.median(times) for name, times in samples.items()}


def forking(rank: int, count: int, shared: bool) -> float:
    """Milliseconds from a fork until the child has exited, with ``count`` live tensors."""
    live = [symmem.empty(1024) if shared else torch.empty(0) for _ in range(count)]
    if shared:
        collections.deque(map(symmem.rendezvous, live), 0)
    times = []
    for _ in range(9 if rank == 0 else 0):
        start = time.perf_counter()
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        times.append((time.perf_counter() - start) * 1e3)
    dist.barrier()
    return statistics.median(times or [0])


def waiting(rank: int) -> float:
    handle = symmem.rendezvous(_tensor := symmem.empty(1))
    time.sleep(3 * rank)
    cpu, wall = time.process_time(), time.perf_counter()
    handle.barrier()
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


class Metered:
    """A store that counts its requests and the bytes of its answers."""

    def __init__(self, store: Any, counts: collections.Counter[str]) -> None:
        self._store, self._counts = store, counts

    def clone(self) -> "Metered":
        return Metered(self._store.clone(), self._counts)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            answer = getattr(self._store, name)(*arguments)
            self._counts["requests"] += 1
            self._counts["bytes"] += len(answer) if isinstance(answer, bytes) else 0
            return answer

        return call


def agreement(process: int, size: int, rounds: int) -> dict[str, float]:
    """Each simulated rank is a thread with its own strict heap and its own store connection."""
    # Real ranks share no GIL. Here hundreds of threads would wake every 5 ms to ask for one.
    sys.setswitchinterval(1)
    gc.freeze()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    keys = store.num_keys()
    numbers = range(process, size, dist.get_world_size())
    counts = {number: collections.Counter[str]() for number in numbers}
    marks: list[tuple[float, float]] = []

    def mark() -> None:
        dist.barrier()
        marks.append((time.perf_counter(), time.process_time()))

    line = threading.Barrier(len(numbers), mark, timeout=300)

    def simulate(number: int, exchange: StoreExchange) -> None:
        world = _C.Group.over(number, range(size), exchange.all_gather)
        heap = _C.Heap("cpu", 1, 0)
        _C.Endpoint().open_heap(heap, _C.HeapOptions(1 << 30, 300, True), 1 << 30)
        _C.allocate(heap, [1024], torch.float32, world)
        counts[number].clear()
        line.wait()
        for _ in range(rounds):  # Each agreement frees the block of the one before.
            _C.allocate(heap, [1024], torch.float32, world)
        line.wait()

    dist.barrier()
    threads = []
    for number in numbers:
        exchange = StoreExchange(Metered(store, counts[number]), number, size)  # type: ignore[arg-type]
        exchange.namespace = "growth"
        exchange.connection()
        threads.append(threading.Thread(target=simulate, args=[number, exchange]))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    wall, cpu = (end - start for start, end in zip(*marks, strict=True))
    totals = sum(counts.values(), collections.Counter[str]())
    return {"wall": wall, "cpu": cpu, "keys": store.num_keys() - keys, **totals}


def agreement_row(size: int, rounds: int = 5) -> str:
    results = run_ranks(agreement, min(size, PROCESSES), size, rounds, timeout=600)
    cpu, requests, nbytes = (
        sum(result[name] for result in results) / size / rounds
        for name in ("cpu", "requests", "bytes")
    )
    return (
        f"| {size:,} | {requests:.1f} | {nbytes:,.0f} | {cpu * 1e3:.2f} "
        f"| {results[0]['wall'] / rounds * 1e3:,.0f} | {results[0]['keys']} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most-tensors", type=int, default=100_000)
    parser.add_argument("--most-ranks", type=int, default=1024)
    arguments = parser.parse_args()
    # torch looks up the name of each store connection's address. These keep a thousand such
    # queries from leaving the machine, and the ranks from warning that they failed.
    os.environ |= {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # The store lives here.

    most = arguments.most_tensors
    few, many, near, torch_few, torch_many = (
        run_ranks(with_live_tensors, 2, *case, timeout=600)[1]
        for case in [
            (1000, 1000, True),
            (most, most, True),
            (most, 1000, True),
            (1000, 1000, False),
            (most, most, False),
        ]
    )
    print(f"| us | 1,000 live | {most:,} live | Ratio | Target | Using 1,000 | torch alone |")
    print("|---|--:|--:|--:|---|--:|--:|")
    for name in ("allocation", "release", "lookup"):
        ratio = many[name] / few[name]
        print(
            f"| {name} | {few[name]:.2f} | {many[name]:.2f} | {ratio:.2f} "
            f"| 2: {'met' if ratio <= 2 else '**missed**'} "
            f"| {near[name]:.2f} | {torch_few[name]:.2f} to {torch_many[name]:.2f} |"
        )
    print(
        f"\nBookkeeping for an allocation that two ranks share: "
        f"{many['bytes'] - torch_many['bytes']:.0f} bytes, beside torch's {torch_many['bytes']:.0f}"
    )
    ours, torchs = (run_ranks(forking, 2, most, shared)[0] for shared in (True, False))
    print(f"A fork with {most:,} live takes {ours:.0f} ms, {ours / torchs:.2f} of torch's own")
    print(f"A rank that waits for 3 s uses {run_ranks(waiting, 2)[0]:.2%} of a core\n")

    print("| Ranks | Requests each | Bytes read each | CPU ms each | ms for all | Keys left |")
    print("|--:|--:|--:|--:|--:|--:|")
    for size in (8, 32, 128, 512, 1024):
        if size <= arguments.most_ranks:
            print(agreement_row(size), flush=True)


if __name__ == "__main__":
    main()
