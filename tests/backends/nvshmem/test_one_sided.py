"""Signals, atomics and all_to_all_v over the double, on each kind of machine."""

import sys

import pytest
import torch

import symmem
from symmem import ops
from symmem._runtime.context import context
from tests.backends.contract.words import settle, shared

from . import rig
from .device_suite import OneSidedContract
from .faults import expect_a_stop, provoking, run_to_a_fault


class TestMapped(OneSidedContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu()

    def test_each_call_is_one_launch(self, backend):
        def body(rank):
            symmem.init("cuda", early_checks=False)
            (flag, _), splits = shared(backend, 1), torch.tensor([1, 0])
            out = symmem.empty(2, dtype=torch.int64, device="cuda")
            for call in (
                lambda: ops.signal(flag, 1, rank, "add"),
                lambda: ops.wait_until(flag, ">", 0),
                lambda: ops.atomic_swap(flag, 1, 1 - rank),
                lambda: ops.all_to_all_v(out, flag, splits),
            ):
                call()
                assert list(rig.costs(call).values()) == [1, 0, 0, 0]
            settle(backend)
            assert "triton" not in sys.modules

        backend.launch(body, 2)


@pytest.mark.slow
class TestAcrossTheNetwork(OneSidedContract):
    """Two ranks to a host, so that the larger worlds have both kinds of peer."""

    @pytest.fixture
    def backend(self, request, linked_kernels):
        world = getattr(request.node, "callspec", None) and request.node.callspec.params.get(
            "world"
        )
        return rig.gpu(DOUBLE_RANKS_PER_NVLINK=2 if (world or 2) > 2 else 1, **linked_kernels)

    def test_a_piece_with_no_symmetric_end_is_refused(self, backend):
        def body(rank):
            memories = [symmem.zeros(2, device="cuda"), torch.zeros(2)]
            out, tensor = memories[::-1] if rank else memories
            assert ops.all_to_all_v(out, tensor, torch.tensor([rank, rank])).tolist() == [0, 1]
            splits = torch.tensor([1, 1])
            with provoking(backend):
                ops.all_to_all_v(out, tensor, splits)
            telltale = "1's out is not.*neither is rank 0's"
            expect_a_stop(backend, symmem.InvalidArgumentError, telltale)

        run_to_a_fault(backend, body, 2)

    def test_an_atomic_cannot_be_captured_before_it_has_run(self, backend):
        def body(rank):
            word, _ = shared(backend, 1)
            with pytest.raises(symmem.SymmemError, match="must run once before it is captured"):
                backend.capture(lambda: ops.atomic_swap(word, 1, 0))

        backend.launch(body, 2)


def test_without_triton_only_what_needs_the_device_library_fails():
    backend = rig.gpu(DOUBLE_RANKS_PER_NVLINK=1)

    def body(rank):
        sys.modules["triton"] = None
        flag, _ = shared(backend, 1)
        splits = torch.tensor([0, 0])
        for call in (
            lambda: ops.atomic_swap(flag, 1, 0),
            lambda: ops.all_to_all_v(flag, flag, splits),
        ):
            with pytest.raises(symmem.BackendUnavailableError, match=r"install 'symmem\[triton\]'"):
                call()
        ops.signal(flag, 1, 1 - rank, "add")
        ops.wait_until(flag, "==", 1)
        settle(backend)

    backend.launch(body, 2)


PCIE, HIDDEN = {"DOUBLE_NO_PEER_ATOMICS": 1}, {"DOUBLE_HIDDEN_PEERS": 1}


@pytest.mark.parametrize(
    ("machine", "why"),
    [
        (PCIE, "has no atomics"),
        (PCIE | HIDDEN, "has no atomics"),
        (PCIE | HIDDEN | {"DOUBLE_NVML_FAILS": 1}, "failed: Not Supported.*CUDA_VISIBLE_DEVICES"),
        (PCIE | HIDDEN | {"DOUBLE_NVML_DOES_NOT_KNOW": 1}, "not known to.*NVML does not know"),
        # Two containers on one machine are two hosts to symmem, and one to NVSHMEM.
        (PCIE | {"DOUBLE_RANKS_PER_HOST": 1, "DOUBLE_RANKS_PER_NVLINK": 2}, "has no atomics"),
    ],
    ids=["visible", "hidden", "nvml fails", "nvml does not know", "containers"],
)
def test_a_link_without_atomics_takes_only_signals_that_set(machine, why):
    backend = rig.gpu(**machine)

    def body(rank):
        (flag, _), (data, handle), peer = shared(backend, 1), shared(backend, 1), 1 - rank
        for call in (
            lambda: ops.atomic_fetch_add(flag, 1, peer),
            lambda: ops.put_with_signal(torch.tensor([5]), handle, peer, flag, 1, op="add"),
        ):
            with pytest.raises(symmem.BackendUnavailableError, match=f"rank {peer} .*{why}"):
                call()
        assert context.nvshmem.running.without_atomics == {peer}  # Triton's kernels go by this.
        ops.signal(flag, 1, peer)
        ops.wait_until(flag, "==", 1)
        assert (ops.atomic_swap(flag, 2, rank).item(), data.item()) == (1, 0)
        settle(backend)

    backend.launch(body, 2)


@pytest.mark.parametrize(
    "machine", [HIDDEN, HIDDEN | {"DOUBLE_CGROUP": 1, "DOUBLE_FABRIC": 2}], ids=["nvml", "fabric"]
)
def test_nvlink_keeps_its_atomics_when_each_rank_sees_one_gpu(machine):
    backend = rig.gpu(**machine)

    def body(rank):
        flag, _ = shared(backend, 1)
        assert not context.nvshmem.running.without_atomics
        ops.atomic_fetch_add(flag, 1, 0)
        ops.signal(flag, 10, 0, "add")
        settle(backend)
        return flag.item()

    assert backend.launch(body, 2) == [22, 0]
