"""Teams, multicast and NVSHMEM's own collectives, where release 3.4.5 would hang or exit."""

import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem import ops
from symmem.testing import RankError

from . import rig
from .faults import run_to_a_fault

MIB = 1 << 20
STALLED = "GPU did not finish within 3 s"
NETWORK = {"DOUBLE_RANKS_PER_HOST": 1}


def ones(count=16):
    return symmem.full((count,), 1, dtype=torch.uint8, device="cuda")


def in_groups(memberships, use):
    """A body that gives ``use(tensor, group)`` for each group that the rank is in."""

    def body(rank):
        tensor, groups = ones(), [(each, dist.new_group(each)) for each in memberships]
        results = [use(tensor, group) for members, group in groups if rank in members]
        return results, len(rig.log("create_team"))

    return body


def multicast(tensor, group):
    return symmem.rendezvous(tensor, group).multicast_ptr


def test_signals_and_collectives_among_mapped_ranks_make_no_team():
    def use(tensor, group):
        symmem.rendezvous(fresh := tensor, group).barrier(group.size())
        return ops.all_reduce(fresh, "max", group).sum().item()

    results = rig.run_audited(in_groups([[0, 1], [1, 2, 3]], use), 4, DOUBLE_MULTICAST=1)
    assert results == [([16], 0), ([16, 16], 0), ([16], 0), ([16], 0)]


@pytest.mark.parametrize(
    ("environment", "has_multicast"),
    [
        ({}, True),
        ({"NVSHMEM_DISABLE_NVLS_SHARING": 0}, False),
        (
            {
                "NVSHMEM_DISABLE_NVLS_SHARING": 0,
                "DOUBLE_MINOR_VERSION": 9,
                "NVSHMEM_MAX_TEAMS": 256,
            },
            True,
        ),
    ],
)
def test_overlapping_teams_of_one_shape_get_multicast_of_their_own(environment, has_multicast):
    body = in_groups([[0, 1], [1, 2], [0, 1], [0, 1, 2]], multicast)
    (first, second, again, world), teams = rig.run_audited(
        body, 3, DOUBLE_MULTICAST=1, **environment
    )[1]
    assert world
    assert first == again
    assert (bool(first), first != second, teams) == (
        has_multicast,
        has_multicast,
        2 * has_multicast,
    )


@pytest.mark.parametrize(("minor", "expected"), [(4, [False, True]), (9, [True, True])])
def test_an_evenly_spaced_team_of_three_is_not_made_where_it_would_hang(minor, expected):
    body = in_groups([[0, 1, 2], [0, 1, 3]], multicast)
    pointers, _ = rig.run_audited(
        body, 4, DOUBLE_MULTICAST=1, DOUBLE_MINOR_VERSION=minor, NVSHMEM_MAX_TEAMS=256
    )[0]
    assert [bool(each) for each in pointers] == expected


def test_across_the_network_such_a_team_works_or_raises_before_any_launch():
    def use(tensor, group):
        return ops.all_reduce(tensor, group=group)[0].item()

    def refused(tensor, group):
        with pytest.raises(symmem.BackendUnavailableError, match="barrier of radix 3"):
            use(tensor, group)
        return rig.call("double_launches")

    assert rig.run_audited(in_groups([[0, 1, 2]], use), 4, **NETWORK)[0] == ([3], 1)
    results = rig.run_audited(
        in_groups([[0, 1, 2]], refused), 4, NVSHMEM_BARRIER_TG_DISSEM_KVAL=3, **NETWORK
    )
    assert results[0] == ([0], 0)


@pytest.mark.parametrize(
    ("memberships", "complaint"),
    [([[0, 1], [1, 2]], "another's multicast object"), ([[0, 1, 2]], "signalled PE -1")],
)
def test_the_double_has_those_two_faults(memberships, complaint, capfd):
    def body(rank):
        ones()
        context, team = ctypes.c_void_p(), ctypes.c_int()
        rig.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        rig.call("cuCtxPushCurrent_v2", context)
        for unique, members in enumerate(memberships, 1):
            if rank in members:
                config = (ctypes.c_uint64 * 8)(0x20040, unique)
                place = len(members), members.index(rank)
                rig.call("nvshmemx_team_init", ctypes.byref(team), config, 2, *place)
        if rank == 1 and len(memberships) == 1:
            rig.call("nvshmemx_barrier_on_stream", team.value, 0)

    with pytest.raises(RankError, match="status 255"):
        rig.run(body, 4, DOUBLE_MULTICAST=1, NVSHMEM_DISABLE_NVLS_SHARING=0)
    assert complaint in capfd.readouterr().err


def test_teams_run_out_harmlessly():
    body = in_groups([[0, 1], [0, 2]], multicast)
    (first, second), teams = rig.run_audited(body, 3, DOUBLE_MULTICAST=1, NVSHMEM_MAX_TEAMS=32)[0]
    assert (bool(first), second, teams) == (True, 0, 1)

    def use(tensor, group):
        if 1 in dist.get_process_group_ranks(group):
            return ops.all_reduce(tensor, group=group)[0].item()
        with pytest.raises(symmem.BackendUnavailableError, match="NVSHMEM_MAX_TEAMS above 17"):
            ops.all_reduce(tensor, group=group)
        return None

    body = in_groups([[0, 1], [0, 2], [0, 1]], use)
    assert rig.run_audited(body, 3, NVSHMEM_MAX_TEAMS=17, **NETWORK)[0] == ([2, None, 4], 1)


@pytest.mark.parametrize(("minor", "teams"), [(4, 6), (5, 3)])
def test_the_default_number_of_teams_allows_for_each_releases_copies(minor, teams):
    memberships = [[0, 1], [0, 2], [0, 3], [0, 1, 3], [0, 2, 3], [0, 4]]
    body = in_groups(memberships, multicast)
    pointers, made = rig.run_audited(body, 5, DOUBLE_MULTICAST=1, DOUBLE_MINOR_VERSION=minor)[0]
    assert (sum(map(bool, pointers)), made) == (teams, teams)


def test_a_team_that_fails_on_one_member_exists_on_none():
    def use(tensor, group):
        os.environ["DOUBLE_TEAM_FAILS"] = str(group.rank())
        with pytest.raises(symmem.BackendUnavailableError, match="could not create a team"):
            ops.all_reduce(tensor, group=group)
        del os.environ["DOUBLE_TEAM_FAILS"]
        return ops.all_reduce(tensor, group=group)[0].item()

    assert rig.run_audited(in_groups([[0, 1]], use), 3, **NETWORK)[0] == ([2], 2)


def test_equal_symmetric_operands_are_not_staged():
    def body(rank):
        ops.all_gather(ones(20 * MIB), ones(10 * MIB))
        assert [call[:2] for call in rig.log("fcollect")] == [("fcollect", 10 * MIB)]

    rig.run_audited(body, 2, **NETWORK)


def test_without_early_checks_the_network_takes_no_round_and_raises_late():
    def body(rank):
        tensor = ops.all_reduce(ones())
        assert rig.costs(lambda: ops.all_reduce(tensor))["host_rounds"] == 0
        with rig.stalled():  # The call must queue all its steps before one stops the device.
            ops.all_reduce(tensor, "min" if rank else "sum")
        rig.synchronize()
        with pytest.raises(symmem.AsymmetryError, match=r"(?s)sum.*min.*restart the job"):
            ops.all_reduce(tensor)
        assert tensor.eq(4).all()

    run_to_a_fault(rig.gpu(SYMMEM_EARLY_CHECKS=" Off ", **NETWORK), body, 2)


def test_a_collective_across_the_network_is_captured_once_it_has_run():
    def body(rank):
        def too_soon():
            with pytest.raises(symmem.SymmemError, match="must run once"):
                ops.all_reduce(tensor)

        tensor = ones()
        rig.capture(too_soon)
        ops.all_reduce(tensor[:8])
        rig.capture(too_soon)

    rig.run_audited(body, 2, **NETWORK)


def test_allocation_waits_for_the_device_only_while_such_a_graph_lives_and_has_a_deadline():
    def body(rank):
        symmem.collect()  # Links the ranks, with time to spare.
        symmem.init("cuda", timeout=3)
        kept = [ops.all_reduce(ones())]
        replay = rig.capture(lambda: ops.all_reduce(kept[0]))
        dist.barrier()
        # Rank 0 waits for rank 1 first, so its GPU's timeout comes after that of the whole call.
        time.sleep(0.1 * rank)
        with rig.stalled(), pytest.raises(symmem.PeerTimeoutError, match=STALLED):
            ones()
        assert rig.costs(lambda: kept.append(ones()))["device_syncs"] == 1
        del replay
        assert rig.costs(lambda: kept.append(ones()))["device_syncs"] == 0

    rig.run_audited(body, 2, DOUBLE_RANKS_PER_NVLINK=1)


def test_nvshmem_takes_no_memory_for_nccl_unless_asked():
    def body(rank):
        free = rig.call("double_free_memory")
        ones()
        return free - rig.call("double_free_memory")

    assert rig.run_audited(body, 2) == [512 * MIB] * 2
    assert rig.run_audited(body, 2, NVSHMEM_DISABLE_NCCL=0)[0] > 512 * MIB


@pytest.mark.parametrize("nccl", [False, True])
def test_finalize_does_not_wait_for_a_graph_that_holds_nccl(nccl):
    def body(rank):
        held = [ops.all_reduce(ones())]
        replay = rig.capture(lambda: ops.all_reduce(held[0]))
        held.clear()
        symmem.finalize()
        assert len(rig.log("finalize")) == (not nccl)
        if nccl:
            with pytest.raises(symmem.SymmemError, match="destroy the graph"):
                ones()
        del replay
        assert ops.all_reduce(ones()).eq(2).all()

    rig.run_audited(body, 2, **NETWORK, **({"NVSHMEM_DISABLE_NCCL": 0} if nccl else {}))
