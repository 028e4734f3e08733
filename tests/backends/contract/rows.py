"""all_to_all_v, as any back end must do it."""

import random

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import assert_all_freed

from .suite import run

UNTOUCHED = 111


def rows_of(sender, step, count, width):
    generator = torch.Generator().manual_seed(1000 * step + sender)
    return torch.randint(100, (count, width), generator=generator, dtype=torch.uint8)


def exchange(backend, memories, matrix, width, step, shifts=(0, 0), spare=2):
    """One call, checked. ``matrix`` has each sender's splits, and ``memories`` are bytes."""
    rank = dist.get_rank()
    incoming = [splits[rank] for splits in matrix]
    inputs = [rows_of(s, step, sum(splits) + spare, width) for s, splits in enumerate(matrix)]
    expected = [inputs[s][sum(splits[:rank]) :][: splits[rank]] for s, splits in enumerate(matrix)]
    out, tensor = (
        memory[shift:][: count * width].view(count, width)
        for memory, shift, count in zip(
            memories, shifts, (sum(incoming) + spare, len(inputs[rank])), strict=True
        )
    )
    out.fill_(UNTOUCHED)
    tensor.copy_(inputs[rank])
    rest = out[sum(incoming) :].clone()
    splits = torch.tensor(matrix[rank], device=backend.plain_device)
    received = ops.all_to_all_v(out, tensor, splits)
    assert (received.dtype, received.device) == (torch.int64, splits.device)
    assert received.tolist() == incoming
    assert torch.equal(out.cpu(), torch.cat([*expected, rest.cpu()])), (step, matrix, width, shifts)


def memories_of(backend, nbytes):
    symmetric = [symmem.empty(nbytes, dtype=torch.uint8, device=backend.device) for _ in range(2)]
    return (*symmetric, torch.empty(nbytes, dtype=torch.uint8, device=backend.plain_device))


class RowsContract:
    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_random_splits_on_every_kind_of_operand(self, backend, world):
        def body(rank):
            if backend.device == "cuda":
                symmem.init("cuda", early_checks=world % 2 == 1)
            shared, own = random.Random(world), random.Random(100 * world + rank)
            first, second, plain = memories_of(backend, 1 << 20)
            kinds = [(first, second), (first, plain), (plain, first), (first, first)]
            for step in range(48):
                most, width = shared.choice([0, 3, 3, 200]), shared.choice([0, 1, 7, 16, 1024])
                matrix = [
                    [shared.choice([0, shared.randint(0, most), most]) for _ in range(world)]
                    for _ in range(world)
                ]
                # Ranks may differ, so long as each has a symmetric out.
                mixed = own.choice([kinds[0], kinds[1], kinds[3], (second, first)])
                memories = kinds[step % 6] if step % 6 < 4 else mixed
                shifts = (own.choice([0, 0, 5, 16]), own.choice([0, 0, 3, 48]))
                exchange(backend, memories, matrix, width, step, shifts, step % 3)
            del first, second, plain, kinds, mixed, memories
            assert_all_freed()

        run(backend, body, world)

    def test_pieces_larger_than_the_workspace(self, backend):
        def body(rank):
            first, second, plain = memories_of(backend, 20 << 20)
            for step, memories in enumerate([(first, second), (first, plain), (plain, first)]):
                exchange(backend, memories, [[5, 9000], [70, 8000]], 1025, step, (1, 2))

        run(backend, body, 2)

    def test_bad_splits_write_nothing_and_raise_on_all_ranks(self, backend):
        def body(rank):
            out = symmem.full((4, 2), 9.0, device=backend.device)
            tensor = symmem.full((3, 2), float(rank), device=backend.device)
            for matrix, telltale in [
                ([[0, 3], [1, 2]], "rank 1 would receive 5 rows, but its out has 4"),
                ([[1, 1], [2, -1]], r"rank 1's splits\[1\] is negative: -1"),
                (
                    [[2, 2], [0, 0]],
                    "rank 0's splits add up to at least 4 rows, but its tensor has 3",
                ),
                (
                    [[1, 2**63 - 1], [0, 0]],
                    "rank 0's splits add up to at least 9223372036854775807",
                ),
            ]:
                splits = torch.tensor(matrix[rank], device=backend.plain_device)
                with pytest.raises(
                    symmem.InvalidArgumentError, match=rf"rows.py:\d+ wrote nothing: {telltale}"
                ):
                    ops.all_to_all_v(out, tensor, splits)
                assert out.eq(9).all()
            splits = torch.tensor([2, 1], device=backend.plain_device)
            assert ops.all_to_all_v(out, tensor, splits).tolist() == [2 - rank] * 2
            assert out[:, 0].tolist() == [[0, 0, 1, 1], [0, 1, 9, 9]][rank]

        run(backend, body, 2)

    def test_one_ranks_bad_argument_is_raised_on_all(self, backend):
        def body(rank):
            out, tensor = (symmem.zeros(4, 2, device=backend.device) for _ in range(2))
            splits = torch.tensor([1, 1], device=backend.plain_device)
            plain = torch.zeros(4, 2, device=backend.plain_device)
            for arguments, telltale in [
                ((out, tensor, [1, 1]), "splits must be a torch.Tensor"),
                ((out, tensor, splits.int()), "splits must be int64, not int32"),
                ((out, tensor, splits[:1]), "splits has 1 elements, but the group has 2"),
                ((out.view(2, 4), tensor, splits), "a row of out has 4 elements"),
                (
                    (out.view(2, 4), tensor.view(2, 4), splits),
                    r"(?s)rows of 8 bytes.*rows of 16 bytes",
                ),
                ((out[0, 0], tensor, splits), "out has no dimension"),
                ((out.view(torch.int32), tensor, splits), "out is int32"),
                ((out, tensor.T, splits), "tensor must be contiguous"),
                ((plain, plain.clone(), splits), "neither out nor tensor"),
            ]:
                with pytest.raises((symmem.SymmemError, TypeError), match=telltale):
                    ops.all_to_all_v(*(arguments if rank else (out, tensor, splits)))
            assert ops.all_to_all_v(out, tensor, splits).tolist() == [1, 1]

        run(backend, body, 2)
