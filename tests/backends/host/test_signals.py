import ctypes
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks


def test_the_pad_has_torchs_layout_and_a_users_own_write_is_a_signal():
    def body(rank):
        handle = symmem.rendezvous(_tensor := symmem.empty(1))
        pad = handle.get_signal_pad(0, dtype=torch.int32)
        if rank == 2:
            handle.put_signal(0, channel=4)
        dist.barrier()
        assert pad.nonzero().flatten().tolist() == [4 * 3 + 2]
        dist.barrier()
        if rank == 0:
            handle.wait_signal(2, channel=4)
            handle.wait_signal(1, channel=5)
            assert not pad.any()
        if rank == 1:
            time.sleep(0.1)
            pad[5 * 3 + 1] = 1
        dist.barrier()
        as_array = ctypes.c_uint64 * 3
        assert list(as_array.from_address(handle.buffer_ptrs_dev)) == handle.buffer_ptrs
        assert list(as_array.from_address(handle.signal_pad_ptrs_dev)) == handle.signal_pad_ptrs
        assert (handle.multicast_ptr, handle.device) == (0, torch.device("cpu"))

    run_ranks(body, 3)


def test_barriers_order_writes_with_more_ranks_than_cores():
    def body(rank):
        tensor = symmem.zeros(1, dtype=torch.int64)
        handle = symmem.rendezvous(tensor)
        everyone = [handle.get_buffer(peer, [1], torch.int64).numpy() for peer in range(6)]
        for step in range(300):
            everyone[rank][0] = step
            handle.barrier()
            assert [theirs[0] for theirs in everyone] == [step] * 6
            handle.barrier()

    run_ranks(body, 6)


def test_a_signals_timeout_spoils_nothing_but_a_barriers_does():
    def body(rank):
        handle = symmem.rendezvous(tensor := symmem.zeros(1))
        with pytest.raises(
            symmem.PeerTimeoutError, match=rf"test_signals\.py.*rank {1 - rank} did not"
        ):
            handle.wait_signal(1 - rank, timeout_ms=20)
        handle.put_signal(1 - rank, channel=1)
        with pytest.raises(symmem.PeerTimeoutError, match="put_signal"):
            handle.put_signal(1 - rank, channel=1, timeout_ms=20)
        symmem.collect()
        handle.barrier()

        if rank == 0:
            with pytest.raises(symmem.PeerTimeoutError, match="rank 1 did not answer"):
                handle.barrier(timeout_ms=20)
        dist.barrier()
        for call in (handle.barrier, symmem.collect):  # The latecomer does not get through alone.
            with pytest.raises(symmem.PeerTimeoutError):
                call()
        dist.barrier()
        assert tensor.item() == 0

    run_ranks(body, 2)


def test_a_signal_that_can_no_longer_come_is_stale_but_one_sent_is_kept():
    def body(rank):
        handle = symmem.rendezvous(tensor := symmem.empty(1))
        if rank == 1:
            handle.put_signal(0)
            time.sleep(0.1)
            del tensor
        else:
            for call in (lambda: handle.wait_signal(1, channel=1), lambda: handle.barrier(2)):
                with pytest.raises(symmem.StaleHandleError, match="rank 1 has released"):
                    call()
            handle.wait_signal(1)
        symmem.collect()

    run_ranks(body, 2)


def test_a_barrier_blames_the_rank_that_released_not_one_that_gave_up():
    def body(rank):
        handle = symmem.rendezvous(tensor := symmem.empty(1))
        for turn in (1, 0, 2):
            if rank == turn == 1:
                del tensor
            elif rank == turn:
                with pytest.raises(symmem.StaleHandleError, match="rank 1 has released"):
                    handle.barrier()
            dist.barrier()

    run_ranks(body, 3)


def test_groups_whose_channels_overlap_are_told_so():
    def body(rank):
        pair = dist.new_group([0, 1])
        tensor = symmem.empty(1)
        symmem.rendezvous(tensor).barrier()
        if rank < 2:
            handle = symmem.rendezvous(tensor, pair)
            # The world's channel 0 is words 0 to 2; the pair's channel 1 is words 2 and 3.
            for channel in (0, 1):
                with pytest.raises(symmem.InvalidArgumentError, match="channels from 2 are free"):
                    handle.barrier(channel)
            handle.barrier(2)
        dist.barrier()

    run_ranks(body, 3)
