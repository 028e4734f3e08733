"""What counts as an access, and which bytes it touches."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import assert_no_leaks, assert_no_races, run_ranks
from tests.races.support import ACCESS, World, check, collector, report_of, reports, unless

INDEX = torch.tensor([1, 3])
MASK = torch.eye(8, dtype=torch.bool)


def in_inference_mode(function):
    return lambda t: torch.inference_mode()(function)(t)


def backward_through(t):
    weight = torch.ones(8, 8, requires_grad=True)
    loss = (weight * t).sum()
    dist.barrier()
    return loss


def under_a_leak_check(t):
    with assert_no_leaks(track="all"):
        t.t().reshape(-1)


def integers(t):
    return t[0].view(torch.int64)


READS = {
    "sum": torch.sum,
    "as the second operand": lambda t: torch.ones(8, 8) @ t,
    "copy_ from": lambda t: torch.empty(8, 8).copy_(t),
    "in a list": lambda t: torch.cat([torch.ones(8, 8), t]),
    "a view's item": lambda t: t[1, 1].item(),
    "bool": lambda t: bool(t[1, 1]),
    "tolist": lambda t: t.tolist(),
    "print": str,
    "torch.save": lambda t: torch.save(t, io.BytesIO()),
    "pickle": pickle.dumps,
    "format": lambda t: f"{t[1, 1]:.2f}",
    "in a list of numbers": lambda t: torch.tensor([t[1, 1]]),
    "as a list of integers": lambda t: torch.tensor([integers(t)[0]]),
    "as a list of truths": lambda t: torch.tensor([integers(t)[0]], dtype=torch.bool),
    "as a list of complex numbers": lambda t: torch.tensor([t[1, 1]], dtype=torch.cfloat),
    "as a list of rows": lambda t: torch.tensor([t[0, :1], t[1, :1]]),
    "as an index": lambda t: torch.ones(2)[integers(t)[0]],
    "as a list of indices": lambda t: torch.ones(2)[[integers(t)[0]]],
    "as the end of a slice": lambda t: torch.ones(2)[: integers(t)[0]],
    "as a size": lambda t: torch.ones(integers(t)[0], 2),
    "as a scalar": lambda t: torch.add(INDEX * 1.0, 1, alpha=t[1, 1]),
    "as a start": lambda t: torch.ones(2).narrow(0, integers(t)[0], 1),
    "tensor_split": lambda t: torch.ones(8).tensor_split(integers(t)),
    "tensor_split in inference mode": in_inference_mode(lambda t: MASK.tensor_split(integers(t))),
    "lengths": lambda t: torch.ctc_loss(
        torch.ones(2, 4, 2), INDEX[:0], integers(t), torch.zeros(4, dtype=torch.int64)
    ),
    "a storage's item": lambda t: t.untyped_storage()[5],
    "a storage's tolist": lambda t: t.untyped_storage().tolist(),
    "a storage's clone": lambda t: t.untyped_storage().clone(),
    "a saved storage": lambda t: torch.save(t.untyped_storage(), io.BytesIO()),
    "a sparse tensor's values": lambda t: torch.sparse_coo_tensor(
        INDEX[None], t[0, :2], (4,), check_invariants=False
    ).to_dense(),
    "numpy": lambda t: t.numpy().sum(),
    "__array__": lambda t: np.testing.assert_allclose(t, np.asarray(t)),
    "DLPack": lambda t: np.from_dlpack(t).sum(),
    "a capsule": torch.utils.dlpack.to_dlpack,
    "deepcopy": copy.deepcopy,
    "another dtype": lambda t: t.view(torch.uint8).max(),
    "equal": lambda t: torch.equal(t, t),
    "a reshape that copies": lambda t: t.t().reshape(-1),
    "the same in inference mode": in_inference_mode(lambda t: t.t().reshape(-1)),
    "the same under a leak check": under_a_leak_check,
    "a Parameter": lambda t: torch.nn.Parameter(t).norm(),
    "index": lambda t: t[INDEX],
    "embedding": lambda t: torch.nn.functional.embedding(INDEX, t),
}
WRITES = {
    "fill_": lambda t: t.fill_(1),
    "+=": lambda t: t.add_(1),
    "setitem": lambda t: t.__setitem__((1, 1), 5),
    "out=": lambda t: torch.mm(torch.ones(8, 8), torch.ones(8, 8), out=t),
    "foreach": lambda t: torch._foreach_zero_([t]),
    "random": torch.nn.init.normal_,
    "through .data": lambda t: t.data.zero_(),
    "in inference mode": in_inference_mode(lambda t: t.copy_(torch.ones(8))),
    "apply_": lambda t: t.apply_(abs),
    "a storage's fill_": lambda t: t.untyped_storage().fill_(1),
    "a storage's byteswap": lambda t: t.untyped_storage().byteswap(t.dtype),
    "running statistics": lambda t: torch.batch_norm(
        torch.randn(4, 8), None, None, t[0], t[1], True, 0.1, 1e-5, False
    ),
}
NEITHER = {
    "views": lambda t: (t[1:], t.t(), t.view(-1), t.chunk(2), t.detach(), t.expand(2, 8, 8)),
    "a reshape that is a view": lambda t: (t.reshape(-1), t.contiguous(), t.to(t.dtype)),
    "the same in inference mode": in_inference_mode(lambda t: (t.reshape(-1), t.flatten())),
    "a view in place": lambda t: t[:].t_().unsqueeze_(0),
    "shapes": lambda t: (t.shape, len(t), t.stride(), t.data_ptr(), t.is_same_size(t)),
    "factories": lambda t: (torch.empty_like(t), torch.zeros_like(t), t.new_ones(3)),
    "symmem.empty_like": symmem.empty_like,
    "torch.from_dlpack": torch.from_dlpack,
    "as a pattern": lambda t: (torch.ones(64).view_as(t), torch.ones(1).type_as(t)),
    "no elements": lambda t: (t[:0].sum(), t[:, :0].zero_(), t[INDEX[:0]]),
}


def against(theirs, ours):
    """Rank 0 does `ours` to its tensor, while rank 1 does `theirs` to the same."""
    return lambda w: theirs(w.on(0)) if w.rank else ours(w.t)


@pytest.mark.every_torch
def test_torch_operators():
    tables = {"read": READS, "write": WRITES, None: NEITHER}
    programs = {
        (kind, name, rival): against(torch.sum if rival == "read" else torch.Tensor.zero_, function)
        for kind, table in tables.items()
        for name, function in table.items()
        for rival in ("read", "write")
    }
    for (kind, name, rival), report in reports(programs).items():
        found = {int(rank): kind for kind, rank, _, _ in ACCESS.findall(report or "")}
        races = kind is not None and "write" in (kind, rival)
        assert found == ({0: kind, 1: rival} if races else {}), (name, report)


def zeroing(*index):
    return lambda t: t[index].zero_()


ALL = slice(None)
EVEN, ODD = slice(0, None, 2), slice(1, None, 2)
COLUMN = INDEX.view(2, 1)
#: Two accesses, and the first bytes that they share.
PRECISION = {
    "halves": (zeroing(slice(4)), zeroing(slice(4, 8)), None),
    "halves that overlap": (zeroing(slice(5)), zeroing(slice(4, 8)), (128, 160)),
    "interleaved columns": (zeroing(ALL, EVEN), zeroing(ALL, ODD), None),
    "a row and a column": (zeroing(2), zeroing(ALL, 5), (84, 88)),
    "a chessboard": (zeroing(EVEN, ODD), zeroing(ODD, ODD), None),
    "tiles side by side": (zeroing(slice(4), slice(4)), zeroing(slice(4), slice(4, 8)), None),
    "tiles with a corner": (
        *(zeroing(slice(4), slice(4)), zeroing(slice(3, 8), slice(3, 8))),
        (108, 112),
    ),
    "the diagonal and its neighbour": (lambda t: t.diag(), lambda t: t.diagonal(1).zero_(), None),
    "a transposed row": (lambda t: t.t()[2].zero_(), zeroing(ALL, 3), None),
    "two bytes of a float": (
        *(lambda t: t.view(torch.uint8)[0, 0].zero_(), lambda t: t.view(torch.uint8)[0, 1].zero_()),
        None,
    ),
    "one byte of a float": (lambda t: t.view(torch.uint8)[0, 6].zero_(), zeroing(0, 1), (6, 7)),
    "an expanded row": (lambda t: t[0].expand(8, 8).sum(), zeroing(slice(1, 8)), None),
    "rows by index": (lambda t: t[INDEX], zeroing(2), None),
    "the same rows by index": (lambda t: t[INDEX], zeroing(3), (96, 128)),
    "a negative index": (lambda t: t[-INDEX], zeroing(7, 0), (224, 228)),
    "columns by index": (lambda t: t.index_select(1, INDEX), zeroing(ALL, 2), None),
    "index_put_": (lambda t: t.__setitem__((INDEX, INDEX), 1), zeroing(1, 3), None),
    "index_add_": (lambda t: t.index_add_(0, INDEX, torch.ones(2, 8)), zeroing(EVEN), None),
    "a mask": (lambda t: t.__setitem__(MASK, 1), zeroing(0, 1), None),
    "the same by a mask": (lambda t: t.masked_select(MASK), zeroing(1, 1), (36, 40)),
    "gather": (lambda t: t.gather(1, COLUMN), zeroing(0, 3), None),
    "scatter_": (lambda t: t.scatter_(1, COLUMN, 1.0), zeroing(1, 3), (44, 48)),
    "a saved row": (lambda t: torch.save(t[0], io.BytesIO()), zeroing(1), None),
    "an exported column": (lambda t: t[:, 0].numpy().fill(1), zeroing(ALL, 1), None),
    "take": (lambda t: t.t().take(INDEX), zeroing(3, 0), (96, 100)),
}


@pytest.mark.every_torch
def test_precision_is_to_the_byte():
    found = reports({name: against(*case[:2]) for name, case in PRECISION.items()})
    for name, (_, _, shared) in PRECISION.items():
        if shared is None:
            assert found[name] is None, f"{name}: {found[name]}"
        else:
            assert "bytes {} to {} of rank 0's copy".format(*shared) in (found[name] or ""), name


CASES, case = collector()


@case
def backward_reads_what_forward_saved(w, racy):
    loss = backward_through(w.t)
    loss.backward()  # race
    unless(racy)
    w.on(w.next).zero_()  # race


@case
def backward_writes_a_gradient(w, racy):
    weight = torch.ones(8, 8, requires_grad=True)
    weight.grad = w.t
    weight.sum().backward()  # race
    unless(racy)
    w.on(w.next).sum()  # race


@case
def put(w, racy):
    ops.put(torch.ones(8), w.h, w.next, offset=8)  # race
    w.t[0].sum()
    unless(racy)
    w.t[1].sum()  # race


@case
def get(w, racy):
    ops.get(torch.ones(8), w.h, w.next, offset=8)  # race
    w.t[0].zero_()
    unless(racy)
    w.t[1].zero_()  # race


@case
def the_source_of_a_put(w, racy):
    ops.put(w.t[0], w.h, w.next, offset=8)  # race
    unless(racy)
    w.on(w.next)[0].zero_()  # race


@case
def the_result_of_a_collective(w, racy):
    ops.all_reduce(w.t)  # race
    unless(racy)
    w.on(w.next).sum()  # race


@case
def the_input_of_a_collective(w, racy):
    w.on(w.next)[0].fill_(1)  # race
    unless(racy)
    ops.all_gather(torch.empty(16), w.t[0])  # race


@case
def the_rows_that_all_to_all_v_fills(w, racy):
    ops.all_to_all_v(w.t, torch.ones(4, 8), torch.tensor([1, 1]))  # race
    w.on(w.next)[1 if racy else 2].sum()  # race


@case
def an_atomic_and_a_plain_access(w, racy):
    ops.atomic_fetch_add(w.flags[0], 1, w.next)  # race
    ops.atomic_swap(w.flags[0], 1, w.rank) if not racy else w.flags[0].item()  # race


@case
def a_signal_pad_that_is_read_during_a_barrier(w, racy):
    w.h.get_signal_pad(w.rank).clone()  # race
    unless(racy)
    w.h.barrier()  # race


@case
def a_reused_block_is_a_new_allocation(w, racy):
    with symmem.use_mem_pool(symmem.MemPool()):
        old = symmem.empty(8)
        address, handle = old.data_ptr(), symmem.rendezvous(old)
        peers = handle.get_buffer(w.next, (8,), old.dtype)
        peers.zero_()  # race
        if racy:
            old.zero_()  # race
        del old, peers
        ops.signal(w.flags[0], 1, w.next)
        while w.unseen_flag() == 0:
            pass  # The checker does not see this, so nothing has ordered the ranks.
        assert symmem.zeros(8).data_ptr() == address


@case
def a_custom_operator_in_python(w, racy):
    def kernel(t):
        t.fill_(1)  # race
        unless(racy)
        return w.on(w.next).clone()  # race

    name = f"races::exchange_{racy}"
    torch.library.custom_op(name, kernel, mutates_args=["t"], schema="(Tensor(a!) t) -> Tensor")(
        w.t
    )


@case
def a_custom_operator_with_raw_pointers(w, racy):
    fill = torch.library.custom_op(
        f"races::fill_{racy}",
        lambda t: ctypes.memset(t.data_ptr(), 1, t.nbytes) and None,
        mutates_args=["t"],
        schema="(Tensor(a!) t) -> ()",
    )
    fill(w.t)  # race
    unless(racy)
    w.on(w.next).sum()  # race


@case
def compiled_code(w, racy):
    @torch.compile(fullgraph=True)  # race
    def double(t):
        return t.mul_(2)

    double(w.t)
    unless(racy)
    w.on(w.next).sum()  # race


@case
def a_whole_graph_keeps_a_write_on_its_side_of_a_collective(w, racy):
    @torch.compile(fullgraph=True)  # race
    def step(t):
        if not racy:
            t.add_(1)
        total = ops.all_reduce(torch.ones(1))
        if racy:
            t.add_(1)
        return total

    assert step(w.t) == 2
    w.on(w.next).sum()  # race


@case
def a_traced_collective(w, racy):
    w.t.fill_(1)  # race
    if not racy:
        torch.ops.symmem.all_reduce(torch.ones(1))
    w.on(w.next).sum()  # race


@pytest.mark.slow
@pytest.mark.every_torch
def test_backward_compiled_code_and_symmem_ops():
    check(CASES)


@pytest.mark.slow
@pytest.mark.every_torch
@pytest.mark.with_dynamo
def test_what_inductor_has_compiled_is_seen_and_stays_compiled():
    def main(rank):
        w, runs = World(), []

        def by_pointers(t):
            runs.append(t.numpy().fill(1))
            return (t,)

        torch._TorchCompileInductorWrapper.__call__ = lambda *_, **__: by_pointers
        fill = torch.compile(lambda t: t.fill_(1))
        fill(w.t)
        assert report_of(lambda: (fill(w.t), w.on(w.next).sum()))
        assert len(runs) == 1
        fill(w.t)
        assert len(runs) == 2
        with torch.compiler.set_stance("eager_then_compile"):
            assert report_of(lambda: (fill(w.t), fill(w.t), w.on(w.next).sum()))
        assert len(runs) == 2

        # The first stance runs any cached code, and the second replaces the function's backend.
        backends = torch._dynamo.backends.registry._COMPILER_FNS
        backends["inductor"] = torch._TorchCompileInductorWrapper.__call__
        for stance in ({"stance": "eager_on_recompile"}, {"force_backend": "inductor"}):
            runs.clear()
            fill(w.t)  # Dynamo tries the code that ran last first.
            with torch.compiler.set_stance(**stance):
                assert report_of(lambda: (fill(w.t), w.on(w.next).sum())), stance
                fill(w.t)
            assert len(runs) == 2

        def branching():
            x = torch.ones(8, 8, requires_grad=True)
            torch.cond(x.sum() > 0, lambda x: x * w.t, torch.cos, [x]).sum().backward()
            assert x.grad.eq(1).all()
            w.on(w.next).fill_(1)

        assert "(mul)" in report_of(branching)

    run_ranks(main, 2, timeout=120)


@pytest.mark.every_torch
@pytest.mark.parametrize("check", [assert_no_races, lambda: symmem.record(track="all")])
def test_lazily_conjugated_views_inside_a_kernel_keep_their_values(check):
    z = torch.randn(3, 3, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    def results():
        return torch.linalg.pinv(z), torch.fft.hfft(z), torch.linalg.vecdot(z, z)

    with check():
        watched = results()
    torch.testing.assert_close(watched, results())


TORCHS, torchs = collector()


@torchs
def torchs_sum(w, racy):
    name = dist.group.WORLD.group_name
    torch.ops.symm_mem.two_shot_all_reduce_(w.t, "sum", name)  # race
    unless(racy)
    w.on(w.next).sum()  # race


@torchs
def torchs_sum_orders(w, racy):
    w.t[0].fill_(1)  # race
    if not racy:
        torch.ops.symm_mem.one_shot_all_reduce(w.t[1], "sum", dist.group.WORLD.group_name)
    torch.ops.symm_mem.get_remote_tensors(w.t, dist.group.WORLD.group_name)[w.next].sum()  # race


@torchs
def torchs_put_with_signal(w, racy):
    pad = w.h.get_signal_pad(w.rank, (1,), torch.int64)
    if w.rank == 0:
        torch.ops.symm_mem.nvshmem_put_with_signal(w.t, pad, 1, 1)  # race
    else:
        if not racy:
            torch.ops.symm_mem.nvshmem_wait_for_signal(pad, 1, 0)
        w.t.sum()  # race


@torchs
def torchs_stream_write(w, racy):
    if w.rank == 0:
        w.t.fill_(1)  # race
        torch.ops.symm_mem.stream_write_value32_(w.h.get_signal_pad(1), 0, 1)
    else:
        if not racy:
            w.h.wait_signal(0)
        w.on(0).sum()  # race


@torchs
def torchs_handle_in_a_subgroup(w, racy):
    import torch.distributed._symmetric_memory as symm_mem

    t = symm_mem.empty(8, device="cpu")
    handle = symm_mem.rendezvous(t, dist.new_group([0, 1]))
    t.fill_(1)  # race
    if not racy:
        handle.barrier()
    handle.get_buffer(w.next, (8,), t.dtype).sum()  # race
    dist.barrier()


@torchs
def a_captured_result(w, racy):
    with symmem.use_mem_pool(symmem.MemPool(), capture=True):
        t = torch.empty(8)
    peers = symmem.rendezvous(t).get_buffer(w.next, (8,), t.dtype)
    t.normal_()  # race
    unless(racy)
    peers.sum()  # race
    dist.barrier()


def installing(w, racy):
    symmem.install()
    w.on(0).zero_() if racy else None  # race


@pytest.mark.every_torch
def test_torchs_symmetric_memory():
    found = check([installing, *TORCHS])
    assert "(symm_mem.two_shot_all_reduce_)" in found["torchs_sum"]
