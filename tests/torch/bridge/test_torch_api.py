"""torch's own API and ops on top of symmem. Cases share ranks, which are slow to start."""

import os
import runpy
import signal
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch._C._distributed_c10d import _SymmetricMemory

import symmem
from symmem._torch.bridge import kernels, loader
from symmem.testing import LeakError, RankError, assert_all_freed, run_ranks
from tests.support import ROOT
from tests.support.ranks import die, launcher_store, torchrun

from . import habit_cases, op_cases, refusal_cases
from .support import cases_in, compiled_bridge, on_ranks, raises, world

every_torch = pytest.mark.every_torch
EXAMPLE = ROOT / "examples" / "moe_dispatch.py"


def allocate(count, **keywords):
    """As symm_mem.empty, without the half second that its first call spends importing sympy."""
    cpu = torch.device("cpu")
    return _SymmetricMemory.empty_strided_p2p((count,), (1,), torch.float32, cpu, **keywords)


@every_torch
@pytest.mark.parametrize("backend", ["gloo", "symmem"])
@pytest.mark.parametrize("world_size", [2, 4])
def test_each_op_matches_torch_distributed(world_size, backend):
    on_ranks(cases_in(op_cases), world_size, backend=backend)


def kernels_not_run_by(cases):
    """The kernels that this torch has an op for, and that never ran."""

    def main(rank):
        symmem.install()
        entered = set()
        sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_code))
        for case in cases:
            case(rank)
        sys.setprofile(None)
        return {
            name
            for name, kernel in kernels.KERNELS.items()
            if hasattr(torch.ops.symm_mem, name) and kernel.__code__ not in entered
        }

    with compiled_bridge():
        return set.intersection(*run_ranks(main, 2, timeout=180))


@every_torch
def test_every_kernel_has_a_case():
    assert kernels_not_run_by(cases_in(op_cases)) == set()


def test_a_kernel_is_not_covered_by_the_case_of_one_with_a_longer_name():
    def case(rank):
        torch.ops.symm_mem.one_shot_all_reduce_out(allocate(4), "sum", world(), torch.empty(4))

    missed = kernels_not_run_by([case])
    assert "one_shot_all_reduce" in missed
    assert "one_shot_all_reduce_out" not in missed


@every_torch
def test_bad_calls_are_refused():
    on_ranks(cases_in(refusal_cases), 2)


@pytest.mark.parametrize("strict", [pytest.param(False, marks=every_torch), True])
def test_the_habits_of_real_callers(strict):
    on_ranks(cases_in(habit_cases), 4, strict=strict)


@every_torch
def test_the_world_can_be_made_again():
    def again(rank):
        kept = allocate(4, group_name=world()).fill_(rank)
        old = _SymmetricMemory.rendezvous(kept)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            symm_mem.enable_symm_mem_for_group(world())
        first = dist.group.WORLD
        dist.destroy_process_group()
        # The new world has the same name, and its ranks are the other way round.
        store = dist.PrefixStore("second", launcher_store())
        dist.init_process_group("gloo", store=store, rank=1 - rank, world_size=2)
        assert world() == first.group_name
        with raises(symmem.InvalidArgumentError, "no rendezvous in a live group"):
            torch.ops.symm_mem.nvshmem_put_with_signal(kept, old.get_signal_pad(rank), 1, 0)
        new = _SymmetricMemory.rendezvous(kept)
        assert (old.rank, new.rank) == (rank, 1 - rank)
        new.barrier()
        assert [new.get_buffer(peer, [1], kept.dtype).item() for peer in (0, 1)] == [1, 0]
        assert [old.get_buffer(peer, [1], kept.dtype).item() for peer in (0, 1)] == [0, 1]
        assert torch.ops.symm_mem.one_shot_all_reduce(kept, "sum", world()).eq(1).all()

    def after_finalize(rank):
        symmem.finalize()
        assert (
            torch.ops.symm_mem.two_shot_all_reduce_(allocate(4).fill_(1), "sum", world())
            .eq(2)
            .all()
        )

    on_ranks([again, after_finalize], 2)


@every_torch
def test_torchs_workspace_is_no_leak_but_an_unexcused_alloc_id_is():
    def main(rank):
        # The function names a GPU, so only its choice of device is replaced.
        with (
            mock.patch.object(torch.cuda, "is_current_stream_capturing", bool),
            mock.patch.object(torch.cuda, "current_device", int),
            mock.patch.object(torch.accelerator, "current_device_index", int),
            mock.patch.object(symm_mem, "torch", mock.Mock(wraps=torch, uint8=torch.uint8)) as seen,
        ):
            seen.device = lambda _: torch.device("cpu")
            sizes = [symm_mem.get_symm_mem_workspace(world(), n).buffer_size for n in (64, 256, 8)]
        assert sizes == [64, 256, 256]
        assert symmem.num_active_allocations() == 1
        assert_all_freed()
        allocate(4, alloc_id=1)
        with raises(LeakError, r"16 B.*test_torch_api.py:\d+"):
            assert_all_freed()

    with compiled_bridge():
        run_ranks(lambda rank: (symmem.install(), main(rank)), 1)


def test_a_forked_child_cannot_harm_its_parent():
    def fork(rank):
        tensor = allocate(4).fill_(rank)
        handle = symm_mem.rendezvous(tensor, world())
        if (child := os.fork()) == 0:
            status = 1
            try:
                with raises(symmem.StaleHandleError, "parent"):
                    handle.get_buffer(0, [4], torch.float32)
                with raises(symmem.StaleHandleError, "parent"):
                    handle.barrier()
                del tensor, handle
                assert allocate(4).fill_(9).sum() == 36
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        handle.barrier()
        assert torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", world()).eq(1).all()

    on_ranks([fork], 2)


@every_torch
def test_waits_yield_to_ctrl_c_and_notice_a_death():
    def main(rank):
        symmem.install()
        handle = symm_mem.rendezvous(allocate(4), world())
        pad = handle.get_signal_pad(rank, [1], torch.int64, 100)
        if rank == 1:
            handle.wait_signal(0)
            die()
        waits = [
            lambda: handle.wait_signal(1),
            lambda: torch.ops.symm_mem.nvshmem_wait_for_signal(pad, 1, 1),
        ]
        for wait in waits:
            with raises(KeyboardInterrupt, ""):
                # The timer is a Python thread, so it fires only if the wait gives up the GIL.
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
        handle.put_signal(1)
        for wait in waits[::-1]:
            with raises(symmem.PeerLostError, "rank 1"):
                wait()
        return "survived"

    with compiled_bridge(), pytest.raises(RankError) as failed:
        run_ranks(main, 2)
    assert failed.value.results == {0: "survived"}, failed.value


def test_waiting_for_a_signal_has_a_deadline(monkeypatch):
    def wait(rank):
        handle = symm_mem.rendezvous(allocate(4), world())
        with raises(symmem.PeerTimeoutError, "did not send it within 0.2 s; the signal reads 0"):
            torch.ops.symm_mem.nvshmem_wait_for_signal(handle.get_signal_pad(0), 5, 0)

    monkeypatch.setenv("SYMMEM_TIMEOUT", "0.2")
    on_ranks([wait], 1)


@every_torch
def test_installing_patches_only_what_the_manual_says_and_needs_a_back_end():
    def unpatched():
        methods = ["empty_strided_p2p", "get_buffer", "get_remote_tensor", "get_signal_pad"]
        methods += ["get_mempool_allocator"]  # Only its error changes.
        return vars(symm_mem) | {"get": None}, vars(_SymmetricMemory) | dict.fromkeys(methods)

    def main(rank):
        with raises(RuntimeError, "does not support device type cpu"):
            allocate(1)
        before = unpatched()
        if symmem.get_backend("cuda") is None:
            with raises(symmem.BackendUnavailableError, 'cannot install on "cuda"'):
                symmem.install("cuda")
        with raises(symmem.BackendUnavailableError, "no back end"):
            symmem.install("meta")
        symmem.install()
        assert unpatched() == before
        assert symmem.is_symm_mem_tensor(allocate(1))

    with compiled_bridge():
        run_ranks(main, 1, backend=None)


@every_torch
@pytest.mark.skipif(not torch.version.cuda, reason="a CPU build of torch has no other allocator")
def test_torchs_own_allocator_is_replaced_only_before_its_use():
    def in_time(rank):
        assert symm_mem.get_backend("cuda") == "CUDA"
        loader.choose("cuda")
        symm_mem.set_backend("NCCL")
        assert symm_mem.get_backend("cuda") == "SYMMEM"

    def too_late(rank):
        symmem.install("cpu")
        allocate(1)
        with raises(symmem.BackendUnavailableError, 'already used.*"cuda" stays "CUDA"'):
            loader.choose("cuda")

    with compiled_bridge():
        for main in (in_time, too_late):
            run_ranks(main, 1, backend=None)


@every_torch
def test_the_example_runs_on_four_ranks_and_frees_everything(monkeypatch):
    def main(rank):
        with mock.patch.object(sys, "argv", [str(EXAMPLE)]):
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        symmem.testing.assert_no_active_allocations()
        return symmem.memory_stats().peak_active_bytes

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with compiled_bridge():
        assert all(run_ranks(main, 4, backend=None, timeout=180))


def test_the_example_runs_under_torchrun_with_one_line_of_symmem():
    code = [
        line for line in EXAMPLE.read_text().split('"""', 2)[2].splitlines() if "symmem" in line
    ]
    assert len(code) == 1
    with compiled_bridge():
        output = torchrun(2, EXAMPLE, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "matches the dense layer" in output
