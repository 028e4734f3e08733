import gc

import pytest

import symmem
from symmem import _runtime


@pytest.fixture(autouse=True)
def _no_cycles_from_other_tests():
    def sweep():
        if symmem.num_active_allocations():
            gc.collect()

    sweep()
    yield
    sweep()


@pytest.fixture
def impatient(monkeypatch):
    """A failing check would first wait a second for torch's worker threads."""
    monkeypatch.setattr(_runtime, "_SETTLE_SECONDS", 0)
