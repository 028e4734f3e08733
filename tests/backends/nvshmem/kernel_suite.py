"""symmem's own collective kernel, for mapped peers, on a GPU and over the double."""

import functools
import random

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import assert_all_freed
from tests.backends.contract.suite import run

from .faults import expect_a_stop, provoking, run_to_a_fault
from .ops_suite import OPS

DTYPES = [
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
]
CALLS = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
GUARD = 24  # Elements around each operand, which must not change.


def noise(seed, count, dtype):
    """Of many magnitudes, so that another order of addition would give other bits."""
    generator = torch.Generator().manual_seed(seed)
    if not dtype.is_floating_point:
        raw = torch.randint(256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8)
        return raw.view(dtype)
    values = torch.randn(2, count, generator=generator, dtype=torch.float64)
    values = (values[0] * (3 * values[1]).exp()).to(dtype)
    special = [torch.inf, torch.nan, -0.0, torch.finfo(dtype).smallest_normal / 4]
    values[seed % 7 :: 37] = special[seed % 4]
    return values


def bits(tensor):
    """Which NaN a sum gives is up to the processor."""
    tensor = tensor.cpu()
    if tensor.is_floating_point():
        tensor = tensor.masked_fill(tensor.isnan(), torch.nan)
    return tensor.view(torch.uint8)


def call(name, out, tensor, op, root):
    if name == "all_reduce":
        ops.all_reduce(tensor, op)
    elif name == "broadcast":
        ops.broadcast(tensor, root)
    elif name == "reduce_scatter":
        ops.reduce_scatter(out, tensor, op)
    else:
        getattr(ops, name)(out, tensor)


def compare_with_the_cpu(backend, rank, world, calls):
    """Random calls. A rank is late at times, and may have offsets and operands of its own."""
    shared, own = random.Random(world), random.Random(100 * world + rank)
    room = (80_000 // 8 * world + 2 * GUARD) * 8
    on_gpu, on_cpu = (
        [symmem.empty(room, dtype=torch.uint8, device=device) for _ in range(2)]
        for device in ("cuda", "cpu")
    )
    ordinary = torch.empty(room, dtype=torch.uint8, device=backend.plain_device)
    for step in range(calls):
        name, dtype, op = CALLS[step % 5], shared.choice(DTYPES), shared.choice(OPS)
        root, alike = shared.randrange(world), shared.random() < 0.7
        # One-shot for any call, for some, and for none.
        piece = shared.randrange(
            1, shared.choice([40, 3_000, 30_000, 80_000, 80_000]) // dtype.itemsize
        )
        counts = (
            piece * (world if name in ("all_gather", "all_to_all") else 1),
            piece * (world if name in ("reduce_scatter", "all_to_all") else 1),
        )
        shifts = [(shared if alike else own).randrange(GUARD) for _ in counts]
        memories = list(on_gpu)
        if not alike and own.random() < 0.5:
            memories.reverse()
        if not alike and name not in ("all_reduce", "broadcast") and own.random() < 0.5:
            memories[own.randrange(2)] = ordinary
        results = []
        for pair in (memories, on_cpu):
            wholes, operands = [], []
            for index, (memory, count, shift) in enumerate(zip(pair, counts, shifts, strict=True)):
                values = noise(1000 * step + 2 * rank + index, count + 2 * GUARD, dtype)
                wholes.append(memory.view(dtype)[: len(values)].copy_(values))
                operands.append(wholes[-1][shift : shift + count])
            backend.delay(0.003 * (own.random() < 0.2))
            call(name, *operands, op, root)
            results.append(torch.cat([bits(whole) for whole in wholes]))
        assert torch.equal(*results), (step, name, dtype, op, piece, shifts)


class KernelContract:
    @pytest.mark.parametrize("world", [2, 3, 5, 8])
    def test_random_calls_give_the_bits_of_the_cpu(self, backend, world):
        def body(rank):
            symmem.init("cuda", early_checks=world % 2 == 1)
            compare_with_the_cpu(backend, rank, world, 240 // world)

        run(backend, body, world)

    def test_many_calls_are_queued_without_waiting_and_keep_their_order(self, backend):
        def body(rank):
            symmem.init("cuda", early_checks=False)
            tensors = [symmem.zeros(n, dtype=torch.int64, device="cuda") for n in (3, 5_000)]
            ops.all_reduce(tensors[0])
            for tensor in tensors:
                tensor.fill_(1)
            if rank == 1:
                dist.barrier()  # Rank 0 has returned from all its calls by then.
            for step in range(40):
                with backend.new_stream():
                    ops.all_reduce(tensors[step % 2])
            if rank == 0:
                dist.barrier()
            backend.synchronize()
            assert all(tensor.eq(2**20).all() for tensor in tensors)

        run(backend, body, 2)

    @pytest.mark.parametrize(
        ("mistake", "telltale"),
        [
            (lambda t, rank: ops.all_reduce(t[: 4 + 39_996 * rank]), "16 bytes.*160000 bytes"),
            (lambda t, rank: ops.all_reduce(t, OPS[rank]), "float32, sum.*float32, avg"),
            (lambda t, rank: ops.broadcast(t, rank), "root 0.*root 1"),
            (lambda t, rank: ops.all_reduce(t.view(torch.int32) if rank else t), "int32"),
            (lambda t, rank: ops.all_reduce(t) if rank else ops.broadcast(t, 0), "broadcast"),
        ],
        ids=["size", "op", "root", "dtype", "name"],
    )
    def test_without_early_checks_calls_that_differ_stop_the_device(
        self, backend, mistake, telltale
    ):
        def body(rank):
            symmem.init("cuda", early_checks=False)
            tensor = symmem.full((40_000,), 1.0 + rank, device="cuda")
            with provoking(backend):
                mistake(tensor, rank)
            where = rf"kernel_suite.py:\d+.*{telltale}"
            expect_a_stop(backend, symmem.AsymmetryError, where, lambda: ops.all_reduce(tensor))

        run_to_a_fault(backend, body, 2)

    def test_without_early_checks_a_bad_argument_is_harmless_only_if_all_ranks_pass_one(
        self, backend
    ):
        def body(rank):
            symmem.init("cuda", early_checks=False)
            tensor = symmem.full((8,), 1.0, device="cuda")
            ordinary = torch.ones(4, device=backend.plain_device)
            for arguments in [(tensor, "mean"), (tensor[::2],), (ordinary,)]:
                with pytest.raises(symmem.InvalidArgumentError):
                    ops.all_reduce(*arguments)
            assert ops.all_reduce(tensor).eq(2).all()
            if rank == 0:
                with pytest.raises(symmem.InvalidArgumentError):
                    ops.all_reduce(tensor, "mean")
            else:
                with provoking(backend):
                    ops.all_reduce(tensor)
            expect_a_stop(backend, symmem.AsymmetryError, "rank 0: raised an error")

        run_to_a_fault(backend, body, 2)

    def test_a_rank_that_stays_away_stops_the_others_and_then_itself(self, backend):
        def body(rank):
            symmem.init("cuda", early_checks=False, timeout=2)
            tensor = ops.all_reduce(symmem.full((40_000,), 1.0, device="cuda"))
            if rank == 1:
                dist.barrier()
            with provoking(backend):
                ops.all_reduce(tensor)
            limit = "a peer's timeout" if rank else "2 s"
            telltale = rf"all_reduce\(160000 .*rank 1 did not join within {limit}"
            expect_a_stop(backend, symmem.PeerTimeoutError, telltale)
            if rank == 0:
                dist.barrier()

        run_to_a_fault(backend, body, 2)

    @pytest.mark.parametrize("count", [8, 100_000])
    def test_replays_and_eager_calls_mix_in_any_groups(self, backend, count):
        def body(rank):
            symmem.init("cuda", early_checks=False)
            groups = [None, None, dist.new_group([0, 1]), dist.new_group([0, 1])]
            # They are no counterparts, so all go through a lane's outbox or the staging area.
            memories = [symmem.empty(count, device="cuda") for _ in range(8)]
            tensors = memories[rank::2]
            calls = [
                functools.partial(ops.all_reduce, tensor, group=group)
                for tensor, group in zip(tensors, groups, strict=True)
            ]
            for each in calls:
                each()
            backend.synchronize()
            calls[::2] = map(backend.capture, calls[::2])
            shared, own = random.Random(0), random.Random(1 + rank)
            for _ in range(6):
                for index, tensor in enumerate(tensors):
                    tensor.fill_(10**index + rank)
                backend.synchronize()
                for each in shared.sample(calls, len(calls)):
                    with backend.new_stream():
                        backend.delay(own.choice([0, 0, 0.02]))
                        each()
                backend.synchronize()
                assert [tensor.unique().tolist() for tensor in tensors] == [
                    [3],
                    [21],
                    [201],
                    [2001],
                ]

        run(backend, body, 2)

    def test_a_collective_is_captured_before_it_has_ever_run(self, backend):
        def body(rank):
            tensor = symmem.full((8,), 1.0, device="cuda")
            replay = backend.capture(lambda: ops.all_reduce(tensor))
            for _ in range(5):
                replay()
            assert tensor.eq(32).all()

        run(backend, body, 2)

    @pytest.mark.parametrize("captured", ["all_reduce", "put", "put_signal"])
    def test_a_graph_keeps_what_it_captured_pending(self, backend, captured):
        def body(rank):
            held = [symmem.full((8,), 1.0, device="cuda")]
            address, handle = held[0].data_ptr(), symmem.rendezvous(held[0])
            calls = {
                "all_reduce": lambda: ops.all_reduce(held[0]),
                # Only one rank's graph has these.
                "put": lambda: rank or ops.put(held[0], handle, 1),
                "put_signal": lambda: rank or handle.put_signal(1),
            }
            replay = backend.capture(calls[captured])
            held.clear()
            assert_all_freed()
            if rank == 0:
                assert "a CUDA graph captured it at" in symmem.explain(handle)
            tenant = symmem.full((8,), 5.0 + rank, device="cuda")
            assert tenant.data_ptr() != address
            replay()
            backend.synchronize()
            dist.barrier()
            assert tenant.eq(5 + rank).all()
            del replay, tenant
            for _ in range(20):  # CUDA lets go on a thread of its own.
                backend.delay(0.005)
                backend.synchronize()
                symmem.collect()
            assert symmem.memory_stats("cuda").pending_allocations == 0
            assert symmem.empty(8, device="cuda").data_ptr() == address

        run(backend, body, 2)

    def test_finalize_passes_while_a_graph_is_alive(self, backend):
        def body(rank):
            held = [symmem.full((8,), 1.0, device="cuda")]
            replay = backend.capture(lambda: ops.all_reduce(held[0]))
            backend.delay(0.2 * rank)
            replay()
            held.clear()
            symmem.finalize()
            assert symmem.memory_stats().heap_bytes == 0
            tensor = symmem.full((8,), 1.0, device="cuda")
            del replay
            assert ops.all_reduce(tensor).eq(2).all()

        run(backend, body, 2)
