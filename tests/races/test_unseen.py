"""Accesses from other threads and through exports are seen. What cannot be fails the check."""

import contextlib
import ctypes
import importlib
import io
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import assert_no_races, run_ranks
from tests.races.support import ACCESS, World, check, collector, report_of, unless

pytestmark = pytest.mark.every_torch

CASES, case = collector()


@case
def a_new_thread(w, racy):
    thread = threading.Thread(target=lambda: w.t.add_(1))  # race
    thread.start()
    thread.join()
    unless(racy)
    w.on(w.next).sum()  # race


@case
def backward_on_a_pools_thread(w, racy):
    loss = (torch.ones(8, 8, requires_grad=True) * w.t).sum()
    dist.barrier()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(lambda: loss.backward()).result()  # race
    unless(racy)
    w.on(w.next).zero_()  # race


@case
def a_write_through_numpy(w, racy):
    w.t.numpy()[2, 3] = 1  # race
    w.on(w.next)[2, 3 if racy else 4].item()  # race


@case
def a_write_through_dlpack(w, racy):
    torch.from_dlpack(w.t.__dlpack__()).numpy()[:] = 1  # race
    unless(racy)
    w.on(w.next).sum()  # race


@case
def a_part_of_an_array_that_outlives_a_barrier(w, racy):
    row = w.on(w.next).numpy()[0]  # race
    if not racy:
        del row
    dist.barrier()
    w.t.fill_(1)  # race


@case
def a_dlpack_consumer_that_outlives_a_barrier(w, racy):
    array = np.from_dlpack(w.on(w.next)[:, :1])  # race
    if not racy:
        del array
    dist.barrier()
    w.t.fill_(1)  # race


@case
def printing_and_comparing_while_peers_read(w, racy):
    for step in range(3):
        dist.all_reduce(w.t.fill_(step))
        w.h.barrier()
        print(w.t, w.on(w.next), file=io.StringIO())
        np.testing.assert_allclose(w.t.numpy(), 2 * step)
        np.testing.assert_array_equal(w.on(w.next), w.t)
        w.h.barrier()
    w.on(0).zero_() if racy else None  # race


@case
def an_array_of_what_only_its_owner_writes(w, racy):
    array = w.t.numpy()  # race
    for step in range(3):
        array[:] = step + 1
        symmem.ops.all_reduce(w.t)
        w.h.barrier()
        w.on(w.next).sum()  # race
        unless(racy)


def test_threads_and_exports():
    found = check(CASES)
    assert "bytes 76 to 80" in found["a_write_through_numpy"]
    assert "to mend it: a barrier" in found["a_write_through_numpy"]
    assert "export a clone(), or drop" in found["a_part_of_an_array_that_outlives_a_barrier"]


def test_threads_and_exports_that_are_older_than_the_check():
    def main(rank):
        w, tasks, results = World(), queue.SimpleQueue(), queue.SimpleQueue()

        def serve():
            with torch.inference_mode():  # Its end undoes what was done to the thread inside it.
                results.put(None)
                results.put(tasks.get() + 1)
            while True:
                results.put((tasks.get() + 1, torch._C._len_torch_dispatch_stack(), sys.gettrace()))

        def on_the_thread():
            tasks.put(w.on(w.next))
            return results.get()

        threading.Thread(target=serve, daemon=True).start()
        results.get()
        with assert_no_races():
            on_the_thread()
            assert "(add)" in report_of(lambda: (on_the_thread(), w.t.zero_()))
        assert on_the_thread()[1:] == (0, None)
        assert "(add)" in report_of(lambda: (on_the_thread(), w.t.zero_()))

        with ThreadPoolExecutor(1) as pool:
            pool.submit(list).result()
            assert report_of(lambda: (pool.submit(w.on(w.next).sum).result(), w.t.zero_()))

        for export in (torch.Tensor.numpy, np.from_dlpack, torch.to_dlpack):
            held = export(w.on(w.next))
            assert report_of(w.t.sum) is None
            names = {name for _, _, _, name in ACCESS.findall(report_of(w.t.zero_))}
            assert any(name.endswith("for as long as that export lives") for name in names)
            del held
            assert report_of(w.t.zero_) is None

    run_ranks(main, 2)


def test_tensor_is_left_alone_until_the_first_check_which_finds_older_arrays():
    program = """if True:
        import gc, pickle, torch
        from torch.utils.dlpack import to_dlpack as imported_first
        before = dict(vars(torch.Tensor))
        gc.freeze()
        import symmem
        from symmem._torch.exports import LiveExports, context

        assert dict(vars(torch.Tensor)) == before
        assert pickle.loads(pickle.dumps(torch.to_dlpack)) is torch.to_dlpack
        FROZEN = {"rows": (symmem.empty(1, 4).numpy()[0],), "plain": torch.ones(9).numpy()}
        gc.freeze()

        def main():
            local, buffer = symmem.empty(5).numpy(), memoryview(symmem.empty(6).numpy())
            capsule = imported_first(symmem.empty(7))
            with symmem.testing.assert_no_races():
                exports = context.service(LiveExports).by_id
                assert sorted(each.tensor().numel() for each in exports.values()) == [4, 5, 6, 7]
                del local, buffer, capsule, FROZEN["rows"]
                assert not exports

        main()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@contextlib.contextmanager
def unjudged(why):
    with pytest.raises(symmem.SymmemError, match=f"(?s)cannot judge.*{why}"), assert_no_races():
        yield


def test_other_processes_and_older_messages_fail_the_check_on_every_rank():
    def in_a_child(function):
        if not (child := os.fork()):
            try:
                function()
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    def main(rank):
        w = World()
        theirs = w.on(0)
        with assert_no_races():
            in_a_child(lambda: torch.ones(2).sum() + len(w.t[1:]))
            with unjudged(f"rank 1: a forked child touched symmetric memory at {__file__}"):
                rank and in_a_child(lambda: theirs.zero_())

        work = rank or dist.isend(torch.ones(1), 1)
        with unjudged("rank 1: the recv at .* has no partner inside the check"):
            dist.recv(torch.ones(1), 0) if rank else work.wait()

        store, cpu = dist.HashStore(), torch.device("cpu")
        group = dist.ProcessGroup(store, 0, 1)
        group._register_backend(cpu, group.BackendType.GLOO, dist.ProcessGroupGloo(store, 0, 1))
        with unjudged("a process group that torch.distributed did not make"):
            group.allreduce([w.t]).wait()

        with unjudged("rank 0: the tensor allocated at .* was sent to another process"):
            rank or ForkingPickler.loads(ForkingPickler.dumps(w.t))

    run_ranks(main, 2)


def test_a_wait_for_a_write_that_the_judge_has_dropped_fails_the_check():
    def main(rank):
        importlib.import_module("symmem._races.judging.words")._VALUES_REMEMBERED = 4
        w = World()

        def wait_for(start, needed):
            for value in range(start + 1, start + 10) if rank == 0 else ():
                symmem.ops.signal(w.flags[0], value, 1)
            if rank == 1:
                while w.unseen_flag() < start + 9:
                    pass
                symmem.ops.wait_until(w.flags[0], ">=", start + needed)

        assert report_of(wait_for, 0, 8) is None
        with unjudged("the wait_until at .* was more than 4 writes behind"):
            wait_for(10, 2)

    run_ranks(main, 2)


@pytest.mark.with_dynamo
def test_ctypes_fails_the_check_if_it_is_given_symmetric_memory():
    def main(rank):
        w, plain, memset = World(), torch.zeros(8), ctypes.CDLL(None).memset
        floats = ctypes.POINTER(ctypes.c_float)
        older = ctypes.cast(w.t.data_ptr(), floats)
        ways = [
            lambda at: ctypes.memmove(plain.data_ptr(), at, 4),
            lambda at: ctypes.string_at(at, 4),
            lambda at: ctypes.cast(at, floats)[0],
            lambda at: (ctypes.c_float * 3).from_address(at)[0],
            lambda at: memset(ctypes.c_void_p(at), 0, 4),
            lambda at: ctypes.CDLL(None).memset(ctypes.c_uint64(at), 0, 4),
        ]
        for way in ways:
            with assert_no_races():
                way(plain.data_ptr())
            for address in (w.t.data_ptr(), w.h.buffer_ptrs[w.next] + 8):
                with unjudged(f"ctypes was given symmetric memory, at {__file__}"):
                    way(address)
        with unjudged("ctypes"):
            memset(older, 0, 4)

        theirs = w.h.buffer_ptrs[w.next]
        undeclared = torch.library.custom_op(
            "races::undeclared",
            lambda t: ctypes.memset(theirs, 0, 4) and None,
            mutates_args=["t"],
            schema="(Tensor(a!) t) -> ()",
        )
        with unjudged("ctypes"):
            undeclared(w.t)

    run_ranks(main, 2)


@pytest.mark.slow
@pytest.mark.with_dynamo
def test_compiled_code_is_seen_or_fails_the_check():
    class Fill(torch.nn.Module):
        def forward(self, t):
            with torch.no_grad():
                return t.add_(1)

    def main(rank):
        from torch._inductor.output_code import CompiledFxGraph
        from torch.export.pt2_archive._package import AOTICompiledModel

        w, script = World(), torch.jit.CompilationUnit(
            "def add(t):\n  return t.add_(1)\n"
            "def listed(t):\n  found: List[List[float]] = t.tolist()\n  return found\n"
        )  # fmt: skip
        for function in (script.add, torch.export.export(Fill(), (torch.ones(8, 8),)).module()):
            assert "(add_)" in report_of(lambda f=function: (f(w.t), w.on(w.next).sum()))
        with unjudged("TorchScript"):
            script.listed(w.t)

        # These stand in for the compilers' output, which takes many seconds to make.
        CompiledFxGraph.__call__ = AOTICompiledModel.__call__ = lambda _, inputs: inputs
        for kind, why in [(CompiledFxGraph, "Inductor"), (AOTICompiledModel, "ahead of time")]:
            with assert_no_races():
                object.__new__(kind)([torch.ones(1)])
            with unjudged(why):
                object.__new__(kind)([w.on(w.next)])

        exported = torch.compile(lambda t: t.numpy() + 1, backend="eager", fullgraph=True)
        assert exported(torch.ones(1)) == 2

    run_ranks(main, 2, timeout=120)
