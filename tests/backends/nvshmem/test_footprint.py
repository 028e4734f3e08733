"""What NVSHMEM costs a rank, what it is told about the ranks' places, and a plain exit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem._backends.nvshmem import kernel, libraries
from symmem._base import cuda
from symmem.testing import RankError
from tests.support.ranks import pretend_host

from . import rig
from .test_lifecycle import remake_world

MIB = 1 << 20
STEP = 512 * MIB


def has_a_proxy():
    return any("proxy" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


@pytest.mark.parametrize(
    ("machine", "busy"),
    [
        ({"DOUBLE_MULTICAST": 1}, False),
        ({"DOUBLE_ONE_CARD": 1}, False),
        # Atomics between these GPUs go through the network, if there is one.
        ({"DOUBLE_NO_PEER_ATOMICS": 1}, True),
        ({"DOUBLE_NO_PEER_ATOMICS": 1, "DOUBLE_NO_INFINIBAND": 1}, False),
        ({"DOUBLE_RANKS_PER_HOST": 1}, True),
        ({"NVSHMEM_REMOTE_TRANSPORT": "ibrc"}, True),
        ({"NVSHMEM_DISABLE_P2P": 1}, True),
    ],
)
def test_an_idle_rank_has_one_step_of_heap_and_a_thread_only_for_the_network(machine, busy):
    def body(rank):
        free = rig.call("double_free_memory")
        symmem.init("cuda")
        # A job that this process starts may be placed otherwise.
        assert os.environ.get("NVSHMEM_REMOTE_TRANSPORT") == machine.get("NVSHMEM_REMOTE_TRANSPORT")
        return free - rig.call("double_free_memory"), has_a_proxy()

    assert rig.run_audited(body, 2, **machine) == [(STEP, busy)] * 2


def test_the_network_stays_if_any_rank_cannot_see_a_peers_gpu():
    def body(rank):
        cuda.device_count = lambda: 2 if rank else 1
        symmem.init("cuda")
        return has_a_proxy()

    assert rig.run_audited(body, 2) == [True, True]


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({}, 249, 250),
        ({"NVSHMEM_MAX_TEAMS": 128}, 498, 499),
        ({"NVSHMEM_DISABLE_NCCL": 0}, 633, 634),
    ],
)
def test_the_figures_add_up_to_what_the_driver_counts(settings, least, most):
    def body(rank):
        free = rig.call("double_free_memory")
        for size in (1, 600 * MIB):
            kept = symmem.empty(size, dtype=torch.uint8, device="cuda")
            stats = symmem.memory_stats()
            assert least * MIB <= stats.nvshmem_bytes < most * MIB
            taken = free - rig.call("double_free_memory")
            assert stats.heap_bytes + stats.nvshmem_bytes == pytest.approx(taken, abs=MIB)
        assert symmem.memory_stats("cpu").nvshmem_bytes == 0
        del kept
        symmem.finalize()
        assert symmem.memory_stats().nvshmem_bytes == 0

    rig.run_audited(body, 2, **settings)


@pytest.mark.parametrize(
    "settings",
    [{"DOUBLE_MINOR_VERSION": 9}, {"NVSHMEM_CUMEM_GRANULARITY": 2 * MIB, "NVSHMEM_MAX_TEAMS": 256}],
)
def test_a_start_that_needs_several_steps_is_refused_if_only_one_fits(settings):
    def body(rank):
        with pytest.raises(symmem.OutOfMemoryError, match="would have to grow"):
            symmem.init("cuda")
        assert rig.log() == []

    rig.run(body, 2, DOUBLE_MEMORY_MIB=900, **settings)


def test_ranks_that_share_a_card_start_without_multicast(capfd):
    def body(rank):
        tensor = symmem.full((4,), 1.0, device="cuda")
        return symmem.rendezvous(tensor).multicast_ptr, ops.all_reduce(tensor)[0].item()

    machine = {"DOUBLE_ONE_CARD": 1, "DOUBLE_MULTICAST": 1}
    assert rig.run_audited(body, 2, **machine) == [(0, 2)] * 2
    with pytest.raises(RankError, match="status 255"):
        rig.run(body, 2, NVSHMEM_DISABLE_NVLS=0, **machine)
    assert "bound to the same GPU twice" in capfd.readouterr().err


def test_a_world_that_outgrows_its_host_is_told_to_restart():
    def body(rank):
        symmem.init("cuda")
        symmem.finalize()
        pretend_host(rank)
        remake_world(rank, 2, "wider")
        with pytest.raises(symmem.BackendUnavailableError, match=r"without a network.*Restart"):
            symmem.init("cuda")
        dist.barrier()

    rig.run(body, 2)


@pytest.mark.parametrize("kept", [True, False])
def test_an_exit_without_finalize_leaves_infinibands_driver_to_the_proxy_thread(kept):
    program = (
        "import pathlib, sys, symmem; from tests.backends.nvshmem import rig;"
        "rig.install(pathlib.Path(sys.argv[1]), 0);"
        + ("" if kept else "rig.libraries.keep_network_drivers = lambda: None;")
        + "tensor = symmem.empty(4, device='cuda')"
    )
    machine = {"DOUBLE_MINOR_VERSION": "9", "NVSHMEM_REMOTE_TRANSPORT": "ibrc"}
    done = subprocess.run(
        [sys.executable, "-c", program, rig.build()],
        cwd=rig.ROOT,
        env=os.environ | machine,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, "had been unloaded" in done.stderr) == (0 if kept else 255, not kept)


def test_the_kernels_are_compiled_once_for_all_processes(tmp_path):
    def compilations(cache, capability=90):
        def body(rank):
            compiled, image = [], kernel.image
            kernel.image = lambda nvrtc, wanted: compiled.append(wanted) or image(nvrtc, 90)
            assert b"sm_90" in kernel.cached_image(libraries.find_nvrtc().path, capability)
            return len(compiled)

        return rig.run(body, 1, SYMMEM_CACHE_DIR=cache)[0]

    assert [compilations(tmp_path / "new") for _ in range(2)] == [1, 0]
    (file,) = (tmp_path / "new").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert [compilations(tmp_path / "new") for _ in range(2)] == [1, 0]
    assert compilations(tmp_path / "new", capability=80) == 1
    assert compilations(file / "cannot be a folder") == 1
