"""Sends and receives."""

import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks
from tests.support.ranks import eventually, launcher_store, pretend_host, run_on

# Around the longest eager messages, and past the size of a ring and of a packet.
SIZES = [0, 1, 8_192, 65_536, 65_537, 1_117_509]


def pattern(size, seed):
    return (torch.arange(size, dtype=torch.int32) * 7 + seed).to(torch.uint8)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_tags_match_in_any_order_and_equal_tags_in_turn(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        others = [other for other in range(3) if other != rank]
        messages = [(tag, size) for tag, size in enumerate(SIZES) for _ in range(2)]
        sends = [
            dist.isend(pattern(size, 16 * rank + turn), other, tag=tag)
            for other in others
            for turn, (tag, size) in enumerate(messages)
        ]
        wanted = [(other, tag) for other in others for tag in range(len(SIZES))]
        random.Random(rank).shuffle(wanted)
        for other, tag in wanted:
            for turn in (2 * tag, 2 * tag + 1):
                out = torch.empty(SIZES[tag], dtype=torch.uint8)
                assert dist.recv(out, other, tag=tag) == other
                assert torch.equal(out, pattern(SIZES[tag], 16 * other + turn))
        for work in sends:
            work.wait()

    run_ranks(body, 3, backend=None)


@pytest.mark.every_torch
@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_any_source_names_the_sender(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        group = dist.new_group([1, 2, 3])
        senders = []
        for size in (1, 100_000):
            if rank in (1, 2):
                dist.send(torch.full((size,), rank), 3, group)
            for _ in range(2 * (rank == 3)):
                out = torch.zeros(size, 2, dtype=torch.int64)[:, 0]
                senders.append(dist.recv(out, group=group))
                assert out.unique().tolist() == senders[-1:]
            dist.barrier()
        return sorted(senders)

    assert run_ranks(body, 4, backend=None)[3] == [1, 1, 2, 2]


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_messages_move_while_nobody_waits_for_them(hosts):
    def body(rank):
        store = launcher_store()
        for quiet in (0, 0.3):  # Long enough for the background thread to park.
            time.sleep(quiet)
            tensor = pattern(3_000_000, 1) * (rank == 0)
            for poster in (0, 1):
                if rank == poster:
                    work = (dist.irecv if rank else dist.isend)(tensor, 1 - rank)
                    store.wait([f"{quiet} {poster}"])
                    eventually(work.is_completed)
                else:
                    (dist.recv if rank else dist.send)(tensor, 1 - rank)
                    store.set(f"{quiet} {poster}", "")
            assert torch.equal(tensor, pattern(3_000_000, 1))

    run_on(hosts, body)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_flood_of_early_messages_stays_with_its_sender(hosts):
    def body(rank):
        count, size = 300, 7_000
        if rank == 0:
            works = [dist.isend(pattern(size, tag), 1, tag=tag) for tag in range(count)]
            dist.send(torch.ones(1), 1, tag=count)
            delivered = sum(work.is_completed() for work in works)
            dist.barrier()
            for work in works:
                work.wait()
            return delivered * size
        dist.recv(torch.ones(1), 0, tag=count)
        dist.barrier()
        for tag in reversed(range(count)):
            dist.recv(out := torch.empty(size, dtype=torch.uint8), 0, tag=tag)
            assert torch.equal(out, pattern(size, tag))

    assert 0 < run_on(hosts, body)[0] <= 256 << 10


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_bad_messages_are_errors_and_the_group_goes_on(hosts):
    def body(rank):
        world, other = dist.group.WORLD, 1 - rank
        for peer, tag, message in [(2, 0, "peer is 2"), (-1, 0, "peer is -1"), (0, -1, "tag is")]:
            for call in (world.send, world.recv):
                with pytest.raises(symmem.InvalidArgumentError, match=message):
                    call([torch.ones(1)], peer, tag)
        freed = torch.ones(1)
        freed.untyped_storage().resize_(0)
        with pytest.raises(symmem.InvalidArgumentError, match="memory of its own"):
            dist.send(freed, other)
        with pytest.raises(symmem.InvalidArgumentError, match="expanded"):
            dist.recv(torch.ones(1).expand(3), other)

        both = r"rank 0: send\(400000 bytes, tag 0\)\n  rank 1: recv\(8 bytes, tag 0\)"
        with pytest.raises(symmem.AsymmetryError, match=both):
            dist.recv(torch.ones(2), 0) if rank else dist.send(torch.ones(100_000), 1)

        out = torch.zeros(3)
        if rank == 0:
            dist.send(torch.ones(4), 1)
            dist.send(torch.ones(2), 1)
        else:
            with pytest.raises(symmem.AsymmetryError, match=r"send\(16 bytes"):
                dist.recv(out, 0)
            dist.recv(out, 0)
            assert out.tolist() == [1, 1, 0]  # As in Gloo, a receive may have room to spare.

        works = [world.recv([out], rank, 5), world.send([torch.full((3,), 7.0)], rank, 5)]
        assert all(work.wait() for work in works)
        assert out.tolist() == [7, 7, 7]

    run_on(hosts, body)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_deadlines(hosts):
    def body(rank):
        group, out = dist.new_group(), torch.zeros(1)
        if rank == 0:
            work = dist.irecv(out, 1, group)
            with pytest.raises(symmem.PeerTimeoutError, match=r"recv\(4 bytes, from rank 1"):
                work.wait(timedelta(milliseconds=20))
            group.set_timeout(timedelta(milliseconds=50))
            with pytest.raises(symmem.PeerTimeoutError, match=r"any rank, tag 3.* within 0.05 s"):
                dist.recv(torch.zeros(1), group=group, tag=3)
            group.set_timeout(timedelta(seconds=60))
        dist.barrier()
        if rank == 0:
            work.wait()  # A wait's own timeout leaves the receive in place.
            assert out.item() == 1
            dist.recv(out, 1, group, tag=3)  # The group's withdraws it.
            assert out.item() == 2
            group.set_timeout(timedelta(milliseconds=50))
            with pytest.raises(symmem.PeerTimeoutError, match=r"send\(400000 bytes, to rank 1"):
                dist.send(torch.ones(100_000), 1, group)
            with pytest.raises(symmem.PeerTimeoutError, match="takes no more messages"):
                dist.send(out, 1, group)
        else:
            dist.send(out + 1, 0, group)
            dist.send(out + 2, 0, group, tag=3)
        dist.barrier()
        if rank == 1:
            with pytest.raises(symmem.PeerTimeoutError, match="rank 0 timed out"):
                dist.recv(torch.ones(100_000), 0, group)

    run_on(hosts, body)


@pytest.mark.parametrize("hosts", ["aaa", "abb"])
def test_a_rank_that_has_left_is_still_heard(hosts):
    def body(rank):
        store, out = launcher_store(), torch.zeros(1)
        if rank == 0:
            store.wait(["1 left"])
            assert dist.recv(out) == 1
            with pytest.raises(symmem.PeerLostError, match="rank 1 has left"):
                dist.recv(out, 1)
            work = dist.irecv(out)
            with pytest.raises(symmem.PeerTimeoutError):
                work.wait(timedelta(milliseconds=20))
            store.set("2 may send", "")
            work.wait()
            assert (work.source_rank(), out.item()) == (2, 2)
            with pytest.raises(symmem.PeerLostError, match="has left"):
                dist.recv(out)
        else:
            store.wait(["2 may send"] * (rank == 2))
            dist.send(out + rank, 0)
            dist.destroy_process_group()
            store.set(f"{rank} left", "")

    run_on(hosts, body)


@pytest.mark.parametrize("hosts", ["aaa", "abb"])
def test_threads_share_a_group(hosts):
    def body(rank):
        def exchange(tag):
            dice = random.Random(tag)
            for turn in range(40):
                size = dice.choice(SIZES)
                out = torch.empty(size, dtype=torch.uint8)
                works = [
                    dist.isend(torch.full_like(out, turn + rank), (rank + 1) % 3, tag=tag),
                    dist.irecv(out, dice.choice([None, (rank - 1) % 3]), tag=tag),
                ]
                assert all(work.wait() for work in dice.sample(works, 2))
                assert torch.equal(out, torch.full_like(out, turn + (rank - 1) % 3))

        with ThreadPoolExecutor(3) as pool:
            exchanges = pool.map(exchange, range(3))
            for _ in range(40):
                dist.barrier()
            return len(list(exchanges))

    assert run_on(hosts, body) == [3] * 3


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_send_whose_work_is_held_outlasts_its_group(hosts):
    def body(rank):
        store, tensor = launcher_store(), torch.full((1 << 20,), 1.0 * rank)
        if rank == 1:
            work = dist.isend(tensor, 0)
            dist.destroy_process_group()
            store.set("destroyed", "")
            work.wait()
            eventually(lambda: symmem.memory_stats().internal_bytes == 0)
        else:
            store.wait(["destroyed"])
            dist.recv(tensor, 1)
        return tensor.unique().tolist()

    assert run_on(hosts, body) == [[1], [1]]


def test_a_receive_from_any_rank_outlasts_a_worker_that_multiprocessing_forked():
    def worker(rank, path, results):
        dist.init_process_group("symmem", init_method=f"file://{path}", rank=rank, world_size=3)
        dist.barrier()
        if rank == 0:
            results.put([dist.recv(torch.ones(1)) for _ in range(2)])
        else:
            time.sleep(0.5 * (rank - 1))  # Rank 1 has ended by then.
            dist.send(torch.ones(1), 0)

    def body(_):
        forking = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as folder:
            results = forking.SimpleQueue()
            workers = [
                forking.Process(target=worker, args=(rank, f"{folder}/store", results))
                for rank in range(3)
            ]
            for each in workers:
                each.start()
            for each in workers:
                each.join()
        assert [each.exitcode for each in workers] == [0] * 3
        return sorted(results.get())

    assert run_ranks(body, 1, backend=None) == [[1, 2]]


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_receive_that_nobody_awaits_may_stand_for_longer_than_the_timeout(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        group, out = dist.new_group(), torch.zeros(1)
        if rank == 0:
            group.set_timeout(timedelta(seconds=0.05))
            work = dist.irecv(out, 1, group)
            time.sleep(0.3)
        dist.barrier()
        if rank == 0:
            work.wait(timedelta(seconds=30))
        else:
            time.sleep(0.2)
            dist.send(out.add_(1), 0, group)
        return out.item()

    assert run_ranks(body, 2, backend=None) == [1, 1]
