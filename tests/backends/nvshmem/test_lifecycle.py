"""Starting, sharing and ending NVSHMEM, and every way in which that fails. Over the double."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem._backends.nvshmem import libraries
from symmem._base import cuda
from symmem.testing import RankError, assert_all_freed
from tests.support.ranks import die, launcher_store, pretend_host

from . import rig


def empty(count=8):
    return symmem.empty(count, dtype=torch.uint8, device="cuda")


def remake_world(rank, world, name):
    dist.destroy_process_group()
    if rank < world:
        store = dist.PrefixStore(name, launcher_store())
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)


class OtherUser:
    """Another library in the process that uses NVSHMEM, such as torch's own back end."""

    def __init__(self, rank, world):
        context = ctypes.c_void_p()
        rig.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        rig.call("cuCtxPushCurrent_v2", context)
        unique = ctypes.create_string_buffer(128)
        rig.call("nvshmemx_get_uniqueid", unique)
        ids = [None] * dist.get_world_size()
        dist.all_gather_object(ids, unique.raw)
        unique.raw = ids[dist.get_rank() - rank]
        attributes = (ctypes.c_int * 36)(0x10090, 0, 0, 0, 0x10080, 0, 0x10018)
        rig.call("nvshmemx_set_attr_uniqueid_args", rank, world, unique, attributes)
        rig.call("nvshmemx_hostlib_init_attr", 8, attributes)


def test_it_starts_at_first_use_and_describes_itself():
    def body(rank):
        assert symmem.is_nvshmem_available()
        assert symmem.get_backend("cuda") == "NVSHMEM"
        assert rig.log() == []
        with torch.device("cpu"):
            tensor = empty()
        handle = symmem.rendezvous(tensor)
        assert handle.device == symmem.active_allocations()[0].device == torch.device("cuda", rank)
        assert handle.multicast_ptr == 0
        assert symmem.num_active_allocations("cpu") == 0
        stats = symmem.memory_stats("cuda")
        assert stats.internal_bytes >= 16 << 20
        assert stats.reserved_bytes <= stats.heap_bytes < 513 << 20
        assert rig.held_bytes() <= stats.reserved_bytes
        symmem.init("cuda", strict=False)
        with pytest.raises(symmem.InvalidArgumentError, match="already running"):
            symmem.init("cuda", timeout=5)
        with pytest.raises(symmem.InvalidArgumentError, match="with early_checks=True"):
            symmem.init("cuda", early_checks=False)

    rig.run_audited(body, 2)


def test_a_world_of_one_needs_no_process_group():
    def body(rank):
        dist.destroy_process_group()
        tensor = symmem.full((4,), 3.0, device="cuda")
        symmem.rendezvous(tensor).barrier()
        assert ops.all_reduce(tensor, "avg").eq(3).all()

    rig.run_audited(body, 1)


def test_finalize_returns_the_card_and_a_second_init_bootstraps_again():
    def body(rank):
        free = rig.call("double_free_memory")
        for _ in range(3):
            symmem.rendezvous(empty(), dist.new_group([0, 1]))
            assert rig.call("double_free_memory") < free
            symmem.finalize()
            assert (rig.call("double_free_memory"), rig.call("double_resources")) == (free, 0)
            assert symmem.memory_stats().heap_bytes == 0
        assert [name for name, *_ in rig.log("init", "finalize")] == ["init", "finalize"] * 3

    rig.run_audited(body, 2)


def test_a_second_device_is_refused_on_all_ranks():
    def body(rank):
        with pytest.raises(symmem.InvalidArgumentError, match="last GPU is cuda:7"):
            symmem.empty(1, device="cuda:8")
        empty()
        with pytest.raises(symmem.SymmemError, match="serves one GPU"):
            symmem.empty(1, device=f"cuda:{rank * 5}")
        empty()

    rig.run_audited(body, 2)


def test_another_world_must_finalize_first_and_then_frees_what_the_first_left():
    def body(rank):
        tensor = empty()
        symmem.rendezvous(empty())
        remake_world(rank, 2, "second")
        for call in (empty, symmem.collect, lambda: symmem.rendezvous(tensor)):
            with pytest.raises(symmem.SymmemError, match="earlier world"):
                call()
        tensor = None
        calls = rig.log()
        symmem.finalize()
        assert rig.log() == calls
        symmem.rendezvous(kept := empty()).barrier()
        del kept

    rig.run_audited(body, 2)


def test_a_smaller_world_cannot_take_over():
    def body(rank):
        empty()
        dist.barrier()
        remake_world(rank, 1, "smaller")
        symmem.finalize()
        with pytest.raises(symmem.BackendUnavailableError, match=r"earlier world.*Restart"):
            empty()

    rig.run(body, 2)


def test_nvshmem_is_shared_with_a_user_of_the_same_world():
    def body(rank):
        OtherUser(rank, 2)
        theirs = [rig.call("nvshmem_malloc", 4096)]
        tensor = empty().fill_(rank)
        theirs.append(rig.call("nvshmem_malloc", 4096))
        assert symmem.rendezvous(tensor).get_buffer(1 - rank, [8], torch.uint8).eq(1 - rank).all()
        del tensor
        symmem.finalize()
        assert rig.call("nvshmemx_init_status", returns=ctypes.c_int) == 2
        assert rig.held_bytes() == 2 * 4096
        for block in theirs:
            rig.call("nvshmem_free", block)
        rig.call("nvshmemx_hostlib_finalize")
        return rig.log("init", "malloc", "free", "finalize")

    rig.audit(rig.run(body, 2))


def test_a_user_with_another_world_is_refused():
    def body(rank):
        OtherUser(0, 1)
        with pytest.raises(symmem.BackendUnavailableError, match=r"another library.*rank 0 of 1"):
            empty()
        assert len(rig.log()) == 1

    rig.run(body, 2)


def without_gpu():
    cuda.problem = lambda: "its GPU fell off the bus"


def without_library():
    libraries.from_system = libraries.already_loaded = lambda name: None
    sys.path[:] = [entry for entry in sys.path if not os.path.isdir(f"{entry}/nvidia")]


@pytest.mark.parametrize(
    ("mishap", "error", "message"),
    [
        (without_gpu, symmem.BackendUnavailableError, "fell off the bus"),
        (without_library, symmem.BackendUnavailableError, "pip install nvidia-nvshmem-cu13"),
        (
            lambda: os.environ.update(DOUBLE_MINOR_VERSION="3"),
            symmem.BackendUnavailableError,
            r"NVSHMEM 3\.3\.5, but symmem needs 3\.4\.5",
        ),
        (
            lambda: os.environ.update(DOUBLE_MINOR_VERSION="5"),
            symmem.BackendUnavailableError,
            r"releases differ.*3\.4\.5 on rank 0, 3\.5\.5 on rank 1",
        ),
        (
            lambda: os.environ.update(NVSHMEM_CUMEM_GRANULARITY="0.25G"),
            symmem.BackendUnavailableError,
            "settings differ.*granule=268435456",
        ),
        (
            lambda: os.environ.update(NVSHMEM_MAX_MEMORY_PER_GPU="lots"),
            symmem.SymmemError,
            "NVSHMEM_MAX_MEMORY_PER_GPU is 'lots'",
        ),
        (
            lambda: rig.call("double_take_memory", 3800 << 20),
            symmem.OutOfMemoryError,
            "has .* free",
        ),
        (
            lambda: os.environ.update(SYMMEM_EARLY_CHECKS="no"),
            symmem.BackendUnavailableError,
            "settings differ.*early_checks=False on rank 1",
        ),
        (lambda: pretend_host("other"), symmem.BackendUnavailableError, "ranks on every host"),
    ],
)
def test_one_ranks_mishap_stops_all_before_nvshmem_is_entered(mishap, error, message):
    def body(rank):
        if rank == 1:
            mishap()
        with pytest.raises(error, match=f"(?s){message}"):
            empty()
        gc.collect()
        assert (rig.log(), rig.call("double_resources")) == ([], 0)
        symmem.collect()

    rig.run(body, 3)


def test_a_device_set_up_that_fails_on_one_rank_is_seen_though_init_returns_0():
    def body(rank):
        os.environ["DOUBLE_DEVICE_SETUP_FAILS"] = str(rank)
        with pytest.raises(symmem.BackendUnavailableError, match=r"(?s)rank 1.*set up the GPU"):
            empty()
        with pytest.raises(symmem.BackendUnavailableError, match="restart the process"):
            empty()
        symmem.finalize()
        assert [name for name, *_ in rig.log()] == ["init"]

    rig.run(body, 2)


def test_teams_that_could_not_be_set_up_are_seen_though_the_status_says_initialized():
    def body(rank):
        os.environ["DOUBLE_TEAM_SETUP_FAILS"] = str(rank)
        with pytest.raises(symmem.BackendUnavailableError, match=r"(?s)rank 1.*proxy or its teams"):
            empty()
        with pytest.raises(symmem.BackendUnavailableError):
            empty()
        assert rig.log("malloc") == []
        assert symmem.zeros(4).sum() == 0

    rig.run(body, 2)


def test_a_bootstrap_that_never_returns_meets_the_deadline():
    def body(rank):
        symmem.collect()  # Links the ranks, with time to spare.
        with pytest.raises(symmem.BackendUnavailableError, match="did not finish within 2 s"):
            symmem.init("cuda", timeout=2)
        with pytest.raises(symmem.BackendUnavailableError, match="never returned"):
            empty()

    rig.run(body, 2, DOUBLE_BOOTSTRAP_HANGS=1)


@pytest.mark.parametrize("dies", ["before the call", "while the call waits for the GPU"])
def test_after_a_lost_peer_nothing_enters_nvshmem(dies):
    def body(rank):
        tensor, other = empty(), empty()
        handle = symmem.rendezvous(tensor)
        dist.barrier()
        if rank == 1:
            time.sleep(0 if dies == "before the call" else 0.5)
            die()
        handle.barrier()
        time.sleep(0.5 if dies == "before the call" else 0)
        del other
        calls = rig.log()
        for call in (empty, symmem.collect, lambda: ops.put(tensor, handle, 1)):
            with pytest.raises(symmem.PeerLostError, match="rank 1"):
                call()
        assert rig.call("double_synchronize") != 0, "the kernel that waited must stop the device"
        tensor = None
        symmem.finalize()
        assert rig.log() == calls
        raise RuntimeError("nothing entered")  # After its fault, this rank cannot succeed.

    with pytest.raises(RankError, match="RuntimeError: nothing entered"):
        rig.run(body, 2)


def test_a_device_that_never_finishes_meets_the_deadline_and_ctrl_c():
    def body(rank):
        symmem.init("cuda", timeout=1)
        handle = symmem.rendezvous(tensor := empty())
        handle.wait_signal(0, timeout_ms=60_000)
        empty()
        with pytest.raises(symmem.PeerTimeoutError, match="GPU did not finish within 1 s"):
            empty()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            [symmem.collect(), time.sleep(5)]
        with rig.new_stream():
            handle.put_signal(0)
        del tensor
        assert_all_freed()

    rig.run(body, 1)


def test_a_cuda_fault_on_one_rank_is_an_error_on_all():
    def body(rank):
        tensor = empty(16)
        if rank == 1:
            rig.call("double_fault")
        for call in (empty, symmem.collect, lambda: ops.all_reduce(tensor)):
            with pytest.raises(symmem.BackendUnavailableError, match="ILLEGAL_ADDRESS"):
                call()

    with pytest.raises(RankError, match="while waiting for the device") as raised:
        rig.run(body, 2)
    assert list(raised.value.failures) == [1], "a rank whose GPU has failed cannot succeed"


def test_a_forked_child_leaves_the_gpu_alone():
    def body(rank):
        tensor = empty().fill_(4)
        handle = symmem.rendezvous(tensor)
        if (child := os.fork()) == 0:
            calls = rig.call("double_driver_calls")
            del tensor
            gc.collect()
            os._exit(handle.is_valid or rig.call("double_driver_calls") != calls)
        assert os.waitpid(child, 0)[1] == 0
        handle.barrier()
        assert tensor.eq(4).all()

    rig.run_audited(body, 2)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("rig.delay(0.3); handle.put_signal(0); handle.wait_signal(0)", 0),
        ("handle.wait_signal(0); 1 / 0", 1),
    ],
    ids=["a kernel that will end", "one that will not, after an error"],
)
def test_a_program_may_exit_with_live_tensors_and_queued_kernels(ending, status):
    program = (
        "import pathlib, sys, symmem; from tests.backends.nvshmem import rig;"
        "rig.install(pathlib.Path(sys.argv[1]), 0);"
        f"handle = symmem.rendezvous(tensor := symmem.empty(4, device='cuda')); {ending}"
    )
    done = subprocess.run([sys.executable, "-c", program, rig.build()], cwd=rig.ROOT, timeout=120)
    assert done.returncode == status


def test_the_double_ends_the_process_as_the_real_library_does():
    def body(rank):
        OtherUser(0, 1)
        block = rig.call("nvshmem_malloc", 512)
        [
            lambda: [rig.call("nvshmem_free", block) for _ in range(2)],
            lambda: rig.call("nvshmem_malloc", 5 << 30),
            lambda: rig.call("nvshmem_ptr", block, 1),
            lambda: [rig.call("nvshmemx_hostlib_finalize") for _ in range(2)],
            lambda: [
                rig.delay(0.5),
                rig.call("double_fill", 0, block, 1, 512),
                rig.call("nvshmem_free", block),
                rig.synchronize(),
            ],
        ][rank]()

    with pytest.raises(RankError) as raised:
        rig.run(body, 5)
    assert list(raised.value.failures.values()) == ["exited with status 255"] * 5
