import functools
import gc
import os
from pathlib import Path

import pytest

import symmem
from symmem._base import cuda
from symmem._runtime import settling
from symmem.testing import _spawner, run_ranks
from tests.support import ROOT, hosts

# Each torch's libraries and each Triton kernel are compiled once, and kept between runs.
os.environ["SYMMEM_CACHE_DIR"] = str(ROOT / "build" / "bridge-cache")
os.environ["TRITON_CACHE_DIR"] = str(ROOT / "build" / "triton-cache")
# Or most of Inductor's time goes on probing the compiler, and on headers that are used once.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def pytest_report_header():
    return f"GPU tests are deselected: {why}" if (why := cuda.problem()) else None


def pytest_collection_modifyitems(config, items):
    if cuda.problem():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(autouse=True)
def _fresh_runtime():
    """Many tests use the pytest process itself, as a world of one."""

    def nothing_is_active():
        if symmem.num_active_allocations():
            gc.collect()
        return not symmem.num_active_allocations()

    nothing_is_active()
    yield
    if nothing_is_active():
        symmem.finalize()


@pytest.fixture(autouse=True)
def _preloaded(request, monkeypatch):
    """Or each rank would take two seconds to import Dynamo."""
    if request.node.get_closest_marker("with_dynamo"):
        monkeypatch.setattr(_spawner, "preloaded", ("torch._dynamo",))


@pytest.fixture
def impatient(monkeypatch):
    """A failing check would first wait a second for torch's worker threads, and spend another on
    looking for garbage among the objects that are older than the test.
    """
    monkeypatch.setattr(settling, "SECONDS", 0)
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def on_hosts():
    """`hosts.run_on_hosts`, on two new network namespaces."""
    try:
        with hosts.two_namespaces() as names:
            yield functools.partial(hosts.run_on_hosts, names)
    except hosts.NoNamespaces as why:
        pytest.skip(str(why))


def _missing(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


@pytest.fixture(scope="session")
def distilgpt2():
    """The folder that has the model and its tokenizer."""
    if not (folder := ROOT / "build" / "distilgpt2").is_dir():
        _missing("needs: make build/distilgpt2")
    return str(folder)


@pytest.fixture(scope="session")
def wheels():
    """The folder into which backends/nvshmem/requirements.txt has been installed."""
    folder = Path(os.environ.get("SYMMEM_TEST_NVIDIA") or ROOT / "build" / "nvidia").resolve()
    if not (folder / "nvidia" / "nvshmem").is_dir():
        requirements = ROOT / "tests/backends/nvshmem/requirements.txt"
        _missing(f"needs: pip install --no-deps --target {folder} -r {requirements}")
    return folder


@pytest.fixture(scope="session")
def device_library(wheels):
    """The environment in which symmem finds NVIDIA's own bitcode."""
    return {"NVSHMEM_LIB_DIR": str(wheels / "nvidia" / "nvshmem" / "lib")}


@pytest.fixture(scope="session")
def linked_kernels(device_library):
    """The same, with symmem's own two kernels in Triton's cache, so that no rank compiles them."""

    def body(rank):
        os.environ.update(device_library)
        from symmem._backends.nvshmem import linked_kernels

        for name in ("symmem_atomic", "symmem_transfer"):
            linked_kernels.image(name, 90)

    run_ranks(body, 1, backend=None, timeout=300)
    return device_library
