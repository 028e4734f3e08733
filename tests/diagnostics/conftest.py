import gc

import pytest

import symmem
from symmem import _runtime


@pytest.fixture(autouse=True)
def _planted_leaks_go_with_the_test():
    yield
    if symmem.num_active_allocations():
        gc.collect()


@pytest.fixture
def impatient(monkeypatch):
    """A failing check would first wait a second for torch's worker threads."""
    monkeypatch.setattr(_runtime, "_SETTLE_SECONDS", 0)
