"""Programs that are written for GPUs run, and their planted faults fail as they would there."""

import pytest

from .scenarios import check, names_in

pytestmark = pytest.mark.every_torch


@pytest.mark.with_dynamo
@pytest.mark.parametrize("name", names_in("one_gpu"))
def test_one_gpu(name):
    check("one_gpu", name)


@pytest.mark.with_dynamo
@pytest.mark.parametrize("name", names_in("training"))
def test_training(name):
    check("training", name, ranks=2)


@pytest.mark.with_dynamo
@pytest.mark.parametrize("name", names_in("three_gpus"))
def test_three_gpus(name):
    check("three_gpus", name, ranks=3)


@pytest.mark.with_dynamo
@pytest.mark.parametrize("name", names_in("default_backend"))
def test_symmetric_memory_on_the_default_back_end(name):
    check("default_backend", name, ranks=2)


@pytest.mark.with_dynamo
@pytest.mark.parametrize("name", names_in("nvshmem_backend"))
def test_symmetric_memory_on_nvshmem_with_multicast(name):
    check("nvshmem_backend", name, ranks=2, multicast=True)
