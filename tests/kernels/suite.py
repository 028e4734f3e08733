"""The kernels of portable.py and of the examples, under the interpreter and on GPUs."""

import importlib

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import assert_all_freed
from tests.backends.contract.model import paused_collector
from tests.backends.contract.suite import run


def shared(backend, values):
    tensor = symmem.empty(values.shape, dtype=values.dtype, device=backend.device).copy_(values)
    symmem.rendezvous(tensor).barrier()
    return tensor


def values_of(rank, count, dtype=torch.float32):
    return (torch.arange(count) % 3 + 1 + rank).to(dtype)


class TritonContract:
    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_put_and_get_and_nothing_is_left_for_the_collector(self, backend, world):
        def body(rank):
            from . import portable

            with paused_collector():
                for dtype in (torch.bfloat16, torch.bool, torch.int64):
                    source = shared(backend, values_of(rank, 9, dtype))
                    dest = shared(backend, torch.zeros(12, dtype=dtype))
                    portable.pass_on[(1,)](dest[1:], source, 9)
                    assert torch.equal(dest[1:10].cpu(), values_of((rank - 1) % world, 9, dtype))
                    assert not dest[[0, 10, 11]].any()
                    plain = torch.zeros(18, dtype=dtype, device=backend.device)
                    portable.fetch[(1,)](plain, src=source, n=9, num_warps=2)
                    expected = [values_of(each, 9, dtype) for each in ((rank + 1) % world, rank)]
                    assert torch.equal(plain.cpu(), torch.cat(expected))
                del source, dest
                assert symmem.num_active_allocations() == 0

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_signals_act_once_and_programs_wait_for_each_other(self, backend, world):
        def body(rank):
            from . import portable

            source, dest = shared(backend, values_of(rank, 24)), shared(backend, torch.zeros(24))
            flags = symmem.rendezvous(dest).get_signal_pad(rank, [3], torch.int64, 64)
            word = shared(backend, torch.zeros(1, dtype=torch.int32))
            seen = torch.zeros(3, device=backend.device)
            portable.hand_over[lambda given: (len(given["seen"]),)](
                seen, dest, source, flags, word, 8
            )
            assert torch.equal(seen.cpu(), values_of((rank - 1) % world, 24).view(3, 8).sum(1))
            assert (flags.tolist(), word.item()) == ([7] * 3, -3)

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_ptr_gives_the_handles_addresses(self, backend, world):
        def body(rank):
            from . import portable

            tensor = shared(backend, values_of(rank, 2))
            out = torch.zeros(4, device=backend.device)
            addresses = torch.zeros(4, dtype=torch.int64, device=backend.device)
            portable.gather_firsts[(1,)](out, addresses, tensor[1:], 4)
            starts = symmem.rendezvous(tensor).buffer_ptrs
            assert out.tolist() == [2 + peer % world for peer in range(4)]
            assert addresses.tolist() == [starts[peer % world] + 4 for peer in range(4)]
            portable.local_only[(1,)](addresses)
            assert addresses[0] == 3

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_ptr_of_a_block_and_contended_halves(self, backend, world):
        def body(rank):
            from . import portable

            tensor, halves = (
                shared(backend, values_of(rank, 4)),
                shared(backend, torch.zeros(3).half()),
            )
            out = torch.zeros(4, device=backend.device)
            portable.add_up[(1,)](out, tensor, halves, world)
            assert torch.equal(out.cpu(), sum(values_of(peer, 4) for peer in range(world)))
            assert rank or halves.tolist() == [600 * world, 300 * world, 0]

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2, 3])
    def test_collectives_match_torch(self, backend, world):
        def body(rank):
            from . import portable

            for dtype, operation, reference in [
                (torch.float32, "sum", torch.sum),
                (torch.bfloat16, "Max", torch.amax),
                (torch.int64, "prod", torch.prod),
                (torch.uint8, "min", torch.amin),
            ]:
                inputs = torch.stack([values_of(peer, 5 * world, dtype) for peer in range(world)])
                outs = [shared(backend, torch.zeros(n, dtype=dtype)) for n in (5 * world, 5, 5)]
                portable.collectives[(1,)](*outs, shared(backend, inputs[rank]), 5, operation)
                swapped, copied, reduced = (each.cpu() for each in outs)
                assert torch.equal(swapped.view(world, 5), inputs.view(world, world, 5)[:, rank])
                assert torch.equal(copied, inputs[-1, :5])
                assert torch.equal(reduced, reference(inputs[:, :5], 0))

        run(backend, body, world)

    @pytest.mark.parametrize("world", [1, 2, 4])
    @pytest.mark.parametrize("example", ["one_shot_all_reduce", "moe_kernels", "producer_consumer"])
    def test_the_examples(self, backend, example, world):
        def body(rank):
            importlib.import_module(f"examples.{example}").main(backend.device)
            assert_all_freed()
            dist.barrier()

        run(backend, body, world)
