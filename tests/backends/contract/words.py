"""Valued signals, waits and atomics, as any back end must do them."""

import operator

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import assert_all_freed

from .suite import run

COMPARISONS = {
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt},
    **{"<=": operator.le, ">": operator.gt, ">=": operator.ge},
}


def shared(backend, count, dtype=torch.int64, group=None):
    tensor = symmem.zeros(count, dtype=dtype, device=backend.device)
    backend.synchronize()
    return tensor, symmem.rendezvous(tensor, group)


def settle(backend):
    backend.synchronize()
    dist.barrier()


class WordContract:
    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_data_arrives_before_its_signal(self, backend, world):
        def body(rank):
            (inbox, handle), (flags, _) = shared(backend, 3000, torch.float32), shared(backend, 3)
            filled, emptied, everyone = flags
            right, left = (rank + 1) % world, (rank - 1) % world
            source = torch.empty(2990, device=backend.plain_device)
            for step in range(1, 30):
                ops.wait_until(emptied, "==", step - 1)
                source.fill_(100 * step + rank)
                op, value = ("add", 1) if step % 2 else ("set", step)
                ops.put_with_signal(source, handle, right, filled, value, offset=10, op=op)
                ops.wait_until(filled, ">=", step)
                assert inbox[10:].eq(100 * step + left).all()
                ops.signal(emptied, step, left)
            for peer in range(world):
                ops.signal(everyone, rank + 1, peer, " Add ")
            ops.wait_until(everyone, "==", sum(range(world + 1)))
            assert not inbox[:10].any()
            settle(backend)
            del inbox, flags, filled, emptied, everyone
            assert_all_freed()

        run(backend, body, world)

    def test_each_comparison_waits_just_when_it_should_and_a_timeout_spoils_nothing(self, backend):
        def body(rank):
            flag, handle = shared(backend, 1)
            for dtype, now, others in [
                (torch.int64, -1, (-2, -1, 1)),
                (torch.uint64, 2**63, (1, 2**63, 2**64 - 1)),
            ]:
                ops.signal(flag.view(dtype), now, rank)
                for name, compare in COMPARISONS.items():
                    for value in others:
                        try:
                            ops.wait_until(flag.view(dtype), name, value, timeout="5 ms")
                            message = None
                        except symmem.PeerTimeoutError as error:
                            message = str(error)
                        assert (message is None) == compare(now, value), (now, name, value)
                        for part in (
                            f"({name} {value}) at {__file__}:",
                            f"still {now} after 0.005",
                        ):
                            assert message is None or part in message
            handle.barrier()
            assert ops.all_reduce(flag.fill_(1)).item() == 1

        run(backend, body, 1)

    @pytest.mark.parametrize("world", [1, 3])
    def test_atomics_return_the_old_value_and_touch_only_their_word(self, backend, world):
        def body(rank):
            peer = (rank + 1) % world
            for dtype in (torch.int32, torch.uint32, torch.int64, torch.uint64):
                (words, _), limits = shared(backend, 3, dtype), torch.iinfo(dtype)
                word = words[1]
                olds = [
                    ops.atomic_fetch_add(word, 7, peer),
                    ops.atomic_fetch_add(word, -2, peer),
                    ops.atomic_compare_swap(word, 4, 9, peer),
                    ops.atomic_compare_swap(word, 5, limits.max, peer),
                    ops.atomic_fetch_add(word, 1, peer),
                    ops.atomic_swap(word, 10 + peer, peer),
                ]
                assert [old.item() for old in olds] == [0, 7, 5, 5, limits.max, limits.min]
                assert {(old.shape, old.dtype, old.device) for old in olds} == {
                    ((), dtype, word.device)
                }
                assert not symmem.is_symm_mem_tensor(olds[0])
                settle(backend)
                assert words.tolist() == [0, 10 + rank, 0]

        run(backend, body, world)

    @pytest.mark.parametrize("world", [2, 4])
    def test_contended_atomics_lose_nothing_and_make_a_lock(self, backend, world):
        turns = 3000 if backend.device == "cpu" else 40

        def body(rank):
            (counter, lock), _ = shared(backend, 2, torch.int32)
            total, handle = shared(backend, 1)
            tickets = [ops.atomic_fetch_add(counter, 1, 0) for _ in range(turns)]
            copy = torch.empty(1, dtype=torch.int64, device=backend.plain_device)
            for _ in range(turns // 10):
                while ops.atomic_compare_swap(lock, 0, 1 + rank, world - 1).item() != 0:
                    pass
                ops.get(copy, handle, 0)
                ops.put(copy.add_(1), handle, 0)
                assert ops.atomic_swap(lock, 0, world - 1).item() == 1 + rank
            settle(backend)
            return torch.stack(tickets).tolist(), total.item()

        tickets, totals = zip(*run(backend, body, world), strict=True)
        assert sorted(ticket for own in tickets for ticket in own) == list(range(world * turns))
        assert totals[0] == world * (turns // 10)

    def test_a_peer_is_a_rank_of_the_group_and_a_flag_may_be_in_the_pad(self, backend):
        def body(rank):
            group = dist.new_group([1, 2])
            words = symmem.zeros(2, dtype=torch.int64, device=backend.device)
            backend.synchronize()
            if rank != 0:
                handle = symmem.rendezvous(words, group)
                flag = handle.get_signal_pad(handle.rank, [1], torch.int64, 100)
                other = 1 - handle.rank
                assert ops.atomic_swap(words[0], rank, other, group.group_name).item() == 0
                sent = torch.full([1], 10 * rank, device=backend.plain_device)
                ops.put_with_signal(sent, handle, other, flag, 1, offset=1)
                ops.wait_until(flag, "!=", 0)
                assert words.tolist() == [3 - rank, 10 * (3 - rank)]
                with pytest.raises(
                    symmem.InvalidArgumentError, match="no rendezvous in this group"
                ):
                    ops.signal(words[0], 1, 0)
            settle(backend)

        run(backend, body, 3)

    def test_a_bad_argument_is_named_and_changes_nothing(self, backend):
        def body(rank):
            (flags, handle), (narrow, _) = shared(backend, 4), shared(backend, 2, torch.int32)
            alone = symmem.zeros(1, dtype=torch.int64, device=backend.device)
            flag, ones = flags[0], torch.ones(2, dtype=torch.int64, device=backend.plain_device)
            invalid = symmem.InvalidArgumentError
            for kind, telltale, call in [
                (TypeError, "flag must be a torch.Tensor", lambda: ops.signal(1, 1, 0)),
                (invalid, "64-bit integer, not torch.int32", lambda: ops.signal(narrow[0], 1, 0)),
                (
                    invalid,
                    "not torch.float64",
                    lambda: ops.wait_until(flag.view(torch.float64), "<", 1),
                ),
                (
                    invalid,
                    "32- or 64-bit",
                    lambda: ops.atomic_swap(narrow.view(torch.int16)[0], 1, 0),
                ),
                (invalid, "one element, but it has 4", lambda: ops.signal(flags, 1, 0)),
                (invalid, "but it has 0", lambda: ops.signal(flags[:0], 1, 0)),
                (invalid, "not in this rank's symmetric", lambda: ops.signal(ones[0], 1, 0)),
                (invalid, r"no rendezvous.*words.py:\d+", lambda: ops.atomic_swap(alone, 1, 0)),
                (invalid, "no rendezvous", lambda: ops.wait_until(alone, "==", 0)),
                (invalid, "no rendezvous", lambda: ops.put_with_signal(ones, handle, 0, alone, 1)),
                (invalid, "cmp is '=>'; expected ==", lambda: ops.wait_until(flag, "=>", 0)),
                (TypeError, "cmp must be a string", lambda: ops.wait_until(flag, 5, 0)),
                (invalid, "timeout is -1", lambda: ops.wait_until(flag, "==", 0, -1)),
                (
                    invalid,
                    "op is 'or'",
                    lambda: ops.put_with_signal(ones, handle, 0, flag, 1, op="or"),
                ),
                (invalid, "peer is 2, but", lambda: ops.signal(flag, 1, 2)),
                (invalid, "peer is -1, but", lambda: ops.atomic_fetch_add(flag, 1, -1)),
                (TypeError, "value must be an integer", lambda: ops.signal(flag, 1.0, 0)),
                (invalid, "does not fit in int64", lambda: ops.signal(flag, 2**63, 0)),
                (invalid, "does not fit in int32", lambda: ops.atomic_swap(narrow[0], 2**31, 0)),
                (invalid, "fit in uint64", lambda: ops.signal(flag.view(torch.uint64), -1, 0)),
                (
                    invalid,
                    "expected is 2147483648",
                    lambda: ops.atomic_compare_swap(narrow[0], 2**31, 0, 0),
                ),
                (
                    invalid,
                    "bytes 24 to 40",
                    lambda: ops.put_with_signal(ones, handle, 0, flag, 1, offset=3),
                ),
                (TypeError, "hdl must be", lambda: ops.put_with_signal(ones, flags, 0, flag, 1)),
            ]:
                with pytest.raises(kind, match=telltale):
                    call()
            settle(backend)
            assert not flags.any()
            assert not narrow.any()

        run(backend, body, 2)
