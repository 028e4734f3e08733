"""No call goes outside a tensor's storage, and no count of bytes wraps."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import symmem
from symmem import ops
from symmem._base import compat
from symmem._torch.bridge.kernels import KERNELS
from symmem.testing import run_ranks
from tests.torch.bridge.support import compiled_bridge

pytestmark = pytest.mark.every_torch
COUNT = 1 << 16


def cut_short(count, dtype=torch.float32):
    """Tensors of that many elements, each in a storage that is too small in another way."""
    for start, kept in [(0, 0), (16, 0), (16, 4), (0, count * dtype.itemsize - 1)]:
        tensor = torch.ones(start + count, dtype=dtype)[start:]
        tensor.untyped_storage().resize_(kept)
        yield tensor
    for grown in symmem.zeros(1, dtype=dtype), torch.frombuffer(bytearray(8), dtype=dtype)[:1]:
        with contextlib.suppress(RuntimeError):
            grown.resize_(count)
        if grown.numel() == count:  # torch has kept the shape that it refused.
            yield grown


def test_every_call_refuses_a_short_storage_on_all_ranks_and_the_group_goes_on():
    def body(rank):
        whole, flag = symmem.full((2 * COUNT,), 7.0), symmem.zeros(1, dtype=torch.int64)
        handle, half, splits = symmem.rendezvous(whole), whole[:COUNT], torch.tensor([1, 1])
        symmem.rendezvous(flag)
        collectives = [
            lambda tensor: ops.all_gather(whole, tensor),
            lambda tensor: ops.reduce_scatter(tensor, whole),
            lambda tensor: ops.all_to_all(tensor, half),
            lambda tensor: ops.all_to_all_v(half, tensor, splits),
            lambda tensor: ops.all_to_all_v(tensor, half, splits),
            dist.all_reduce,
        ]
        for short in cut_short(COUNT):
            neighbour = symmem.full((4,), 7.0)
            for call in collectives:
                error = symmem.AsymmetryError if rank else symmem.InvalidArgumentError
                with pytest.raises(error, match="memory of its own"):
                    call(torch.zeros(COUNT) if rank else short)
            for one_sided in ops.put, ops.get:
                with pytest.raises(symmem.InvalidArgumentError, match="memory of its own"):
                    one_sided(short, handle, 1 - rank)
            with pytest.raises(symmem.InvalidArgumentError, match="memory of its own"):
                ops.put_with_signal(short, handle, 1 - rank, flag, 1)
            assert neighbour.eq(7).all()
        for short in cut_short(2, torch.int64):
            with pytest.raises(symmem.InvalidArgumentError, match=r"splits .*memory of its own"):
                ops.all_to_all_v(half, whole[COUNT:], short)
        assert ops.all_reduce(whole).eq(14).all()
        assert flag.item() == 0

    run_ranks(body, 2, backend="symmem")


def test_torchs_own_ops_refuse_a_short_storage_too():
    def body(rank):
        symmem.install()
        op, group = torch.ops.symm_mem, dist.group.WORLD.group_name
        whole = symm_mem.empty(COUNT).fill_(1)
        handle = symm_mem.rendezvous(whole, group)
        calls = [
            lambda tensor: op.one_shot_all_reduce_out(whole, "sum", group, tensor),
            lambda tensor: op.two_shot_all_reduce_out(whole, "sum", group, tensor),
            lambda tensor: op.one_shot_all_reduce_copy(whole, tensor, "sum", group),
            lambda tensor: op._low_contention_all_gather(tensor, group),
            lambda tensor: op.fused_all_gather_matmul(whole.view(1, -1), [tensor], 0, group),
        ]
        for short in cut_short(COUNT):
            for call in calls[:-1]:
                error = symmem.AsymmetryError if rank else symmem.InvalidArgumentError
                with pytest.raises(error, match="memory of its own"):
                    call(torch.zeros(COUNT) if rank else short)
            with pytest.raises(symmem.InvalidArgumentError, match=r"Bs .*memory of its own"):
                calls[-1](short)
            if hasattr(symm_mem, "get"):
                with pytest.raises(symmem.InvalidArgumentError, match="memory of its own"):
                    symm_mem.get(short, handle, 1 - rank)
        assert op.one_shot_all_reduce(whole.fill_(1), "sum", group).eq(2).all()
        for name in KERNELS.keys() & set(dir(op)):  # By that name, a refusal finds its group.
            parameters = compat.parameters_of(getattr(op, name).default)
            assert [each for each in parameters if "group" in each] in ([], ["group_name"])

    with compiled_bridge():
        run_ranks(body, 2)


def test_a_word_or_a_tensor_that_has_come_to_lie_in_another_allocation_is_refused():
    def body(rank):
        symmem.install()
        with symmem.use_mem_pool(symmem.MemPool(), capture=True):
            words = torch.zeros(COUNT, dtype=torch.int64)
            stray = words[COUNT // 4]
            words.untyped_storage().resize_(8)
            neighbour = torch.zeros(COUNT // 2, dtype=torch.int64)
        symmem.rendezvous(neighbour)
        assert 0 <= stray.data_ptr() - neighbour.data_ptr() < neighbour.nbytes
        with pytest.raises(symmem.InvalidArgumentError, match="storage has only 8 bytes"):
            ops.atomic_fetch_add(stray, 1, 0)
        with pytest.raises(symmem.InvalidArgumentError, match="storage has only 8 bytes"):
            ops.broadcast(stray, 0)
        assert not neighbour.any()
        # torch allocates for the number of elements, whatever the strides reach.
        cpu = torch.device("cpu")
        gappy = symm_mem._SymmetricMemory.empty_strided_p2p([4], [COUNT], torch.float32, cpu)
        with pytest.raises(symmem.InvalidArgumentError, match="past the end of the 16 bytes"):
            dist.all_reduce(gappy)

    with compiled_bridge():
        run_ranks(body, 1, backend="symmem")


def test_a_size_that_would_wrap_is_refused_on_all_ranks():
    def body(rank):
        one, none = torch.ones(1), torch.zeros(0)
        calls = [
            (lambda given: dist.all_gather_into_tensor(torch.zeros(2), given), 2**62 + 1, 1),
            (lambda given: dist.all_gather_into_tensor(none, given), 2**61, 0),
            (lambda given: dist.reduce_scatter_tensor(one.clone(), given), 2**62 + 2, 2),
            (lambda given: dist.all_to_all_single(torch.zeros(2), given), 2**62 + 2, 2),
        ]
        for call, huge, right in calls:
            error = symmem.AsymmetryError if rank else symmem.InvalidArgumentError
            with pytest.raises(error, match="too large"):
                call(one.expand(right if rank else huge))
        with pytest.raises(symmem.InvalidArgumentError, match="too large"):
            dist.send(one.expand(2**62 + 1), 1 - rank)
        rows = symmem.empty(0, 1)
        with pytest.raises(symmem.InvalidArgumentError, match="too large"):
            ops.all_to_all_v(rows, torch.empty(0, 2**62 + 1), torch.tensor([0, 0]))
        dist.all_reduce(one)
        assert one.item() == 2

    run_ranks(body, 2, backend="symmem")
