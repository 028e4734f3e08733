"""torch's own ops under Inductor, after install()."""

import random

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem
from torch.fx.experimental.proxy_tensor import make_fx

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


def test_a_line_keeps_only_its_largest_buffer():
    def body(rank):
        symmem.install()
        name, cpu = world(), torch.device("cpu")
        for count in (4, 64, 16):
            buffer = torch.ops.symmem.compiled_buffer([count], [1], torch.float32, cpu, "a line")
            assert torch.ops.symm_mem.one_shot_all_reduce(buffer.fill_(1), "sum", name).eq(2).all()
            del buffer
        assert [each.nbytes for each in symmem.active_allocations()] == [256]

    with compiled_bridge():
        run_ranks(body, 2, timeout=400)


def test_torchs_ops_keep_their_order_and_the_dtypes_of_their_arguments():
    def body(rank):
        symmem.install()
        name, ops = world(), torch.ops.symm_mem
        mine, token = symm_mem.empty(4).zero_(), symm_mem.empty(4).zero_()
        theirs = symm_mem.rendezvous(mine, name).get_buffer(1 - rank, [4], torch.float32)

        def peek(x):
            mine.copy_(x)
            total = ops.one_shot_all_reduce(2 * x, "sum", name)
            seen = theirs + total
            ops.two_shot_all_reduce_(token, "sum", name)
            return seen

        def peek_by_op(x):
            mine.copy_(x)
            views = ops.get_remote_tensors(mine, name)
            total = ops.one_shot_all_reduce_copy(token, 2 * x, "sum", name)
            seen = views[1 - rank] + total
            ops.one_shot_all_reduce(token, "sum", name)
            return seen

        for function in (peek, peek_by_op):
            compiled = torch.compile(function, fullgraph=True)
            assert [compiled(torch.full((4,), x))[0] for x in (1.0, 2.0)] == [5, 10]

        def reduce_tile(tile, out):
            ops.tile_reduce(tile, out, 0, name)

        tiles = symm_mem.empty(2, 2).fill_(1), symm_mem.empty(2, 2).zero_()
        torch.compile(reduce_tile)(*tiles)
        assert tiles[1].eq(0 if rank else 2).all()

        in_subgroup = symm_mem.rendezvous(mine, torch.distributed.new_group([0, 1]).group_name)
        with pytest.raises(symmem.SymmemError, match="barrier cannot be traced"):
            make_fx(lambda: in_subgroup.barrier())()

        class Dispatch(torch.nn.Module):
            def forward(self, rows, out, splits, received):
                ops.all_to_all_vdev_2d(rows, out, splits, received, name, 1)
                return out.sum()

        for fullgraph in (True, False):
            given = (
                symm_mem.empty(4).fill_(rank + 1),
                symm_mem.empty(8).zero_(),
                symm_mem.empty(2, dtype=torch.int64).fill_(2),
                symm_mem.empty(2, 2, dtype=torch.int64),
            )
            assert torch.compile(Dispatch(), fullgraph=fullgraph)(*given) == 6
            assert given[3].tolist() == [[2, 2], [0, 2]]
        with pytest.raises(symmem.SymmemError, match="all_to_all_vdev_2d cannot be in"):
            torch.export.export(Dispatch(), given).run_decompositions()

    with compiled_bridge():
        run_ranks(body, 2, timeout=400)


def test_a_gradient_that_reaches_one_of_torchs_ops_raises():
    def body(rank):
        symmem.install()
        name, ops = world(), torch.ops.symm_mem

        def shared(x):
            return symmem.empty_like(x).copy_(x)

        for op, function in {
            "two_shot_all_reduce_": lambda x: ops.two_shot_all_reduce_(shared(x), "sum", name),
            "one_shot_all_reduce": lambda x: ops.one_shot_all_reduce(shared(x), "sum", name),
            "fused_all_gather_matmul": lambda x: ops.fused_all_gather_matmul(x, [x], 0, name)[1][0],
        }.items():
            for way in (function, torch.compile(function, fullgraph=True)):
                result = way(torch.ones(2, 2, requires_grad=True))
                assert result.eq(2).all()
                with pytest.raises(symmem.SymmemError, match=rf"symm_mem.{op} at .*no gradient"):
                    result.sum().backward()

        saved = symm_mem.empty(4).fill_(1)
        loss = (torch.ones(4, requires_grad=True) * saved).sum()
        ops.two_shot_all_reduce_(saved, "sum", name)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    with compiled_bridge():
        run_ranks(body, 2, timeout=400)
