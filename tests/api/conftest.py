import gc

import pytest

import symmem


@pytest.fixture(autouse=True)
def fresh_runtime():
    """These tests use the pytest process itself, as a world of one."""
    yield
    if symmem.num_active_allocations():
        gc.collect()
    if not symmem.num_active_allocations():
        symmem.finalize()
