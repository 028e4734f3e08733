"""torch's own ops under Inductor, after install()."""

import random

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem

import symmem
from symmem.testing import assert_all_freed, run_ranks

from .support import compiled_bridge, world

pytestmark = [pytest.mark.slow, pytest.mark.every_torch, pytest.mark.with_dynamo]


def test_inductors_buffers_are_symmetric_kept_and_no_leak(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def body(rank):
        symmem.install()
        library = torch.library.Library("ours", "DEF")
        library.define("theirs(Tensor input, str group_name) -> Tensor")

        def theirs(input, group_name):
            handle = symm_mem.rendezvous(input, group_name)
            handle.barrier()
            copy = handle.get_buffer(1 - rank, input.shape, input.dtype).clone()
            handle.barrier()
            return copy

        library.impl("theirs", theirs, "CPU")
        library.impl("theirs", lambda input, group_name: torch.empty_like(input), "Meta")
        library.register_symm_mem_args("theirs", ["input"])
        name, ops = world(), torch.ops.symm_mem
        cases = [
            (lambda x: ops.one_shot_all_reduce(x * 2, "sum", name) + 1, 4, 7),
            (lambda x: ops.one_shot_all_reduce(x * 3, "sum", name) + 1, 64, 10),
            (lambda x: torch.ops.ours.theirs(x * 2, name) + 1, 8, 5 - 2 * rank),
            (lambda x: ops.two_shot_all_reduce_(symmem.empty(4).copy_(x), "sum", name) + 1, 4, 4),
        ]
        compiled = []
        for function, size, expected in cases:
            random.seed(0)
            torch.manual_seed(0)
            x = torch.full((size,), rank + 1.0)
            compiled.append((torch.compile(function, fullgraph=True), x, expected))
            compiled[-1][0](x)
        for _ in range(2):
            for _ in range(2):
                assert all(function(x).eq(expected).all() for function, x, expected in compiled)
            assert symmem.num_active_allocations() == 3
            assert_all_freed()
            symmem.finalize()
            assert symmem.memory_stats().heap_bytes == 0

    with compiled_bridge():
        run_ranks(body, 2, timeout=400)


def test_a_line_keeps_only_its_largest_buffer_and_a_sum_refuses_a_peer_view():
    def body(rank):
        symmem.install()
        name, cpu = world(), torch.device("cpu")
        for count in (4, 64, 16):
            buffer = torch.ops.symmem.compiled_buffer([count], [1], torch.float32, cpu, "a line")
            assert torch.ops.symm_mem.one_shot_all_reduce(buffer.fill_(1), "sum", name).eq(2).all()
            del buffer
        assert [each.nbytes for each in symmem.active_allocations()] == [256]

        mine = symm_mem.empty(4)
        handle = symm_mem.rendezvous(mine, name)
        peeking = torch.compile(
            lambda t: torch.ops.symm_mem.two_shot_all_reduce_(mine, "sum", name) + t,
            fullgraph=True,
            backend="aot_eager",
        )
        with pytest.raises(RuntimeError, match="a view of a peer's memory"):
            peeking(handle.get_buffer(1 - rank, [4], torch.float32))

    with compiled_bridge():
        run_ranks(body, 2, timeout=400)
