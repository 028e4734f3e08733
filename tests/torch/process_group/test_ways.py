"""A group tries every way to move data in its first calls of each kind and size."""

import pytest
import torch
import torch.distributed as dist

import symmem
from tests.support import kernel
from tests.support.ranks import run_on
from tests.torch.process_group.programs import all_gather_single, reduce_scatter_single


@pytest.mark.parametrize(
    ("hosts", "count", "calls", "forbidden"),
    [
        ("aa", 6_000, 25, False),
        ("aa", 100_003, 60, False),
        ("aa", 100_003, 60, True),
        ("aaa", 100_003, 60, False),
        ("aa", 1_100_003, 90, False),
    ],
)
def test_every_way_gives_the_same_bits(hosts, count, calls, forbidden):
    def body(rank):
        size = len(hosts)
        if forbidden and rank == 1:
            kernel.forbid_reading_other_processes()
        seeded = torch.Generator().manual_seed(1)
        # Each call takes a window that starts one element later, so stale bytes would show.
        every = torch.randn(size, size * count + calls, generator=seeded)
        total = sum(every[1:], every[0])
        out, inbox = torch.empty(size * count), symmem.empty(size * count)
        handle = symmem.rendezvous(inbox)
        before, after = (rank - 1) % size, (rank + 1) % size
        for call in range(calls):
            window = slice(call, call + size * count)
            of, own = every[:, window], slice(rank * count, (rank + 1) * count)

            dist.all_reduce(out.copy_(of[rank]))
            assert torch.equal(out, total[window])
            reduce_scatter_single(out[:count], of[rank])
            assert torch.equal(out[:count], total[window][own])
            dist.broadcast(out.copy_(of[rank]), call % size)
            assert torch.equal(out, of[call % size])
            all_gather_single(out, of[rank, :count])
            assert torch.equal(out.view(size, count), of[:, :count])
            dist.all_to_all_single(out, of[rank])
            assert torch.equal(out.view(size, count), of[:, own])

            sending = dist.isend(of[rank], after)
            dist.recv(out, before)
            sending.wait()
            assert torch.equal(out, of[before])
            symmem.ops.put(of[rank], handle, after)
            handle.barrier()
            assert torch.equal(inbox, of[before])

    run_on(hosts, body, timeout=120)


def test_ranks_with_uneven_pieces_agree_on_the_way():
    def body(rank):
        seeded = torch.Generator().manual_seed(2)
        for call in range(150):
            sizes = torch.tensor([0, 7, 3_000, 40_000])[torch.randint(4, (3, 3), generator=seeded)]

            def piece(sender, receiver, sizes=sizes, call=call):
                return torch.arange(sizes[sender, receiver]) + 3 * sender + receiver + 9 * call

            expected = torch.cat([piece(sender, rank) for sender in range(3)])
            sent = torch.cat([piece(rank, receiver) for receiver in range(3)])
            out = torch.zeros_like(expected)
            dist.all_to_all_single(out, sent, sizes[:, rank].tolist(), sizes[rank].tolist())
            assert torch.equal(out, expected)

    run_on("aaa", body, timeout=120)
