"""What signals, atomics and all_to_all_v owe streams and graphs, on a GPU and over the double."""

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from tests.backends.contract.rows import RowsContract
from tests.backends.contract.suite import run
from tests.backends.contract.words import WordContract, raise_what_is_late, shared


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

    def test_a_flags_timeout_does_not_hide_a_barriers(self, backend):
        def body(rank):
            flag, group = symmem.zeros(1, dtype=torch.int64, device="cuda"), dist.new_group([0, 1])
            handle = symmem.rendezvous(flag, group)
            if rank == 0:
                ops.wait_until(flag, "==", 1, timeout=0.3)
                handle.barrier(timeout_ms=10)
                for telltale in ("barrier", "wait_until"):
                    with pytest.raises(symmem.PeerTimeoutError, match=telltale):
                        raise_what_is_late(backend)
            dist.barrier()

        run(backend, body, 2)

    @pytest.mark.parametrize("early_checks", [True, False])
    def test_an_overflow_is_raised_by_the_next_call_and_the_group_goes_on(
        self, backend, early_checks
    ):
        def body(rank):
            symmem.init("cuda", early_checks=early_checks)
            out, tensor = (symmem.full((size,), 1.0, device="cuda") for size in (1, 2))
            splits = torch.tensor([1, 1], device=backend.plain_device)
            assert ops.all_to_all_v(out, tensor, splits).tolist() == [0, 0]
            with pytest.raises(symmem.InvalidArgumentError, match="rank 0 would receive 2 rows"):
                ops.all_reduce(tensor)
            assert ops.all_reduce(tensor).eq(2).all()

        run(backend, body, 2)
