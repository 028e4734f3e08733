import gc

import pytest

from symmem import _runtime


@pytest.fixture(autouse=True)
def _planted_leaks_go_with_the_test():
    yield
    if any(each.active_allocations() for each in _runtime._heaps.matching(None)):
        gc.collect()


@pytest.fixture
def impatient(monkeypatch):
    """A failing check first waits a second for torch's worker threads, and these tests have none."""
    monkeypatch.setattr(_runtime, "_SETTLE_SECONDS", 0)
