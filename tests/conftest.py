import functools
import gc
import os

import pytest

import symmem
from symmem._base import cuda
from symmem._runtime import settling
from tests.support import ROOT, hosts

# Each torch's libraries are compiled once, and kept between runs.
os.environ["SYMMEM_CACHE_DIR"] = str(ROOT / "build" / "bridge-cache")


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


@pytest.fixture
def impatient(monkeypatch):
    """A failing check would first wait a second for torch's worker threads."""
    monkeypatch.setattr(settling, "SECONDS", 0)


@pytest.fixture
def on_hosts():
    """`hosts.run_on_hosts`, on two new network namespaces."""
    try:
        with hosts.two_namespaces() as names:
            yield functools.partial(hosts.run_on_hosts, names)
    except hosts.NoNamespaces as why:
        pytest.skip(str(why))
