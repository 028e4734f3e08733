"""Groups that span hosts."""

import os
import signal
import subprocess
import threading
import time
import zlib
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import RankError
from tests.support import traffic, wide_area
from tests.support.hosts import INTERFACE, NoNamespaces, run_on_hosts
from tests.support.ranks import die, eventually, launcher_store, run_on
from tests.torch.process_group.programs import all_gather_single, reduce_scatter_single

Op = dist.ReduceOp


def crc(tensor):
    return zlib.crc32(tensor.view(torch.uint8).numpy())


def count(kind):
    return len(os.listdir(f"/proc/self/{kind}"))


def test_reductions_give_all_ranks_the_same_bits_in_every_run():
    def body(rank):
        generator, results = torch.Generator().manual_seed(rank), {}
        for size in (5 * 3, 5 * 30_001):
            noise = torch.randn(size, generator=generator).mul(4).exp()
            noise[rank] = torch.nan
            for dtype, ops in [
                (torch.float16, [Op.AVG, Op.MAX]),
                (torch.bfloat16, [Op.SUM, Op.MIN]),
                (torch.float32, [Op.SUM, Op.AVG, Op.PRODUCT]),
                (torch.complex64, [Op.AVG]),
                (torch.int8, [Op.AVG, Op.BXOR]),
                (torch.bool, [Op.SUM]),
            ]:
                values = (noise if dtype.is_floating_point else noise.nan_to_num() % 9 // 1).to(
                    dtype
                )
                for op in ops:
                    dist.all_reduce(everywhere := values.clone(), op)
                    dist.reduce(at_root := values.clone(), 1, op)
                    reduce_scatter_single(part := values.new_empty(size // 5), values, op)
                    assert crc(at_root) == crc(everywhere if rank == 1 else values)
                    assert crc(part) == crc(everywhere.chunk(5)[rank])
                    rounded = dtype.is_floating_point and op not in (Op.MIN, Op.MAX)
                    results[size, str(dtype), str(op), rounded] = crc(everywhere)
        # No sum within a host may be rounded to 16 bits.
        for dtype, large in (torch.bfloat16, 256), (torch.float16, 2048):
            total = torch.full((100_000,), [large, 1, 1, -large, 0.5][rank], dtype=dtype)
            dist.all_reduce(total)
            assert total.unique().tolist() == [2.5]
        return results

    one, singles, mixed, again = (
        run_on(hosts, body) for hosts in ("aaaaa", "abcde", "aabbc", "aabbc")
    )
    assert one == singles == [one[0]] * 5
    assert mixed == again == [mixed[0]] * 5
    assert all(mixed[0][case] == bits for case, bits in one[0].items() if not case[-1])


def test_operands_that_take_several_steps_and_are_strided_and_uneven():
    sizes = [700_001, 0, 3, 300_000, 650_000]

    def body(rank):
        def pattern(size, times):
            return torch.empty(size, 2)[:, 0].copy_(torch.arange(size) % 1000 * times)

        whole = 3 * sizes[0]
        dist.all_reduce(total := pattern(whole, rank + 1))
        assert torch.equal(total, pattern(whole, 15))
        dist.reduce(total := pattern(whole, rank + 1), 3)
        assert torch.equal(total, pattern(whole, 15 if rank == 3 else rank + 1))
        dist.broadcast(total := pattern(sizes[0], rank + 1), 3)
        assert torch.equal(total, pattern(sizes[0], 4))
        inputs = [pattern(size, rank + 1) for size in sizes]
        dist.reduce_scatter(own := pattern(sizes[rank], 0), inputs)
        assert torch.equal(own, pattern(sizes[rank], 15))
        dist.all_gather(inputs, own)
        assert all(torch.equal(each, pattern(len(each), 15)) for each in inputs)
        # Only some ranks have strided pieces, and so send them a block at a time.
        pieces = [pattern(size, rank + 1) for size in sizes]
        pieces = [each.contiguous() for each in pieces] if rank % 2 else pieces
        outputs = [pattern(sizes[rank], 0) for _ in sizes]
        outputs = [each.contiguous() for each in outputs] if rank in (0, 3) else outputs
        dist.all_to_all(outputs, pieces)
        for sender, each in enumerate(outputs):
            assert torch.equal(each, pattern(sizes[rank], sender + 1))

    run_on("aabbc", body)


def test_a_leader_whose_outputs_overlap_does_not_spoil_those_of_other_ranks():
    size = 100_000

    def body(rank):
        def output(rows):
            step = size if rank % 2 else 1
            return torch.empty(rows * size).as_strided((rows, size), (step, 1))

        whole, listed, sent = output(4), list(output(4)), output(4)
        expected = torch.arange(4.0 * size).view(4, size)
        dist.all_gather(listed, expected[rank])
        all_gather_single(whole, expected[rank : rank + 1])
        dist.broadcast(expected if rank == 1 else sent, 1)
        if rank % 2:
            assert torch.equal(torch.stack(listed), expected)
            assert torch.equal(whole, expected)
            assert rank == 1 or torch.equal(sent, expected)
        else:
            assert torch.equal(listed[3], expected[3])

    run_on("aabb", body)


def test_only_one_copy_of_a_reduction_crosses_in_each_direction(on_hosts):
    def body(rank, join):
        join()
        tensor = torch.ones(2 << 20)
        return traffic.busiest_bytes(lambda: dist.all_reduce(tensor)) / tensor.nbytes

    assert all(1 <= each < 1.2 for each in on_hosts(body, "aabb"))


def test_no_call_sends_more_bytes_than_gloo_or_needs_more_connections(tmp_path):
    def body(rank, join):
        groups, (ours, theirs) = traffic.both_groups(join)
        assert ours == theirs == 3
        check = traffic.busiest_bytes(dist.barrier)
        for call in traffic.CALLS:
            step = traffic.step(call, 512 << 10)
            ours, theirs = (traffic.busiest_bytes(partial(step, group)) for group in groups)
            # On a busy machine, TCP acknowledges more often.
            assert 0 < ours <= 1.1 * theirs + 2 * check, call

    try:
        with wide_area.wired_namespaces("abcd", tmp_path) as (names, _):
            run_on_hosts(names, body, "abcd")
    except NoNamespaces as why:
        pytest.skip(str(why))


def test_messages_in_flight_share_a_few_threads():
    def body(rank):
        before, tensors = count("task"), torch.arange(2000.0).mul(rank).split(1)
        post = dist.isend if rank else dist.irecv
        if rank:
            dist.barrier()
        works = [post(tensor, 1 - rank, tag=tag) for tag, tensor in enumerate(tensors)]
        assert count("task") <= before + 5
        if not rank:
            dist.barrier()
        assert all(work.wait() for work in works)
        assert torch.cat(tensors).tolist() == list(range(2000))

    run_on("ab", body)


def test_sends_that_have_finished_arrive_although_their_rank_is_then_killed():
    def body(rank):
        store = launcher_store()
        if rank:
            for number in range(50):
                dist.send(torch.tensor([number]), 0)
            works = [dist.isend(torch.tensor([number]), 0) for number in range(50, 100)]
            assert all(work.wait() for work in works)
            store.set("sent", "")
            die()
        store.wait(["sent"])
        for number in range(100):
            dist.recv(received := torch.tensor([-1]), 1)
            assert received == number

    with pytest.raises(RankError) as raised:
        run_on("ab", body)
    assert list(raised.value.failures) == [1], raised.value


def test_groups_that_end_with_a_receive_pending_leave_nothing():
    def body(rank):
        before = count("fd"), count("task")
        for _ in range(5):
            group = dist.new_group()
            work = dist.irecv(torch.ones(1), group=group)
            dist.barrier(group)
            dist.destroy_process_group(group)
            with pytest.raises(symmem.SymmemError):
                work.wait()
        del group, work
        eventually(lambda: count("fd") <= before[0] and count("task") <= before[1])

    run_on("aab", body)


@pytest.mark.parametrize("late", [0, 3])
def test_a_late_rank_is_named_on_every_host_and_fails_too(late):
    def body(rank):
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.2))
        dist.barrier()
        if rank == late:
            dist.barrier()
        with pytest.raises(
            symmem.PeerTimeoutError, match=f"rank {late}.* did not join within 0.2 s"
        ):
            dist.barrier(group)
        if rank != late:
            dist.barrier()

    run_on("aabb", body)


@pytest.mark.parametrize(("hosts", "late"), [("aab", 0), ("aab", 1), ("aabb", 2)])
def test_a_death_is_noticed_while_a_neighbour_is_late(hosts, late):
    last = len(hosts) - 1

    def body(rank):
        store = launcher_store()
        if rank == last:
            time.sleep(0.2)
            die()
        if rank == late:
            store.wait(["noticed"])
        with pytest.raises(symmem.PeerLostError, match=f"rank {last} exited or was killed"):
            dist.barrier()
        store.set("noticed", "")

    with pytest.raises(RankError) as raised:
        run_on(hosts, body)
    assert list(raised.value.failures) == [last], raised.value


def test_new_group_names_a_dead_rank_that_was_alone_on_its_host():
    def body(rank):
        if rank == 2:
            time.sleep(0.2)
            die()
        with pytest.raises(symmem.PeerLostError, match="rank 2 exited or was killed"):
            dist.new_group()

    with pytest.raises(RankError) as raised:
        run_on("aab", body)
    assert list(raised.value.failures) == [2], raised.value


def test_a_rank_that_stalls_in_a_long_collective_is_the_one_named():
    def body(rank):
        store, group, tensor = launcher_store(), dist.new_group(), torch.ones(4 << 20)
        store.set(f"pid{rank}", str(os.getpid()))
        dist.barrier()
        group.set_timeout(timedelta(seconds=1))
        stalling = int(store.get("pid2"))
        if rank == 0:
            threading.Timer(0.1, os.kill, (stalling, signal.SIGSTOP)).start()
        try:
            with pytest.raises(symmem.PeerTimeoutError, match="rank 2" if rank != 2 else None):  # noqa: PT012
                while True:
                    dist.all_reduce(tensor, Op.MAX, group)
        finally:
            os.kill(stalling, signal.SIGCONT)

    run_on("aabb", body)


def test_messages_go_on_after_a_death_in_a_large_collective():
    def body(rank):
        tensor = torch.ones(3 << 20)
        if rank == 2:
            threading.Timer(0.15, die).start()
        with pytest.raises(symmem.PeerLostError, match="rank 2 exited or was killed"):  # noqa: PT012
            while True:
                dist.all_to_all_single(torch.empty_like(tensor), tensor)
        works = [dist.irecv(tensor, 1 - rank), dist.isend(torch.full_like(tensor, rank), 1 - rank)]
        assert all(work.wait() for work in works)
        assert tensor.unique().tolist() == [1 - rank]

    with pytest.raises(RankError) as raised:
        run_on("abc", body)
    assert list(raised.value.failures) == [2], raised.value


def test_aborting_leaves_nothing_of_gloo_although_a_peer_is_stopped_in_the_middle_of_a_transfer():
    def body(rank):
        store, tensor = launcher_store(), torch.ones(8 << 20)
        store.set(f"pid{rank}", str(os.getpid()))
        stalling = int(store.get("pid1"))
        before = count("fd"), count("task")
        group = dist.new_group()
        works = [dist.all_reduce(tensor, Op.MAX, group, async_op=True) for _ in range(1000)]
        works.append((dist.isend if rank else dist.irecv)(tensor.clone(), 1 - rank, group))
        if rank == 0:
            works[0].wait()
            os.kill(stalling, signal.SIGSTOP)
            group.abort()
        try:
            with pytest.raises(symmem.SymmemError) as raised:
                works[-2].wait()
            assert "killed" not in str(raised.value)
            group.abort()
            del works, raised
            eventually(lambda: count("fd") <= before[0] + 1 and count("task") <= before[1])
        finally:
            os.kill(stalling, signal.SIGCONT)
        dist.barrier()

    run_on("ab", body)


def test_a_rank_that_leaves_in_the_middle_of_a_message_is_not_taken_for_dead():
    def body(rank):
        for _ in range(3):
            group, tensor = dist.new_group(), torch.full((32 << 20,), rank, dtype=torch.uint8)
            if rank:
                dist.isend(tensor, 0, group)
                dist.recv(torch.ones(1), 0)
            else:
                work = dist.irecv(tensor, 1, group)
                while tensor[0] == 0:
                    pass
                dist.send(torch.ones(1), 1)
                with pytest.raises(symmem.PeerLostError, match="rank 1 has left the group"):  # noqa: PT012
                    work.wait()
                    dist.recv(tensor, 1, group)
            dist.destroy_process_group(group)

    run_on("ab", body)


def test_a_new_group_can_be_made_with_a_rank_that_has_cut_its_connections(on_hosts):
    def body(rank, join):
        join()
        group, tensor = dist.new_group(), torch.full((64 << 20,), rank, dtype=torch.uint8)
        if rank == 0:
            slow = f"tc qdisc add dev {INTERFACE} root tbf rate 80mbit burst 64kb latency 50ms"
            subprocess.run(slow.split(), check=True)
            work = dist.isend(tensor, 1, group)
            dist.recv(torch.ones(1), 1)
            group.abort()
        else:
            work = dist.irecv(tensor, 0, group)
            eventually(lambda: tensor[0] == 0)
            dist.send(torch.ones(1), 0)
        with pytest.raises(symmem.SymmemError):
            work.wait()
        dist.barrier()
        if rank == 0:
            time.sleep(0.3)  # Rank 1 looks for deaths while it waits.
        dist.barrier(dist.new_group())

    on_hosts(body, "ab")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_held_send_outlasts_its_group_although_a_receive_is_under_way(hosts):
    def body(rank):
        store, group, tensor = launcher_store(), dist.new_group(), torch.full((1 << 20,), rank)
        if rank:
            store.set("pid", str(os.getpid()))
            dist.isend(tensor.clone(), 0, group, tag=1)
            dist.send(torch.ones(1), 0, group, tag=2)
            store.wait(["destroyed"])
            dist.recv(tensor, 0, group)
            assert tensor.unique().tolist() == [0]
            return
        dist.recv(torch.ones(1), 1, group, tag=2)
        os.kill(peer := int(store.get("pid")), signal.SIGSTOP)
        dist.irecv(tensor.clone(), 1, group, tag=1)
        work = dist.isend(tensor, 1, group)
        dist.destroy_process_group(group)
        os.kill(peer, signal.SIGCONT)
        store.set("destroyed", "")
        assert work.wait()

    run_on(hosts, body)


def test_a_timeout_of_millennia_is_accepted():
    run_on("ab", lambda rank: dist.barrier(dist.new_group(timeout=timedelta(days=10**6))))


def test_a_forked_child_does_not_hide_its_parents_death():
    def body(rank):
        store = launcher_store()
        if rank == 1:
            if os.fork() == 0:
                try:
                    launcher_store().wait(["noticed"])
                finally:
                    os._exit(0)
            die()
        for wait in (lambda: dist.recv(torch.ones(1)), dist.barrier):
            with pytest.raises(symmem.PeerLostError, match="rank 1 exited or was killed"):
                wait()
        store.set("noticed", "")

    with pytest.raises(RankError) as raised:
        run_on("ab", body)
    assert list(raised.value.failures) == [1], raised.value


def test_what_a_rank_sent_before_it_left_arrives_although_it_left_messages_unread(on_hosts):
    def body(rank, join):
        join()
        for _ in range(5):
            group, tensor = dist.new_group(), torch.full((3 << 20,), 1.0 * rank)
            if rank:
                dist.send(tensor, 0, group)
            else:
                work = dist.irecv(tensor, 1, group)
                while not work.is_completed():
                    dist.isend(torch.ones(1), 1, group, tag=1)
                assert work.wait()
                assert tensor.unique().tolist() == [1]
            dist.destroy_process_group(group)

    on_hosts(body, "ab")
