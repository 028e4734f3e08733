import functools
import importlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import InvalidArgumentError
from symmem.testing import RankError, assert_all_freed
from tests.backends.contract import Backend
from tests.backends.contract.model import paused_collector
from tests.support import ROOT, kernel
from tests.support.ranks import die, torchrun

from .suite import TritonContract
from .support import interpret, line, raises, shared


class TestInterpreted(TritonContract):
    @pytest.fixture
    def backend(self):
        return Backend("cpu", False, kernel.heap_pages, launch=interpret)


def test_under_strict_rules():
    backend = Backend(
        "cpu", True, kernel.heap_pages, launch=functools.partial(interpret, strict=True)
    )
    TritonContract().test_collectives_match_torch(backend, 2)
    TritonContract().test_the_examples(backend, "moe_kernels", 2)


@pytest.mark.slow
def test_an_example_runs_as_it_says():
    """tests/races runs each of them as a script."""
    output = torchrun(2, ROOT / "examples/moe_kernels.py", env={"TRITON_INTERPRET": "1"})
    assert sorted(output.splitlines()) == [f"rank {rank} matches torch" for rank in range(2)]


@pytest.mark.slow
def test_the_manuals_kernel_and_its_mistake(tmp_path):
    blocks = re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/kernels.md").read_text())
    program, message = (
        next(text for kind, text in blocks if kind == k) for k in ("python", "text")
    )
    options = {"cwd": tmp_path, "env": {"TRITON_INTERPRET": "1"}}
    (tmp_path / "pass_on.py").write_text(program)
    torchrun(2, "pass_on.py", **options)
    (tmp_path / "pass_on.py").write_text(program.replace("data.nbytes", "data.nbytes + 4"))
    with pytest.raises(AssertionError) as caught:
        torchrun(1, "pass_on.py", **options)
    assert " ".join(message.split()) in str(caught.value).replace(f"{tmp_path}/", "")


def test_an_access_that_leaves_its_tensor_names_both_lines_and_writes_nothing():
    def body(rank):
        from . import probes

        (tensor, site), (neighbour, _), ones = (
            shared(8),
            shared(8),
            torch.ones(9, dtype=torch.int64),
        )
        into_neighbour = (neighbour.data_ptr() - tensor.data_ptr()) // 8
        with paused_collector():
            for shift, count, reach in [
                (0, 9, "0 to 72"),
                (-1, 1, "-8 to 0"),
                (into_neighbour, 1, ""),
            ]:
                with raises(InvalidArgumentError, f"put at {line('put_further')}", reach, site):
                    probes.put_in_a_helper[(1,)](tensor, ones, shift, count, 1 - rank)
            with raises(InvalidArgumentError, "ordinary tensor src, which has 8"):
                probes.put_in_a_helper[(1,)](tensor, ones[:1].clone(), 0, 2, 0)
            for verb in ("load", "store", "atomic"):
                for shift in (1, -1, into_neighbour):
                    with raises(InvalidArgumentError, line(verb), f"{site} on rank {1 - rank}"):
                        probes.through_ptr[(1,)](tensor, 1 - rank, shift, 8, verb)
            dist.barrier()
            assert not torch.cat([tensor, neighbour]).any()
            dist.barrier()
            probes.through_ptr[(1,)](
                tensor, 1 - rank, 5, 3, "store"
            )  # What is masked is not checked.
            probes.put_in_a_helper[(1,)](tensor, ones, 8, 0, 0)
            dist.barrier()
            assert tensor.tolist() == [0] * 5 + [1] * 3
            del tensor, neighbour
            assert symmem.num_active_allocations() == 0

    interpret(body, 2)


def test_a_rank_that_does_not_exist():
    def body(rank):
        from . import probes

        tensor, site = shared(8)
        for pe in (2, -1):
            with raises(InvalidArgumentError, line("put_further"), f"names rank {pe}", site):
                probes.put_in_a_helper[(1,)](tensor, tensor, 0, 1, pe)
            with raises(InvalidArgumentError, line("ptr"), f"names rank {pe}", site):
                probes.through_ptr[(1,)](tensor, pe, 0, 8, "load")
        probes.through_ptrs[(1,)](tensor, 2)
        with raises(InvalidArgumentError, "tl.load at", "names rank 2"):
            probes.through_ptrs[(1,)](tensor, 3)

    interpret(body, 2)


@pytest.mark.parametrize("state", ["pending", "freed"])
def test_an_address_does_not_outlive_its_allocation(state):
    def body(rank):
        from . import probes

        (tensor, site), ones = shared(8), torch.ones(1, dtype=torch.int64)
        address = tensor.data_ptr() + 8
        probes.put_at_address[(1,)](address, ones, 1)
        dist.barrier()
        assert tensor[1] == 1 - rank
        if rank == 0 or state == "freed":
            del tensor
        symmem.collect()
        if rank == 0:
            assert symmem.memory_stats().pending_allocations == (state == "pending")
            with raises(symmem.StaleHandleError, line("put_at_address"), site, "released"):
                probes.put_at_address[(1,)](address, ones, 1)
            with raises(InvalidArgumentError, "in no active symmetric tensor"):
                probes.put_at_address[(1,)](1 << 40, ones, 1)
        dist.barrier()

    interpret(body, 2)


def test_other_bad_arguments():
    def body(rank):
        import symmem.triton as nvshmem

        from . import probes

        (words, _), (narrow, _), (raw, _) = (
            shared(4),
            shared(4, torch.int32),
            shared(24, torch.uint8),
        )
        alone, plain, freed = symmem.zeros(4, dtype=torch.int64), words.clone(), shared(4)[0]
        symmem.free(freed)
        for function, arguments, telltale in [
            (nvshmem.put, (plain, words, 1, 0), "needs this rank's symmetric memory"),
            (nvshmem.get, (words, alone, 1, 0), "no rendezvous in the world"),
            (nvshmem.put, (freed, words, 1, 0), "empty or freed tensor"),
            (nvshmem.put, (words, narrow, 1, 0), "dest points to int64, but source to int32"),
            (nvshmem.put, (words, 7, 1, 0), "source must be a pointer"),
            (nvshmem.put, (words, words, -1, 0), "negative nelems"),
            (nvshmem.put, (words, words, 1.5, 0), "needs a scalar integer"),
            (nvshmem.signal_op, (raw[4:], 1, 9, 0), "misaligned"),
            (nvshmem.signal_op, (words, 1, 1, 0), "has sig_op 1"),
            (
                nvshmem.putmem_signal_block,
                (raw, raw, 8, words[3:].view(torch.int32)[1:], 1, 9, 0),
                "28 to 36",
            ),
            (nvshmem.wait_until, (narrow, 6, 0), "has comparison 6"),
            (nvshmem.wait_until, (raw, 0, 0), "32 or 64 bits"),
            (nvshmem.alltoall, (0, words, words, 2), "overlap"),
            (nvshmem.broadcast, (7, words, words, 1, 0), "has team 7"),
            (nvshmem.broadcast, (0, words, words, 1, 1), "names rank 1"),
            (nvshmem.reduce, (0, words, words, 1, "mean"), "operation is 'mean'"),
        ]:
            with raises(InvalidArgumentError, line("call"), telltale):
                probes.call[(1,)](function, arguments)
        with raises(InvalidArgumentError, "on meta"):
            probes.tuned[(1,)](torch.empty(4, device="meta"))
        with raises(InvalidArgumentError, "grid is 1"):
            probes.tuned[1](plain)
        with raises(InvalidArgumentError, "num_ctas must be 1"):
            probes.call[(1,)](nvshmem.quiet, (), num_ctas=2)
        with raises(TypeError, "num_wraps"):
            probes.call[(1,)](nvshmem.quiet, (), num_wraps=2)
        with raises(Exception, "@requires_nvshmem"):
            probes.undecorated[(1,)](plain)
        with raises(TypeError, "directly above @triton.jit"):
            nvshmem.requires_nvshmem(probes.tuned)
        probes.tuned[(0,)](plain)
        assert not plain.any()
        probes.tuned[(1,)](plain)
        assert plain.eq(1).all()

    interpret(body, 1)


def test_the_numbers_in_torchs_docstrings_do_what_the_device_library_does():
    def body(rank):
        import symmem.triton as nvshmem

        from . import probes

        flag, _ = shared(1)
        for sig_op in (0, 5):
            with pytest.warns(UserWarning, match=f"sig_op {sig_op} is not one of NVSHMEM's"):
                probes.call[(1,)](nvshmem.signal_op, (flag, 4, sig_op, 0))
        assert flag.item() == 8
        probes.call[(1,)](nvshmem.signal_wait_until, (flag, 3, 9))  # At most.
        probes.call[(1,)](nvshmem.signal_wait_until, (flag, 5, 7))  # At least.
        flag.fill_(-1)
        probes.call[(1,)](nvshmem.signal_wait_until, (flag, nvshmem.CMP_GT, 0))  # It is unsigned.
        probes.call[(1,)](nvshmem.wait_until, (flag, nvshmem.CMP_LT, 0))

    interpret(body, 1)


def test_get_nbi_delivers_only_at_quiet_or_a_barrier():
    def body(rank):
        import symmem.triton as nvshmem

        from . import probes

        source, seen = shared(1)[0].fill_(5), torch.zeros(2, dtype=torch.int64)
        for then in (nvshmem.quiet, nvshmem.barrier_all):
            probes.look_around[(1,)](seen, torch.zeros_like(source), source, then)
            assert seen.tolist() == [0, 5]
        dests = [torch.zeros_like(source), shared(1)[0]]
        with pytest.warns(UserWarning, match="had its quiet") as caught:
            probes.look_around[(1,)](seen, dests[0], source, nvshmem.fence)
        assert f"{caught[0].filename}:{caught[0].lineno}" == line("get_nbi")
        probes.look_around[(1,)](seen, dests[1], source, nvshmem.sync_all)
        assert (seen.tolist(), [each.item() for each in dests]) == ([0, 0], [0, 0])
        dests.pop()  # A get that is under way does not keep it.
        assert symmem.num_active_allocations() == 1
        tenant, _ = shared(1)
        probes.call[(1,)](nvshmem.quiet, ())
        assert (dests[0].item(), tenant.item()) == (5, 0)

    interpret(body, 1)


@pytest.mark.parametrize(
    ("how", "mark"),
    [("wait", "wait"), ("load", "spin"), ("atomic", "spin_atomic"), ("count", "spin_busily")],
)
def test_programs_wait_for_later_ones_and_every_wait_has_a_deadline(how, mark):
    def body(rank):
        from . import probes

        symmem.init(timeout=0.5)
        flags, site = shared(7)
        with paused_collector():
            with raises(
                symmem.PeerTimeoutError, "program (0, 0, 0)", line(mark), site, "after 0.5 s"
            ):
                probes.relay[(6,)](flags, how, torch.zeros(1, dtype=torch.int64))
            flags[-1] = 1
            probes.relay[(6,)](flags, how, torch.zeros(1, dtype=torch.int64))
            assert flags.tolist() == [7, 6, 5, 4, 3, 2, 1]
            del flags
            assert_all_freed()
        assert threading.active_count() == 1

    interpret(body, 1)


def test_a_wait_that_goes_round_very_many_words_lets_other_programs_run():
    def body(rank):
        from . import probes

        words, _ = shared(1500)
        probes.wait_for_any[(2,)](words, len(words))
        assert words[0] == 2

    interpret(body, 1)


def test_only_loops_that_spin_have_a_deadline():
    def body(rank):
        from . import probes

        symmem.init(timeout=0.1)
        words, _ = shared(40)
        probes.long_loops[(1,)](words, 0.5)
        with raises(symmem.PeerTimeoutError, "signal_wait_until at", "same value"):
            probes.spin_past_a_wait[(1,)](words)

    interpret(body, 1)


def test_a_kernel_without_its_source_has_a_deadline_too():
    def body(rank):
        import triton
        import triton.language as tl

        import symmem.triton as nvshmem

        symmem.init(timeout=0.1)
        names = {"tl": tl}
        exec("def spin(flag):\n  while tl.load(flag, volatile=True) == 0: pass", names)
        with raises(symmem.PeerTimeoutError, "same value"):
            nvshmem.requires_nvshmem(triton.jit(names["spin"]))[(1,)](shared(1)[0].zero_())

    interpret(body, 1)


@pytest.mark.parametrize("name", ["_tuple_create", "ScanOps"])
def test_a_part_that_triton_has_dropped_is_named_with_its_version(name):
    def body(rank):
        import triton
        from triton.runtime import interpreter

        delattr(interpreter, name)
        with raises(symmem.BackendUnavailableError, name, triton.__version__):
            importlib.import_module("symmem.triton")

    interpret(body, 1)


def test_descriptors_are_checked_too():
    def body(rank):
        from triton.tools.tensor_descriptor import TensorDescriptor

        from . import probes

        (short, site), (whole, _), out = (
            shared(8, torch.int32),
            shared(16, torch.int32),
            torch.zeros(16).int(),
        )
        whole.copy_(torch.arange(16))
        to, fits, overruns = (
            TensorDescriptor(each, [4, 4], [4, 1], [4, 4]) for each in (out, whole, short)
        )
        probes.through_descriptors[(1,)](to, fits, whole, 4)
        assert torch.equal(out, 2 * whole)
        for given, tensor in [(overruns, whole), (fits, short)]:
            with raises(InvalidArgumentError, "bytes 0 to 64", site):
                probes.through_descriptors[(1,)](to, given, tensor, 4)

    interpret(body, 1)


def test_too_many_programs_that_wait_are_told_why():
    def body(rank):
        from symmem.triton._interpreter import programs

        from . import probes

        symmem.init(timeout=0.3)
        programs.MOST_AT_ONCE = 4
        flags, _ = shared(7)
        flags[-1] = 1
        with raises(symmem.PeerTimeoutError, "2 programs have not started"):
            probes.relay[(6,)](flags, "wait")
        out = torch.zeros(3, 3, dtype=torch.int64)
        probes.reread[(3, 3)](out, flags[-1], 40)  # It only seems to spin.
        assert out.eq(40).all()

    interpret(body, 1)


@pytest.mark.parametrize("how", ["wait", "load", "barrier"])
def test_a_kernel_notices_a_dead_peer(how):
    def body(rank):
        import symmem.triton as nvshmem

        from . import probes

        flags, _ = shared(2)
        if rank == 1:
            die()
        with raises(symmem.PeerLostError, "probes.py:", "rank 1 exited"):
            if how == "barrier":
                probes.call[(1,)](nvshmem.barrier_all, ())
            probes.relay[(1,)](flags, how)
        return True

    with pytest.raises(RankError) as caught:
        interpret(body, 2)
    assert caught.value.results == {0: True}


def test_collectives_that_a_gpu_would_get_wrong_raise_and_the_world_goes_on():
    def body(rank):
        import symmem.triton as nvshmem

        from . import probes

        (dest, _), (source, _) = shared(4), shared(4)
        with raises(symmem.SymmemError, "program (1, 0, 0) while program (0, 0, 0)", line("call")):
            probes.call[(2,)](nvshmem.barrier_all, ())
        with raises(symmem.AsymmetryError, line("call"), "different dest", "rank 1: byte 8"):
            probes.call[(1,)](nvshmem.broadcast, (0, dest[rank:], source, 1, 0))
        with raises(symmem.AsymmetryError, "different dest or source", "and byte 8"):
            probes.call[(1,)](nvshmem.reduce, (0, dest, source[rank:], 1, "sum"))
        with raises(InvalidArgumentError, line("call"), "partly overlap"):
            probes.call[(1,)](nvshmem.reduce, (0, dest, dest[1:], 2, "sum"))
        with raises(symmem.AsymmetryError, "barrier_all", "sync_all"):
            probes.call[(1,)](nvshmem.sync_all if rank else nvshmem.barrier_all, ())
        probes.call[(1,)](nvshmem.barrier_all, ())

    interpret(body, 2)


@pytest.mark.parametrize("interrupted", [False, True])
def test_other_programs_run_while_one_is_in_a_barrier(interrupted):
    def body(rank):
        from . import probes

        flags, _ = shared(3)
        if not interrupted:
            threading.Timer(0.3, flags[2].fill_, [1]).start()
            return probes.barrier_beside_a_reply[(2,)](flags)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        started = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            probes.barrier_beside_a_reply[(2,)](flags)
        assert time.monotonic() - started < 30
        assert not [
            each for each in threading.enumerate() if not isinstance(each, threading.Timer)
        ][1:]
        dist.barrier()

    interpret(body, 2)


def test_triton_is_an_extra():
    program = """if True:
        import sys, symmem
        assert "triton" not in sys.modules
        sys.modules["triton"] = None
        import symmem.triton
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "symmem.triton needs triton: pip install 'symmem[triton]'" in done.stderr


def test_a_peer_never_sees_half_of_an_element():
    def body(rank):
        from . import probes

        torn = torch.zeros(1, dtype=torch.int32)
        handle = symmem.rendezvous(word := shared(1, torch.int16)[0])
        for _ in range(10):
            handle.barrier()
            probes.flicker[(10,)](handle.get_buffer(0, (1,), word.dtype), torn, rank == 0)
        handle.barrier()
        return torn.item()

    assert interpret(body, 2) == [0, 0]
