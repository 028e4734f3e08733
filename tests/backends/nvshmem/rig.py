"""Builds the double in double/, and sets ranks up to use it in place of a GPU."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import sys
import threading
import types
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

import symmem
from symmem import _C
from symmem._backends.nvshmem import libraries
from symmem._base import cuda
from symmem._runtime.context import context
from symmem.testing import run_ranks
from tests.support import ROOT
from tests.support.ranks import pretend_host

from .gpu import Gpu

DRIVER = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"
VERBS = "libibverbs.so.1"

# These read no element, so they need not wait for the stream.
_METADATA = {
    *("__get__", "__getitem__", "__len__", "_is_view", "as_strided", "data_ptr", "is_conj"),
    *("is_contiguous", "is_neg", "numel", "size", "split", "storage_offset", "untyped_storage"),
    "view",
}

_library = None
_thread = threading.local()


@functools.cache
def build():
    """A folder laid out like site-packages, whose NVIDIA wheels hold the double."""
    sources = sorted((Path(__file__).parent / "double").iterdir())
    kernel = [ROOT / "csrc" / name for name, _ in _C.nvshmem.kernel_sources()]
    kernel.append(ROOT / "tests/support/cuda_on_threads.hpp")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources + kernel))
    digest.update(os.fsencode(ROOT))
    folder = ROOT / "build" / "double" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            command = [
                *(os.environ.get("CXX", "g++"), "-std=c++20", "-Wall", "-Wextra", "-shared"),
                *("-fPIC", "-fvisibility=hidden", "-pthread", f"-Wl,-soname,{DRIVER},-Bsymbolic"),
                *(f"-I{ROOT}/csrc", f"-I{ROOT}/tests", f'-DSOURCE_FOLDER="{ROOT}/csrc"'),
                # As on a GPU, any type may alias any other, and a misaligned access is a fault.
                *("-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-Wno-unknown-pragmas"),
                *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
                *("-o", folder / DRIVER, *(path for path in sources if path.suffix == ".cpp")),
            ]
            subprocess.run(command, check=True)
            # NVML's functions are found through its dependency on the driver.
            for name, needs in {VERBS: [], NVML: ["-Wl,--no-as-needed", folder / DRIVER]}.items():
                empty = ["-shared", f"-Wl,-soname,{name}", *needs, "-xc++", "/dev/null"]
                subprocess.run([command[0], *empty, "-o", folder / name], check=True)
            _lay_out(folder)
            (folder / "old").mkdir(exist_ok=True)
            without = (
                (folder / DRIVER).read_bytes().replace(b"cuCtxRecordEvent", b"not_in_cuda_12_4")
            )
            (folder / "old" / DRIVER).write_bytes(without)
            _lay_out(folder / "old")
            (folder / "done").touch()
    return folder


def _lay_out(folder):
    for name in (f"nvshmem/lib/{libraries.NVSHMEM}", "cu13/lib/libnvrtc.so.13"):
        link = folder / "nvidia" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(folder / DRIVER)


def call(name, *arguments, returns=ctypes.c_long):
    """Calls a function of the double; integers are passed as 64 bits."""
    function = _library[name]
    function.restype = returns
    return function(*(ctypes.c_long(each) if type(each) is int else each for each in arguments))


def log(*names):
    """This rank's collective calls into NVSHMEM so far, as (name, number, number)."""
    lines = map(str.split, call("double_log", returns=ctypes.c_char_p).decode().splitlines())
    return [(name, int(a), int(b)) for name, a, b in lines if not names or name in names]


def current_stream(index=None):
    return getattr(_thread, "stream", 0)


class _InStreamOrder(torch.overrides.TorchFunctionMode):
    """On a GPU, torch's operations are queued behind the current stream's work. Here they wait."""

    def __init__(self):
        super().__init__()
        # A GPU's allocator reuses memory in stream order, so a kernel may outlive its result.
        self.results = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.new_empty:
            self.results.append(func(*args, **(kwargs or {})))
            return self.results[-1]
        if args and isinstance(args[0], torch.Tensor) and func.__name__ not in _METADATA:
            call("double_catch_up", current_stream())
        return func(*args, **(kwargs or {}))


def install(folder, rank):
    """Gives this process a "GPU". The product's own loader finds the double's libraries."""
    global _library
    nvml = folder / NVML
    if os.environ.get("DOUBLE_OLD_DRIVER"):
        folder /= "old"
    _library = ctypes.CDLL(str(folder / DRIVER))
    ctypes.CDLL(str(nvml))
    sys.path.insert(0, str(folder))
    if torch.version.cuda:  # It has loaded the real ones.
        libraries.already_loaded = lambda name: None
    cuda.DLPACK_DEVICE_TYPE = 1
    cuda.cuda_major = lambda: 13
    cuda.problem = lambda: None
    cuda.device_count = lambda: 8
    cuda.current_device = lambda: 0 if os.environ.get("DOUBLE_ONE_CARD") else rank
    if os.environ.get("DOUBLE_HIDDEN_PEERS"):  # As a launcher does with CUDA_VISIBLE_DEVICES.
        os.environ["DOUBLE_VISIBLE_CARD"] = str(cuda.current_device())
        cuda.device_count, cuda.current_device = lambda: 1, lambda: 0
    cuda.hold_context = lambda index: None
    cuda.current_stream = current_stream
    cuda.is_capturing = lambda: bool(call("double_is_capturing", current_stream()))
    cuda.synchronize = lambda index: synchronize()
    cuda.is_on = lambda tensor, index: tensor.is_cpu
    cuda.new_stream = lambda index: types.SimpleNamespace(cuda_stream=call("double_new_stream"))
    if os.environ.get("DOUBLE_RANKS_PER_NVLINK"):  # The driver takes all its GPUs to be linked.
        os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "ibrc")
    if on_host := os.environ.get("DOUBLE_RANKS_PER_HOST"):
        pretend_host(rank // int(on_host))


def run(body, world, **environment):
    """Runs ``body(rank)`` on ranks that have the double, and these variables."""
    folder = build()

    def main(rank):
        for name in [name for name in os.environ if name.startswith("NVSHMEM_")]:
            del os.environ[name]
        os.environ.update({name: str(value) for name, value in environment.items()})
        install(folder, rank)
        with _InStreamOrder():
            return body(rank)

    return run_ranks(main, world, timeout=120)


def run_audited(body, world, **environment):
    """As ``run``; then finalizes, and audits the calls that the ranks made."""

    def main(rank):
        result = body(rank)
        symmem.finalize()
        assert call("double_resources") == 0, "something was not given back to the driver"
        assert len(log("init_module")) == len(log("finalize_module")), "a module is still known"
        return result, log("init", "malloc", "free", "finalize")

    results, logs = zip(*run(main, world, **environment), strict=True)
    audit(logs)
    return list(results)


def audit(logs):
    """All ranks made the same calls in the same order, and freed each block exactly once."""
    assert all(each == logs[0] for each in logs), "the ranks' calls differ"
    live = set()
    for name, *block in logs[0]:
        if name == "malloc":
            live.add(tuple(block))
        elif name == "free":
            assert tuple(block) in live, "a block was freed twice"
            live.remove(tuple(block))
    assert not live, f"never freed: {live}"


def synchronize():
    call("double_synchronize")


def held_bytes():
    return call("double_held_bytes")


@contextlib.contextmanager
def new_stream():
    previous, _thread.stream = current_stream(), call("double_new_stream")
    try:
        yield
    finally:
        _thread.stream = previous


def delay(seconds):
    call("double_delay", current_stream(), int(seconds * 1e6))


@contextlib.contextmanager
def stalled():
    hold = call("double_hold", current_stream())
    try:
        yield
    finally:
        call("double_release", hold)


def fill(tensor, byte):
    call("double_fill", current_stream(), tensor.data_ptr(), byte, tensor.nbytes)


def capture(work):
    """The graph is destroyed with the function that replays it."""
    with new_stream():
        graph = call("double_begin_capture", current_stream())
        try:
            work()
        finally:
            call("double_end_capture", graph)

    def replay():
        call("double_replay", current_stream(), graph)

    weakref.finalize(replay, call, "double_destroy_graph", graph)
    return replay


def costs(work):
    """What ``work()`` costs this rank. All but the rounds are the double's own counts."""

    def counts():
        return {
            "launches": call("double_launches"),
            "host_rounds": context.groups.resolve(None).rounds,
            "device_syncs": call("double_synchronizations"),
            "nvshmem_calls": call("double_nvshmem_calls"),
        }

    before = counts()
    work()
    return {name: count - before[name] for name, count in counts().items()}


def new_group(backend, ranks=None, plain_device_type="cpu"):
    """Gloo stands in for NCCL. As it is given torch's CPU tensors, it sees no stream."""

    def new_gloo(store, rank, world_ranks, name, timeout, options):
        return dist.ProcessGroupGloo(store, rank, len(world_ranks), timeout)

    cuda.new_nccl_backend = new_gloo
    cuda.TORCH_DEVICE_TYPE = plain_device_type
    return dist.new_group(ranks, backend=backend)


def gpu(**environment):
    """The double, for the suites."""
    return Gpu(
        device="cuda",
        collective=True,
        held_bytes=held_bytes,
        launch=functools.partial(run_audited, **environment),
        synchronize=synchronize,
        world_sizes=tuple(range(1, 9)),
        new_stream=new_stream,
        delay=delay,
        stalled=stalled,
        fill=fill,
        capture=capture,
        new_group=new_group,
    )
