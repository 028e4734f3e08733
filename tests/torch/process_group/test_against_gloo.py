"""The backend gives Gloo's results."""

import pytest
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks
from tests.support.ranks import pretend_host
from tests.torch.process_group import programs


@pytest.mark.every_torch
@pytest.mark.parametrize(
    "groups", [[[0, 1], [1]], [[0, 1, 2]], [[0, 1, 2, 3], [1, 3]]], ids=["2", "3", "4"]
)
def test_seeded_calls_agree(groups):
    def body(rank):
        agreed = sum(programs.compare_with_gloo(members, rounds=8) for members in groups)
        symmem.testing.assert_all_freed()
        return agreed

    assert min(run_ranks(body, len(groups[0]), backend="symmem", timeout=180)) > 150


@pytest.mark.parametrize("hosts", [pytest.param("aabb", marks=pytest.mark.every_torch), "aba"])
def test_seeded_calls_agree_on_two_hosts(hosts):
    def body(rank):
        pretend_host(hosts[rank])
        dist.init_process_group("symmem")
        agreed = programs.compare_with_gloo(list(range(len(hosts))), rounds=4)
        symmem.testing.assert_all_freed()
        return agreed

    assert min(run_ranks(body, len(hosts), backend=None, timeout=180)) > 100


def test_seeded_calls_agree_across_network_namespaces(on_hosts):
    def body(rank, join):
        join()
        tensor = symmem.empty(1)
        with pytest.raises(symmem.BackendUnavailableError, match="different hosts"):
            symmem.rendezvous(tensor)
        return programs.compare_with_gloo([0, 1, 2, 3], rounds=4)

    assert min(on_hosts(body, "abba", timeout=180)) > 100
