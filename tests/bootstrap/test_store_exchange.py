"""The exchange that spans hosts. Threads stand for ranks where only the protocol is in question."""

import collections
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import symmem
from symmem._bootstrap.store_exchange import StoreExchange
from symmem.testing import RankError, run_ranks
from tests.support.ranks import die, pretend_host


class Counting:
    def __init__(self, store, calls):
        self.store, self.calls = store, calls

    def clone(self):
        return Counting(self.store.clone(), self.calls)

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.store, name)


def tcp_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def never():
    return False


@pytest.mark.parametrize("size", [2, 32])
def test_a_round_costs_each_rank_the_same_at_any_size_and_leaves_no_keys(size):
    store, rounds = tcp_store(), 3

    def rank_main(rank):
        calls = collections.Counter()
        exchange = StoreExchange(Counting(store, calls), rank, size)
        exchange.namespace = "test"
        for step in range(rounds):
            gathered = exchange.all_gather(bytes([rank]) * (rank * step), 60, never)
            assert gathered == [bytes([peer]) * (peer * step) for peer in range(size)]
        return calls

    with ThreadPoolExecutor(size) as threads:
        counts = list(threads.map(rank_main, range(size)))
    assert sum(calls.pop("delete_key", 0) for calls in counts) == 3 * rounds
    assert {calls.total() for calls in counts} == {5 * rounds}
    assert store.num_keys() == 0


def test_a_latecomer_gets_the_verdict_of_those_who_gave_up():
    store = tcp_store()
    exchanges = [StoreExchange(store, rank, 2) for rank in range(2)]
    for exchange, timeout in zip(exchanges, [0.1, 600], strict=True):
        exchange.namespace = "test"
        with pytest.raises(symmem.PeerTimeoutError, match=r"rank 1 did not join within 0\.1 s"):
            exchange.all_gather(b"", timeout, never)
    assert store.num_keys() == 0


def first_rounds(store, size, ranks, tag, timeout=60):
    """What each of `ranks` gathers in a new exchange, or its error. They arrive in that order."""

    def rank_main(rank):
        time.sleep(0.01 * ranks.index(rank))
        try:
            return StoreExchange(store, rank, size).all_gather(
                b"%s%d" % (tag, rank), timeout, never
            )
        except symmem.SymmemError as error:
            return str(error)

    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(rank_main, ranks))


def test_a_failed_first_round_names_the_missing_and_the_next_clears_up():
    store = tcp_store()
    late = "{} did not join within {} s (a timeout error)".format
    assert first_rounds(store, 3, [1], b"old", 0.1) == [late("rank 0, rank 2", 0.1)]
    assert first_rounds(store, 3, [0, 1], b"old", 0.3) == [late("rank 2", 0.3)] * 2
    assert first_rounds(store, 3, [2, 1, 0], b"new") == [[b"new0", b"new1", b"new2"]] * 3
    assert store.num_keys() == 0


class Mortal(Counting):
    """A client whose process dies after so many requests, wherever in the protocol that is."""

    def __init__(self, store, requests):
        self.store, self.requests = store, requests

    def clone(self):
        return Mortal(self.store.clone(), self.requests)

    def __getattr__(self, name):
        if next(self.requests, None) is None:
            raise RuntimeError("dead")
        return getattr(self.store, name)


@pytest.mark.parametrize("seed", range(4))
def test_no_remains_of_dead_attempts_mislead_a_new_one(seed):
    dice, store = random.Random(seed), tcp_store()
    for _ in range(3):
        for _ in range(dice.randint(1, 3)):
            dying = Mortal(store, iter(range(dice.randrange(40))))
            first_rounds(dying, 3, dice.sample(range(3), dice.randint(1, 3)), b"old")
        order = dice.sample(range(3), 3)
        assert first_rounds(store, 3, order, b"new") == [[b"new0", b"new1", b"new2"]] * 3


def test_a_death_on_one_host_reaches_the_other():
    def body(rank):
        pretend_host(rank // 2)
        symmem.collect()
        if rank == 3:
            die()
        with pytest.raises(symmem.PeerLostError, match="rank 3 exited or was killed"):
            symmem.collect()
        symmem.finalize()

    with pytest.raises(RankError) as caught:
        run_ranks(body, 4)
    assert list(caught.value.failures) == [3], caught.value


def test_a_file_store_serves_too(tmp_path):
    def body(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        return symmem.ops.all_reduce(symmem.full((1,), rank + 1)).item()

    assert run_ranks(body, 2, backend=None) == [3, 3]
