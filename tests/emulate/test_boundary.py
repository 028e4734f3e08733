"""What emulation needs of torch, and what a process without it sees."""

import ctypes
import importlib
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem._emulate import activate, compat
from symmem.testing import RaceError, assert_no_races, run_ranks

pytestmark = pytest.mark.every_torch


def test_this_torch_has_every_private_name():
    absent = set() if torch.version.cuda else compat.ONLY_WITH_CUDA
    for name in compat.PATHS.keys() - absent:
        assert compat.find(name) is not None, name


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_after_a_plain_install_asking_for_cuda_points_to_emulation():
    def body(rank):
        import torch.distributed._symmetric_memory as symm_mem

        symmem.install()
        assert not torch.cuda.is_available()
        assert type(torch.device("cpu")) is torch.device
        for wrapped in (dist.init_process_group, torch.cuda.set_device):
            assert pickle.loads(pickle.dumps(wrapped)) is wrapped
        with pytest.raises(ValueError, match=r"Expected a cuda device, but got: cpu$"):
            torch.cuda.set_device("cpu")
        for ask in (
            lambda: torch.zeros(1, device="cuda"),
            lambda: torch.zeros(1).cuda(),
            lambda: torch.cuda.set_device(0),
            lambda: dist.init_process_group("nccl"),
            lambda: symm_mem.empty(1, device="cuda"),
            lambda: symmem.empty(1, device="cuda"),
            lambda: symmem.install("cuda"),
        ):
            with pytest.raises(Exception, match="symmem emulate"):
                ask()

    run_ranks(body, 1, backend=None)


@pytest.mark.with_dynamo
def test_the_gates_of_torchs_test_helpers_open():
    pytest.importorskip("expecttest", reason="torch's test helpers import it")

    def body(rank):
        activate(2, True)
        from torch.testing._internal import common_cuda, common_distributed, common_utils

        def gated():
            return "ran"

        assert common_cuda.SM90OrLater
        assert not common_cuda.SM100OrLater
        for gate in (
            common_utils.requires_cuda,
            common_utils.requires_cuda_p2p_access(),
            common_distributed.requires_nccl(),
            common_distributed.requires_multicast_support(),
            common_distributed.skip_if_lt_x_gpu(2),
        ):
            assert gate(gated)() == "ran"

    run_ranks(body, 1, backend=None)


def test_cuda_starts_with_the_real_gpus_hidden():
    """The double reads the variable as CUDA does: from C's environment, at its first call."""

    def body(rank):
        getenv, seen = ctypes.CDLL(None).getenv, []
        getenv.restype = ctypes.c_char_p
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
        torch.backends.cuda.is_built = lambda: True
        torch._C._cuda_getDeviceCount = lambda: seen.append(getenv(b"CUDA_VISIBLE_DEVICES"))
        torch._C._cuda_init = lambda: pytest.fail("a real GPU was started")
        activate(2, False)
        assert torch.ones(2, device="cuda:1").sum().item() == 2
        assert (seen[:1], getenv(b"CUDA_VISIBLE_DEVICES")) == ([b""], b"2,3")

    run_ranks(body, 1, backend=None)


def test_a_prebuilt_cuda_extension_is_refused(tmp_path):
    def build(name, *options):
        command = ["cc", "-shared", "-o", tmp_path / name, "-x", "c", os.devnull, "-x", "none"]
        subprocess.run([*command, "-Wl,--no-as-needed", *options], check=True)

    for extension, library in [("fast.so", "libcudart.so.0"), ("other.so", "libother.so.0")]:
        build(library, f"-Wl,-soname,{library}")
        build(extension, tmp_path / library)
        (tmp_path / library).unlink()

    def body(rank, folder):
        activate(1, False)
        sys.path.append(folder)
        for kind, load in [
            (ImportError, importlib.import_module),
            (OSError, lambda name: torch.ops.load_library(f"{folder}/{name}.so")),
        ]:
            with pytest.raises(kind, match=r"symmem emulate cannot .* CUDA extension .*fast"):
                load("fast")
            with pytest.raises(kind) as caught:
                load("other")
            assert "symmem emulate" not in str(caught.value)

    run_ranks(body, 1, str(tmp_path), backend=None)


def test_a_stream_waits_for_a_word_through_cudas_bindings():
    pytest.importorskip("cuda.bindings", reason="only a build of torch for CUDA brings it")

    def body(rank):
        activate(1, False)
        from cuda.bindings import driver

        flag, stream = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.Stream()
        where, flags = (stream.cuda_stream, flag.data_ptr()), driver.CUstreamWaitValue_flags
        driver.cuStreamWriteValue32(*where, 2, 0)
        done = driver.cuStreamWaitValue32(*where, 1, flags.CU_STREAM_WAIT_VALUE_GEQ)
        assert (done, flag.item()) == ((driver.CUresult.CUDA_SUCCESS,), 2)
        with pytest.raises(symmem.PeerTimeoutError, match="work that is queued later"):
            driver.cuStreamWaitValue32(*where, 1, flags.CU_STREAM_WAIT_VALUE_EQ)
        with pytest.raises(symmem.BackendUnavailableError, match="cuInit"):
            driver.cuInit(0)

    run_ranks(body, 1, backend=None)


def test_a_wait_for_a_word_follows_only_the_write_that_it_needed():
    pytest.importorskip("cuda.bindings", reason="only a build of torch for CUDA brings it")

    def body(rank):
        activate(2, False)
        import torch.distributed._symmetric_memory as symm_mem
        from cuda.bindings import driver

        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        t, side = symm_mem.empty(4, device="cuda"), torch.cuda.Stream()
        handle = symm_mem.rendezvous(t, dist.group.WORLD)

        def hand_over(source, awaited):
            """The writer signals 1 before it fills the tensor, and 2 after."""
            local = torch.zeros(1, dtype=torch.int32, device="cuda")
            sent, received = (handle.signal_pad_ptrs[each] + 1024 for each in (1 - rank, rank))
            if source == rank:
                sent = received = local.data_ptr()
            driver.cuStreamWriteValue32(0, received, 0, 0)
            dist.barrier()
            with assert_no_races():
                driver.cuStreamWriteValue32(0, sent, 1, 0)
                t.fill_(1)
                driver.cuStreamWriteValue32(0, sent, 2, 0)
                driver.cuStreamWaitValue32(side.cuda_stream, received, awaited, 0)
                with side:
                    handle.get_buffer(source, (4,), t.dtype).sum()

        for source in (rank, 1 - rank):
            hand_over(source, 2)
            with pytest.raises(RaceError, match="fill_"):
                hand_over(source, 1)

    run_ranks(body, 2, backend=None)
