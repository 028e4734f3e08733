"""explain() finds each kind of holder, and says so where it cannot."""

import collections
import functools
import gc
import sys
import threading
import types

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import symmem
from symmem.testing import run_ranks
from tests.support.lines import here
from tests.torch.bridge.support import on_ranks

REGISTRY = {}


@pytest.fixture(autouse=True)
def _without_collector():
    gc.disable()
    yield
    REGISTRY.clear()
    gc.enable()


def explained():
    """Each allocation's entry, by its number of elements. One search serves many cases."""
    entries = {}
    for line in symmem.explain().splitlines():
        if not line.startswith(" "):
            entry = entries[int(line.partition("[")[2].partition("]")[0])] = []
        entry.append(line.strip())
    return {size: " ".join(lines[1:]) for size, lines in entries.items()}


def test_names_attributes_and_containers():
    class Slotted:
        __slots__ = ("buffer",)

    class Layer:
        shared = symmem.empty(8)

    def closure():
        captured = symmem.empty(6)
        return lambda: captured

    def suspended():
        waiting = symmem.empty(10)
        yield len(waiting)

    REGISTRY["kv"] = [None, symmem.empty(1)]
    plain = alias = symmem.empty(2)
    owner = types.SimpleNamespace(inner=Slotted())
    owner.inner.buffer = symmem.empty(3)
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].register_buffer("staging", symmem.empty(4))
    queue = collections.deque([{(1, "a"): symmem.empty(5)}])
    callback = closure()
    bound = functools.partial(print, symmem.empty(7))
    members = {symmem.empty(9)}
    generator = suspended()
    next(generator)
    per_thread = threading.local()
    per_thread.workspace = symmem.empty(11)

    found = explained()
    frame = f"of test_names_attributes_and_containers() at {here(-1)}"
    assert found[1] == f"held by global REGISTRY['kv'][1] of module {__name__}"
    for size, expression in {
        2: "plain, alias",
        3: "owner.inner.buffer",
        4: "model.0.staging",
        5: "queue[0][(1, 'a')]",
        7: "bound.args[0]",
        8: "Layer.shared",
    }.items():
        assert found[size] == f"held by local {expression} {frame}"
    assert found[6].startswith(f"held by local callback {frame} -> closure variable captured of ")
    assert found[9] == f"held by local members {frame} -> one of its members"
    assert found[10].startswith(f"held by local generator {frame} -> local waiting of suspended()")
    assert found[11].startswith("held by local per_thread")
    assert "workspace" in found[11]
    del plain, alias, queue, callback, bound, members


@pytest.mark.every_torch
def test_views_exports_and_tracebacks():
    def fail():
        doomed = symmem.empty(5)
        raise ValueError(len(doomed))

    row = symmem.empty(1)[:0]
    storage = symmem.empty(2).untyped_storage()
    array = {"exported": symmem.empty(3).numpy()}
    capsule = torch.utils.dlpack.to_dlpack(symmem.empty(4))
    try:
        fail()
    except ValueError as error:
        REGISTRY["error"] = error.with_traceback(error.__traceback__.tb_next)
    both = symmem.empty(6)
    REGISTRY["second"] = both[1:]

    found = explained()
    assert found[1].startswith("held by local row of ")
    assert found[1].endswith("(a view)")
    assert found[2].startswith("held by local storage of ")
    assert found[3].startswith("held by local array['exported'] of ")
    assert "NumPy array" in found[3]
    assert "Python cannot see" in found[4]
    assert "held by local" not in found[4]
    assert "REGISTRY['error']" in found[5]
    assert "-> the traceback of a ValueError -> local doomed of fail()" in found[5]
    assert "held by local both of " in found[6]
    assert "held by global REGISTRY['second']" in found[6]
    del row, storage, array, capsule


@pytest.mark.every_torch
def test_autograd():
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(symmem.zeros(2))
            ctx.scratch = symmem.zeros(3)
            return x.clone()

    def hooked(register, size):
        pinned = symmem.zeros(size)

        def scale(*gradients):
            pinned.add_(1)

        register(scale)

    weight = torch.ones(1, requires_grad=True)
    loss = (weight * symmem.zeros(1)).exp().sum()
    custom = Keep.apply(weight) + 1
    parameter = torch.nn.Parameter(torch.zeros(4))
    parameter.grad = symmem.zeros(4)
    hooked(parameter.register_hook, 5)
    hooked(loss.grad_fn.next_functions[0][0].register_prehook, 6)
    recomputed = []
    kept = checkpoint(lambda x: recomputed.append(1) or x.exp(), weight, use_reentrant=False)

    found = explained()
    assert found[1].startswith("held by local loss.grad_fn of ")
    assert found[1].endswith("-> autograd node MulBackward0 -> saved for backward by MulBackward0")
    assert found[2].endswith("saved for backward by KeepBackward")
    assert found[3].endswith("autograd node KeepBackward -> its .scratch")
    assert found[4].startswith("held by local parameter.grad of ")
    for size, owner in [(5, "parameter"), (6, "loss.grad_fn")]:
        assert found[size].startswith(f"held by local {owner} of ")
        assert "-> autograd hook test_autograd.<locals>.hooked.<locals>.scale (" in found[size]
        assert found[size].endswith("-> its closure variable pinned")
    assert recomputed == [1]
    (loss + kept.sum()).backward()  # The search has left the graph in working order.
    assert weight.grad.item() == pytest.approx(torch.e)
    del custom


@pytest.mark.every_torch
def test_cycles():
    class Stage:
        def __init__(self):
            self.buffer = symmem.empty(1)
            self.callback = self.run

        def run(self):
            pass

    def on_a_tensor():
        output, pinned = torch.ones(1, requires_grad=True) * 2, symmem.empty(2)

        def remember(gradient):
            return pinned, output

        handles.append(output.register_hook(remember))

    def on_a_node():
        output = torch.ones(1, requires_grad=True) * 2
        state = {"loss": output.sum(), "gradient": symmem.empty(3)}

        def stash(gradients):
            state.clear()

        handles.append(output.grad_fn.register_prehook(stash))
        return stash.__code__.co_firstlineno

    handles = []
    Stage()
    on_a_tensor()
    line = on_a_node()

    found = explained()
    assert all(found[size].startswith("held by a reference cycle") for size in (1, 2, 3))
    assert "Stage" in found[1]
    assert ".buffer" in found[1]
    assert "autograd hook test_cycles.<locals>.on_a_tensor.<locals>.remember" in found[2]
    assert f"stash ({__file__}:{line})" in found[3]
    assert found[3].endswith("its closure variable state['gradient']")

    for handle in handles:
        handle.remove()
    assert symmem.num_active_allocations() == 1
    gc.collect()
    assert symmem.num_active_allocations() == 0


def test_it_keeps_nothing_alive_and_runs_no_user_code():
    class Touchy:
        def __getattr__(self, name):
            raise SystemExit(name)

        def __repr__(self):
            raise SystemExit("repr")

    tensor, key = symmem.empty(4), Touchy()
    table = {key: tensor}
    mine = locals()
    text = symmem.explain(tensor)
    assert "table[<Touchy>]" in text
    assert "tensor" in mine  # The user's own copy is theirs.
    mine.clear()
    del mine

    symmem.explain()
    del table
    identity = symmem.active_allocations()[0].id
    del tensor
    assert symmem.num_active_allocations() == 0
    assert symmem.explain(identity) == f"Nothing holds allocation {identity}."
    assert symmem.explain() == "No allocation is active or pending."


def test_one_allocation_and_bad_arguments():
    wanted, other = symmem.empty(1), symmem.empty(2)
    text = symmem.explain(symmem.active_allocations()[0])
    assert f"allocated at {here(-2)}" in text
    assert "local wanted" in text
    assert "other" not in text.replace(__file__, "")
    assert "local other" in symmem.explain(symmem.rendezvous(other))
    symmem.free(wanted)  # The search has left no reference behind.
    with pytest.raises(symmem.InvalidArgumentError, match="allocation is -1"):
        symmem.explain(-1)
    with pytest.raises(TypeError, match="not str"):
        symmem.explain("wanted")


def test_stacks_tell_the_callers_of_one_helper_apart():
    def helper():
        return symmem.empty(1)

    with symmem.capture_stacks():
        first = helper()
        second = helper()
    plain = helper()
    records = symmem.active_allocations()
    assert [record.stack[:2] for record in records] == [
        (here(-8), here(-5)),
        (here(-9), here(-5)),
        (),
    ]
    assert f"called from {records[1].stack[1]}" in symmem.explain(second)
    del first, plain


@pytest.mark.parametrize("strict", [False, True])
def test_peer_views_and_pending_allocations(strict):
    def rank_main(rank):
        tensor = symmem.empty(4)
        handle = symmem.rendezvous(tensor)
        held = [handle.get_buffer(0, [2], torch.float32, 2), handle.get_signal_pad(0)]
        del tensor
        if rank == 0:
            held.clear()
        symmem.collect()
        if rank == 1:
            dist.barrier()
            dist.destroy_process_group()
            return symmem.explain()
        text = symmem.explain()
        dist.barrier()
        return text

    owner, holder = run_ranks(rank_main, 2, strict=strict)
    assert "pending: released here, and still held by rank 1" in owner
    assert [(line.split()[3], line.rpartition(" (")[2]) for line in holder.splitlines()[1:]] == [
        ("held[1]", "a signal-pad view of rank 0)"),
        ("held[0]", "a peer view of rank 0)"),
    ]


@pytest.mark.slow
def test_a_handle_from_torchs_rendezvous():
    def case(rank):
        import torch.distributed._symmetric_memory as symm_mem

        layer = types.SimpleNamespace()
        layer.handle = symm_mem.rendezvous(symm_mem.empty(4), dist.group.WORLD)
        _, holder = symmem.explain().splitlines()
        assert holder.startswith("  held by local layer.handle of case()")
        assert holder.endswith("(a handle from torch's rendezvous)")

    on_ranks([case], 1)


@pytest.mark.every_torch
def test_any_tensor():
    from torch.testing._internal.two_tensor import TwoTensor

    REGISTRY["plain"] = torch.ones(3, 2)
    entry, *holders = symmem.explain(REGISTRY["plain"][1]).splitlines()
    assert entry.startswith("24 B float32[2] on cpu, allocated at ")
    assert holders[0] == f"  held by global REGISTRY['plain'] of module {__name__}"
    with symmem.report_peak_memory("making", track="all"):
        pair, site = TwoTensor(torch.ones(2), symmem.empty(2)), here()
        text = symmem.explain(pair)
    assert f"allocated at {site}" in text
    assert {"pair.a", "pair.b"} <= set(text.split())
    assert symmem.explain(torch.ones(1, device="meta")) == "This tensor has no storage to look for."


@pytest.mark.every_torch
def test_long_paths_are_shortened_and_a_deep_graph_can_still_be_freed():
    def rank_main(rank):
        nested, linked = [symmem.empty(1)], symmem.empty(2)
        graph = torch.ones(3, requires_grad=True) * symmem.empty(3)
        for _ in range(60_000):
            nested, linked, graph = [nested], (lambda x: lambda: x)(linked), graph + 1
        text = symmem.explain()
        del nested, linked, graph
        return text, symmem.num_active_allocations()

    ((text, left),) = run_ranks(rank_main, 1, backend=None)
    assert left == 0
    assert len(text) < 3000
    assert "held by local nested[0][0]" in text
    assert "(59,882 more references)" in text
    assert "held by local linked" in text
    assert "saved for backward by MulBackward0" in text


def test_another_threads_variables_stay_bound_and_can_still_be_dropped():
    inside, go, results = threading.Event(), threading.Event(), []

    def profiler(frame, event, argument):
        if event == "c_call" and argument is len:
            inside.set()
            go.wait()

    def work():
        tensor, total = symmem.empty(1), 42
        sys.setprofile(profiler)
        len("")
        sys.setprofile(None)
        del tensor
        results.append((total, symmem.num_active_allocations()))

    thread = threading.Thread(target=work)
    thread.start()
    inside.wait()
    text = symmem.explain()
    go.set()
    thread.join()
    assert " of work() at " in text
    assert results == [(42, 0)]
