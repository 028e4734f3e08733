"""What signals, atomics and all_to_all_v owe streams and graphs, on a GPU and over the double."""

import itertools

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from tests.backends.contract.rows import RowsContract
from tests.backends.contract.suite import run
from tests.backends.contract.words import COMPARISONS, WordContract, shared

from .faults import expect_a_stop, provoking, run_to_a_fault


class OneSidedContract(WordContract, RowsContract):
    def test_the_calls_only_queue_work_and_a_graph_replays_them(self, backend):
        def body(rank):
            symmem.init("cuda", early_checks=False)
            (words, _), (inbox, handle) = shared(backend, 2), shared(backend, 4)
            flag, counter = words
            out, peer = symmem.zeros(4, dtype=torch.int64, device="cuda"), 1 - rank
            source = torch.full([4], 1 + rank, device=backend.plain_device)
            splits, results = torch.tensor([1, 1], device=backend.plain_device), []

            def work():
                ops.put_with_signal(source, handle, peer, flag, 1)
                ops.wait_until(flag, "==", 1)
                ops.signal(flag, 0, rank)
                results[:] = [ops.atomic_fetch_add(counter, 1, peer)]
                results.append(ops.all_to_all_v(out, inbox, splits))

            work()
            backend.synchronize()
            if rank == 1:
                dist.barrier()  # Rank 0 has returned from all its calls by then.
            work()
            if rank == 0:
                dist.barrier()
            backend.synchronize()
            replay = backend.capture(work)
            for step, counts in enumerate([[2, 0], [0, 1], [1, 2]], 2):
                splits.copy_(torch.tensor(counts))
                source.fill_(10 * step + rank)
                replay()
                assert [each.tolist() for each in results] == [step, [counts[rank]] * 2]
                expected = [10 * step + 1] * counts[rank] + [10 * step] * counts[rank]
                assert out.tolist()[: len(expected)] == expected

        run(backend, body, 2)

    # On the CPU a program goes on after these errors. The two tests below take their place.
    test_each_comparison_waits_just_when_it_should_and_a_timeout_spoils_nothing = None
    test_bad_splits_write_nothing_and_raise_on_all_ranks = None

    def test_a_comparison_that_holds_passes_and_one_that_does_not_stops_the_device(self, backend):
        def body(rank):
            flag, _ = shared(backend, 1)
            for dtype, now, others in [
                (torch.int64, -1, (-2, -1, 1)),
                (torch.uint64, 2**63, (1, 2**63, 2**64 - 1)),
            ]:
                ops.signal(flag.view(dtype), now, rank)
                for (name, compare), value in itertools.product(COMPARISONS.items(), others):
                    if compare(now, value):
                        ops.wait_until(flag.view(dtype), name, value, timeout="5 ms")
            with provoking(backend):
                ops.wait_until(flag, ">", -1, timeout="5 ms")
            telltale = rf"\(> -1\) at .*device_suite.py:\d+.* still {-(2**63)} after 0.005"
            expect_a_stop(backend, symmem.PeerTimeoutError, telltale)

        run_to_a_fault(backend, body, 1)

    @pytest.mark.parametrize(
        ("matrix", "telltale"),
        [
            ([[0, 3], [1, 2]], "rank 1 would receive 5 rows, but its out has 4"),
            ([[1, 1], [2, -1]], r"rank 1's splits\[1\] is negative: -1"),
            ([[2, 2], [0, 0]], "rank 0's splits add up to at least 4 rows, but its tensor has 3"),
        ],
        ids=["overflow", "negative", "short"],
    )
    def test_bad_splits_stop_the_devices_of_all_ranks(self, backend, matrix, telltale):
        def body(rank):
            out, tensor = (symmem.zeros(rows, 2, device="cuda") for rows in (4, 3))
            splits = torch.tensor(matrix[rank], device=backend.plain_device)
            nothing = splits * 0
            ops.all_to_all_v(out, tensor, nothing)  # Loading its kernel waits for the device.
            with provoking(backend):
                ops.all_to_all_v(out, tensor, splits)
            where = rf"device_suite.py:\d+ wrote nothing: {telltale}"
            expect_a_stop(backend, symmem.InvalidArgumentError, where)

        run_to_a_fault(backend, body, 2)
