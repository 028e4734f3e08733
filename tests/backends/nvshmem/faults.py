"""For tests in which a kernel stops the device. Each such fault costs its ranks their GPUs."""

import contextlib

import pytest
import torch.distributed as dist

import symmem
from symmem.testing import RankError
from tests.backends.contract.suite import run

_PASSED = "the body passed, and its GPU is stopped"


def run_to_a_fault(backend, body, world):
    """As ``run``, but the ranks leave before the rig would finalize, which they no longer can."""

    def main(rank):
        body(rank)
        dist.barrier()
        raise RuntimeError(_PASSED)

    with pytest.raises(RankError) as raised:
        run(backend, main, world)
    failures = raised.value.failures.values()
    assert all(_PASSED in failure.splitlines()[-1] for failure in failures), raised.value


@contextlib.contextmanager
def provoking(backend):
    """Around a call whose kernel will find a fault at once, perhaps before the call has returned.

    The stall lets the call queue all its steps first: on a stopped device, NVSHMEM's would exit.
    """
    with backend.stalled(), contextlib.suppress(symmem.SymmemError):
        yield


def expect_a_stop(backend, kind, telltale, *calls):
    """Waits for the device. Then an allocation raises the fault, and so does each of ``calls``."""
    with contextlib.suppress(RuntimeError):  # torch can say only that a launch failed.
        backend.synchronize()
    for call in (*calls, lambda: symmem.empty(1, device="cuda")):
        with pytest.raises(kind, match=f"(?s){telltale}.*symmem has stopped this GPU"):
            call()
