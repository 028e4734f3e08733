"""What only the CPU's waits and words have. The rest is in contract/words.py and rows.py."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import RankError, assert_all_freed, run_ranks
from tests.support.ranks import die, eventually, torchrun


def flag_and_handle():
    flag = symmem.zeros(1, dtype=torch.int64)
    return flag, symmem.rendezvous(flag)


def test_a_wait_sleeps_yet_sees_a_plain_store_and_lets_other_threads_run():
    def body(rank):
        flag, handle = flag_and_handle()
        if rank == 1:
            time.sleep(1)
            handle.get_buffer(0, [1], torch.int64).fill_(1)
        else:
            started = time.thread_time()
            ops.wait_until(flag, "==", 1, timeout=30)
            assert time.thread_time() - started < 0.5
            threading.Timer(0.05, flag.fill_, [2]).start()
            ops.wait_until(flag, "==", 2, timeout=30)
        dist.barrier()

    run_ranks(body, 2)


@pytest.mark.parametrize("noticed_before", [False, True])
def test_a_wait_notices_that_one_of_its_sharers_was_killed(noticed_before):
    def body(rank):
        flag, _ = flag_and_handle()
        if rank == 2:
            die()
        if noticed_before:
            eventually(symmem._runtime.context.context.groups.any_rank_is_dead)
            symmem.memory_stats()
        with pytest.raises(symmem.PeerLostError, match=r"test_words.py:\d+.*still 0.*2 exited"):
            ops.wait_until(flag, ">", 0, timeout=60)
        ops.signal(flag, -1, 2)  # Harmless.
        return True

    with pytest.raises(RankError) as caught:
        run_ranks(body, 3)
    assert caught.value.results == {0: True, 1: True}


@pytest.mark.slow
def test_a_sharer_that_has_finished_fails_no_wait_unless_it_was_the_last(tmp_path):
    script = tmp_path / "finish.py"
    script.write_text("""if True:
        import time, pytest, torch, torch.distributed as dist, symmem
        dist.init_process_group("gloo")
        flag = symmem.zeros(1, dtype=torch.int64)
        symmem.rendezvous(flag)
        if dist.get_rank() == 1:
            while not symmem._runtime.context.context.groups.any_rank_is_dead():
                time.sleep(0.01)
            time.sleep(0.3)
            symmem.ops.signal(flag, 1, 0)
        if dist.get_rank() == 0:
            symmem.ops.wait_until(flag, "==", 1, timeout=60)
            with pytest.raises(symmem.PeerLostError, match="ranks 1-2|ranks 1, 2"):
                symmem.ops.wait_until(flag, "==", 2, timeout=60)
            print("done")
    """)
    assert torchrun(3, script) == "done\n"


@pytest.mark.slow
def test_a_sharer_that_an_exception_ended_fails_the_wait(tmp_path):
    script = f"""if True:
        import sys, torch, torch.distributed as dist, symmem
        def main(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=3)
            flag = symmem.zeros(1, dtype=torch.int64)
            symmem.rendezvous(flag)
            assert rank != 2
            symmem.ops.wait_until(flag, "==", 1, timeout=60)
        main(int(sys.argv[1]))
    """
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank], **options) for rank in "012"]
    errors = [each.communicate()[1] for each in ranks]
    assert [b"PeerLostError" in each for each in errors] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True][: 1 + (sys.version_info < (3, 12))])
def test_a_forked_worker_that_ends_is_lost_only_if_it_failed(tmp_path, fails):
    script = f"""if True:
        import multiprocessing, time, torch, torch.distributed as dist, symmem
        def main(rank):
            global flag
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=3)
            symmem.rendezvous(flag := symmem.zeros(1, dtype=torch.int64))
            if rank == 2:
                assert not {fails}
                return
            while not symmem._runtime.context.context.groups.any_rank_is_dead():
                time.sleep(0.01)
            time.sleep(0.3 * rank)
            symmem.ops.signal(flag, rank, 1 - rank)
            symmem.ops.wait_until(flag, "==", 1 - rank, timeout=60)
        for rank in range(3):
            multiprocessing.get_context("fork").Process(target=main, args=(rank,)).start()
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert done.stderr.count(b"Traceback") == 2 * fails, done.stderr
    assert (b"PeerLostError" in done.stderr) == fails


def test_put_and_get_take_tensors_that_wrap_others():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    handle = symmem.rendezvous(tensor := symmem.zeros(3))
    ops.put(AsyncCollectiveTensor(torch.ones(2)), handle, 0, 1)
    ops.get(AsyncCollectiveTensor(inner := torch.empty(3)), handle, 0)
    assert tensor.tolist() == inner.tolist() == [0, 1, 1]


def test_a_timeout_says_who_has_released_the_tensor():
    def body(rank):
        flag, _ = flag_and_handle()
        if rank == 1:
            del flag
        dist.barrier()
        if rank == 0:
            ops.signal(flag, 1, 1)  # Its block stays pending, so this is harmless.
            with pytest.raises(symmem.PeerTimeoutError, match="has been released by rank 1"):
                ops.wait_until(flag, "==", 1, timeout=0.05)
        dist.barrier()

    run_ranks(body, 2)


def test_ctrl_c_ends_a_wait_and_leaves_nothing_held():
    def body(rank):
        flag, _ = flag_and_handle()
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            ops.wait_until(flag, "==", 1)
        del flag
        assert_all_freed()

    run_ranks(body, 1)


def test_one_rank_alone_hears_at_once_that_there_was_no_rendezvous():
    def body(rank):
        if rank == 0:
            with pytest.raises(symmem.InvalidArgumentError, match="no rendezvous"):
                ops.signal(symmem.zeros(1, dtype=torch.int64), 1, 1)
        dist.barrier()

    run_ranks(body, 2)


def test_a_misaligned_word_and_a_peers_view_are_refused():
    def body(rank):
        handle = symmem.rendezvous(raw := symmem.zeros(32, dtype=torch.uint8))
        memory = (ctypes.c_char * 8).from_address(raw.data_ptr() + 4)
        with pytest.raises(symmem.InvalidArgumentError, match=r"misaligned.*byte 4.*multiple of 8"):
            ops.atomic_swap(torch.frombuffer(memory, dtype=torch.int64), 1, 0)
        with pytest.raises(symmem.InvalidArgumentError, match="rather than a view of a peer's"):
            ops.signal(handle.get_buffer(1 - rank, [1], torch.int64), 1, 0)
        with pytest.raises(symmem.InvalidArgumentError, match="not in this rank's symmetric"):
            ops.signal(torch.zeros(1, dtype=torch.int64, device="meta"), 1, 0)

    run_ranks(body, 2)


@pytest.mark.parametrize("nbytes", [(600 << 10) + 3, (8 << 20) + 77])
def test_large_copies_at_any_alignment(nbytes):
    values = torch.randint(256, (nbytes,), generator=torch.Generator().manual_seed(0)).byte()
    handle = symmem.rendezvous(tensor := symmem.zeros(nbytes + 9, dtype=torch.uint8))
    ops.put(values, handle, 0, 5)
    assert torch.equal(tensor, torch.cat([values.new_zeros(5), values, values.new_zeros(4)]))
    ops.put(tensor[5:-4], handle, 0, 8)  # Onto itself.
    ops.get(copy := torch.empty_like(values), handle, 0, 8)
    assert torch.equal(copy, values)


def test_all_to_all_v_gives_what_gloo_does():
    def body(rank):
        splits = torch.tensor([(3 * rank + peer) % 4 for peer in range(4)])
        tensor = torch.randn(int(splits.sum()), 3, 2, dtype=torch.complex64)
        out = symmem.zeros(16, 3, 2, dtype=torch.complex64)
        received = ops.all_to_all_v(out, tensor, splits)
        counts = torch.empty_like(splits)
        dist.all_to_all_single(counts, splits)
        expected = tensor.new_empty(int(counts.sum()), 3, 2)
        dist.all_to_all_single(expected, tensor, counts.tolist(), splits.tolist())
        assert torch.equal(received, counts)
        assert torch.equal(out[: len(expected)], expected)

    run_ranks(body, 4)


@pytest.mark.every_torch
@pytest.mark.with_dynamo
def test_the_calls_under_a_compiler_a_profiler_and_autograd():
    def body(rank):
        (flag, _), splits = flag_and_handle(), torch.tensor([1, 2 - rank])
        out, tensor = symmem.full((4,), 9.0), symmem.full((3,), float(rank))

        def dispatch(out, tensor, splits):
            return ops.all_to_all_v(out, tensor + 1, splits) * 2

        def count(flag):
            ops.signal(flag, 1, 1 - rank, "add")
            ops.wait_until(flag, ">=", 1)
            return ops.atomic_fetch_add(flag, 0, rank) + 1

        whole = torch.compile(dispatch, fullgraph=True, backend="aot_eager")
        assert whole(out, tensor, splits).tolist() == [[2, 2], [4, 2]][rank]
        assert out.tolist() == [[1, 2, 9, 9], [1, 1, 2, 9]][rank]
        assert torch.compile(dispatch, backend="eager")(out, tensor, splits).shape == (2,)
        assert torch.compile(count, backend="eager")(flag).item() == 2
        with pytest.raises(symmem.SymmemError, match="signal cannot be traced"):
            torch.jit.trace(count, (flag,))
        dist.barrier()
        with torch.profiler.profile() as profile:
            count(flag)
        assert {"symmem::signal", "symmem::wait_until"} <= {each.name for each in profile.events()}

    run_ranks(body, 2)
