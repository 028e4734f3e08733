"""How costs grow: with the number of live tensors, with a wait, and with the number of ranks."""

import argparse
import collections
import ctypes
import gc
import random
import resource
import socket
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import symmem
from symmem import _C
from symmem._groups.store_exchange import StoreExchange
from symmem.testing import run_ranks

BATCH = 500


def malloc_bytes() -> int:
    class Info(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    words = mallinfo().words
    return int(words[4] + words[7])  # In use by mmap and in the arenas.


def with_live_tensors(rank: int, count: int) -> dict[str, float]:
    """Microseconds for each operation, on tensors picked at random from ``count`` shared ones."""
    gc.disable()
    symmem.rendezvous(symmem.empty(1))
    before = malloc_bytes()
    live: list[Any] = [symmem.empty(1024) for _ in range(count)]
    for tensor in live:
        symmem.rendezvous(tensor)
    del tensor
    figures = {"bookkeeping": (malloc_bytes() - before) / count + 32}  # And its ledger entry.

    generator = random.Random(0)
    samples = collections.defaultdict(list)

    def timed(name: str, action: Callable[[], object]) -> None:
        start = time.perf_counter()
        action()
        samples[name].append((time.perf_counter() - start) / BATCH * 1e6)

    for _ in range(40):
        places = generator.sample(range(count), BATCH)
        picked = [live[place] for place in places]
        timed("lookup", lambda: collections.deque(map(symmem.rendezvous, picked), 0))  # noqa: B023
        for place in places:
            live[place] = None
        # In turn, so that each rank is the first to release in every sample, or the last.
        for turn in range(2):
            if turn == rank:
                timed("release", picked.clear)
            symmem.collect()
        timed("allocation", lambda: picked.extend(map(symmem.empty, [1024] * BATCH)))  # noqa: B023
        for place in places:
            live[place] = picked.pop()
            symmem.rendezvous(live[place])
    return figures | {name: statistics.median(times) for name, times in samples.items()}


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


def agreement(rank: int, size: int, rounds: int = 5) -> str:
    """Each simulated rank is a thread with its own strict heap and its own store connection."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    listener = socket.create_server(("127.0.0.1", 0), backlog=size)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    counts = [collections.Counter[str]() for _ in range(size)]
    marks: list[float] = []
    line = threading.Barrier(size, lambda: marks.append(time.perf_counter()), timeout=300)

    def simulate(number: int) -> None:
        exchange = StoreExchange(Metered(store, counts[number]), number, size)  # type: ignore[arg-type]
        exchange.move_to("growth")
        world = _C.Group.over(number, range(size), exchange.all_gather)
        heap = _C.Heap("cpu", 1, 0)
        _C.Node().open_heap(heap, _C.HeapOptions(1 << 30, 300, True), 1 << 30)
        _C.allocate(heap, [1024], torch.float32, world)
        counts[number].clear()
        line.wait()
        for _ in range(rounds):  # Each agreement frees the block of the one before.
            _C.allocate(heap, [1024], torch.float32, world)
        line.wait()

    threads = [threading.Thread(target=simulate, args=[number]) for number in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seconds = (marks[1] - marks[0]) / rounds
    each = {name: sum(count[name] for count in counts) / size / rounds for name in counts[0]}
    return (
        f"| {size:,} | {seconds * 1e3:,.1f} | {seconds / size * 1e6:,.0f} "
        f"| {each['requests']:.1f} | {each['bytes']:,.0f} | {store.num_keys()} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most-tensors", type=int, default=100_000)
    parser.add_argument("--most-ranks", type=int, default=1024)
    arguments = parser.parse_args()

    few, many = (
        run_ranks(with_live_tensors, 2, count, timeout=600)[1]
        for count in (1000, arguments.most_tensors)
    )
    print(f"| Microseconds | 1,000 live | {arguments.most_tensors:,} live | Ratio | Target |")
    print("|---|--:|--:|--:|---|")
    for name in ("allocation", "release", "lookup"):
        ratio = many[name] / few[name]
        verdict = "met" if ratio <= 2 else "**missed**"
        print(f"| {name} | {few[name]:.2f} | {many[name]:.2f} | {ratio:.2f} | 2: {verdict} |")
    print(f"\nBookkeeping, with torch's C++ objects: {many['bookkeeping']:.0f} bytes an allocation")
    print(f"A rank that waits for 3 s uses {run_ranks(waiting, 2)[0]:.2%} of a core\n")

    print("| Ranks | ms for all | us a rank | Requests a rank | Bytes read a rank | Keys left |")
    print("|--:|--:|--:|--:|--:|--:|")
    for size in (8, 32, 128, 512, 1024):
        if size <= arguments.most_ranks:
            print(run_ranks(agreement, 1, size, backend=None, timeout=900)[0], flush=True)


if __name__ == "__main__":
    main()
