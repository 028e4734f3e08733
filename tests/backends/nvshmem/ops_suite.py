"""symmem.ops on CUDA, on a GPU and over the double. The CPU's collectives are the reference."""

import itertools

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from tests.backends.contract.suite import run

MIB = 1 << 20
OPS = ["sum", "avg", "prod", "min", "max"]
REDUCIBLE = [
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.bool),
    *(torch.int8, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint64),
]


def sample(seed, count, dtype):
    """Floats are small integers, so that any order of reduction is exact. Integers wrap."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randint(-3, 4, (count,), generator=generator).to(dtype)
    limit = 2 if dtype is torch.bool else 256
    raw = torch.randint(limit, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    return raw.view(dtype)


def as_bytes(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8)


def place(backend, values, symmetric=True, shift=0):
    """A copy of ``values``, ``shift`` elements into its memory."""
    size = len(values) + 8
    if symmetric:
        memory = symmem.empty(size, dtype=values.dtype, device="cuda")
    else:
        memory = torch.empty(size, dtype=values.dtype, device=backend.plain_device)
    return memory[shift : shift + len(values)].copy_(values)


def check_movements(backend, group, members, piece, symmetric, shift):
    """Every collective, against what it should give. Ranks outside the group only allocate."""
    rank, ranks = dist.get_rank(), len(members)
    inputs = [sample(peer, ranks * piece, torch.int32) for peer in range(dist.get_world_size())]
    tensor = place(backend, inputs[rank], symmetric[1], shift)
    out = place(backend, torch.zeros_like(inputs[rank]), symmetric[0], shift)
    if rank not in members:
        return
    rows = torch.stack([inputs[peer] for peer in members]).view(ranks, ranks, piece)
    at = members.index(rank)

    def same(result, expected):
        assert torch.equal(result.cpu(), expected.reshape(-1))

    same(ops.all_gather(out, tensor[:piece], group), rows[:, 0])
    same(ops.all_to_all(out, tensor, group), rows[:, at])
    same(ops.reduce_scatter(out[:piece], tensor, "max", group), rows[:, at].amax(0))
    same(tensor, inputs[rank])
    if symmetric[1]:
        same(ops.all_to_all(tensor, tensor, group), rows[:, at])
        same(ops.all_gather(tensor, tensor.view(ranks, piece)[at], group), rows.diagonal().T)
        same(ops.broadcast(tensor.copy_(inputs[rank]), ranks - 1, group), rows[-1])
        same(ops.all_reduce(tensor.copy_(inputs[rank]), "min", group), rows.amin(0))


class OpsContract:
    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_collectives_on_every_kind_of_operand(self, backend, world):
        def body(rank):
            everyone = list(range(world))
            for symmetric in [(True, True), (True, False), (False, True)]:
                # The last shift differs between ranks, so the addresses are not symmetric.
                for piece, shift in [(64, 0), (1, 0), (37, 1), (64, 4 * (rank % 2))]:
                    check_movements(backend, None, everyone, piece, symmetric, shift)
            nothing = symmem.empty(0, device="cuda")
            assert ops.all_reduce(nothing) is ops.all_gather(nothing, nothing)

        run(backend, body, world)

    def test_collectives_larger_than_the_workspace(self, backend):
        def body(rank):
            piece = 7 * MIB // 2 // 3 * 2 + 1  # Each tensor is more than twice what is staged.
            check_movements(backend, None, [0, 1], piece, (True, True), 1)

        run(backend, body, 2)

    @pytest.mark.parametrize("piece", [4, 20_001])
    def test_operands_that_overlap_anyhow(self, backend, piece):
        def body(rank):
            inputs = torch.stack([sample(peer, 2 * piece + 1, torch.int32) for peer in range(2)])
            tensor, own = place(backend, inputs[rank]), inputs[:, :-1].view(2, 2, piece)[:, rank]
            for call, expected in [
                (lambda: ops.all_gather(tensor[1:], tensor[:piece]), inputs[:, :piece]),
                (lambda: ops.all_to_all(tensor[1:], tensor[:-1]), own),
                (
                    lambda: ops.reduce_scatter(tensor[1 : piece + 1], tensor[:-1], "max"),
                    own.amax(0),
                ),
            ]:
                tensor.copy_(inputs[rank])
                assert torch.equal(call().cpu(), expected.reshape(-1))

        run(backend, body, 2)

    def test_put_and_get_within_one_tensor(self, backend):
        def body(rank):
            values = sample(0, 9 * MIB, torch.uint8)  # More than is staged at a time.
            handle = symmem.rendezvous(tensor := place(backend, values))
            for move, local, offset, result, expected in [
                (ops.put, tensor[:-3], 3, tensor[3:], values[:-3]),
                (ops.put, tensor[3:], 0, tensor[:-3], values[3:]),
                (ops.get, tensor[:-3], 3, tensor[:-3], values[3:]),
                (ops.get, tensor[3:], 0, tensor[3:], values[:-3]),
            ]:
                tensor.copy_(values)
                move(local, handle, rank, offset)
                assert torch.equal(result.cpu(), expected)

        run(backend, body, 1)

    @pytest.mark.parametrize("world", [2, 3])
    def test_reductions_match_the_cpus(self, backend, world):
        def body(rank):
            for dtype, op in itertools.product(REDUCIBLE, OPS):
                values = sample(rank, 12 * world, dtype)
                tensor = place(backend, values)
                reference = symmem.empty_like(values, device="cpu").copy_(values)
                try:
                    ops.all_reduce(reference, op)
                except symmem.InvalidArgumentError:
                    with pytest.raises(symmem.InvalidArgumentError, match="cannot reduce"):
                        ops.all_reduce(tensor, op)
                    continue
                piece = ops.reduce_scatter(torch.empty_like(tensor[:12]), tensor, op)
                for result, expected in [
                    (piece, reference.view(world, 12)[rank]),
                    (ops.all_reduce(tensor, op), reference),
                ]:
                    assert torch.equal(result.cpu(), expected), (dtype, op)

            noise = torch.randn(1000, generator=torch.Generator().manual_seed(rank))
            return as_bytes(ops.all_reduce(place(backend, noise))).tolist()

        first, *others = run(backend, body, world)
        assert all(bits == first for bits in others)

    def test_subgroups_run_without_the_other_ranks(self, backend):
        def body(rank):
            memberships = [[0, 1], [2, 3], [0, 1, 3], [1], [0, 1, 2, 3]]
            for members, group in [(each, dist.new_group(each)) for each in memberships]:
                check_movements(backend, group, members, 32, (True, True), 0)
                check_movements(backend, group, members, 5, (False, True), 0)

        run(backend, body, 4)

    def test_calls_that_differ_raise_on_all_ranks_and_enter_nothing(self, backend):
        def body(rank):
            tensor = symmem.full((8,), 1.0, device="cuda")
            for mistake, telltale in [
                (lambda: ops.all_reduce(tensor[: 4 + 4 * rank]), "16 bytes.*32 bytes"),
                (lambda: ops.all_reduce(tensor, OPS[rank]), "sum on CUDA.*avg on CUDA"),
                (lambda: ops.broadcast(tensor, rank), "root 0.*root 1"),
                (lambda: ops.all_reduce(tensor.view(torch.int32) if rank else tensor), "int32"),
                (lambda: ops.all_reduce(tensor) if rank else ops.broadcast(tensor, 0), "broadcast"),
            ]:
                with pytest.raises(symmem.AsymmetryError, match=f"(?s){telltale}"):
                    mistake()
            assert ops.all_reduce(tensor).eq(2).all()

        run(backend, body, 2)

    def test_collectives_are_ordered_on_their_streams(self, backend):
        def body(rank):
            sources = [symmem.empty(64, dtype=torch.uint8, device="cuda") for _ in range(2)]
            outs = [symmem.empty(128, dtype=torch.uint8, device="cuda") for _ in range(2)]
            for index in range(2):
                with backend.new_stream():
                    # Each rank is late on a different stream, and late to stop using `out`.
                    backend.delay(0.2 * (index == rank))
                    backend.fill(outs[index], 99)
                    backend.fill(sources[index], 10 * index + rank)
                    ops.all_gather(outs[index], sources[index])
            symmem.empty(1, device="cuda")  # Its barrier must not run into theirs.
            backend.synchronize()
            for index, out in enumerate(outs):
                assert out.tolist() == [10 * index] * 64 + [10 * index + 1] * 64

        run(backend, body, 2)

    @pytest.mark.parametrize("piece", [16, 20_001])
    def test_a_graph_replays_every_collective(self, backend, piece):
        def body(rank):
            source, pieces = (symmem.zeros(count, device="cuda") for count in (piece, 2 * piece))
            plain = torch.zeros(2 * piece, device=backend.plain_device)

            def work():
                ops.all_gather(pieces, source)
                ops.all_to_all(plain, pieces)
                ops.reduce_scatter(source, plain)
                ops.all_reduce(source)
                ops.broadcast(pieces, 1)

            work()
            backend.synchronize()
            replay = backend.capture(work)
            for step in range(3):
                source.fill_(step + rank)
                replay()
                assert source.eq(4 * step + 2).all()
                assert pieces.tolist() == [step] * piece + [step + 1] * piece
                ops.all_reduce(source)  # Replays and calls may alternate.

        run(backend, body, 2)
