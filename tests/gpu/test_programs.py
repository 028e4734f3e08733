"""Whole programs, with default settings."""

import pytest
import torch

from . import rig

pytestmark = pytest.mark.gpu

NEVER_FINALIZES = """
import torch, torch.distributed as dist, symmem

dist.init_process_group("gloo")
tensor = symmem.full((1024,), 1.0, device="cuda")
handle = symmem.rendezvous(tensor)
print(f"the sum is {symmem.ops.all_reduce(tensor)[0]:g}\\n", end="")
handle.barrier()
torch.cuda.synchronize()
dist.barrier()
"""

IGNORES_A_FAULT = """
import torch, symmem

tensor = symmem.zeros(8, device="cuda")
symmem.rendezvous(tensor).wait_signal(0, timeout_ms=500)
try:
    print(tensor.cpu())
except RuntimeError:
    print("torch refused")
"""


@pytest.mark.parametrize(
    "ranks", [1, 2, None], ids=["one rank on one card", "two ranks on one card", "a card each"]
)
def test_the_selftest_passes(ranks, capsys):
    """One rank is compared with NCCL, and two on one card with Gloo."""
    if ranks is None and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    output = rig.torchrun(
        *(ranks or torch.cuda.device_count(), "-m", "symmem", "selftest", "--timeout=15"),
        one_card=ranks is not None,
        seconds=2 * rig.SECONDS,
    )
    with capsys.disabled():
        print(f"\n{output}")
    assert "NVSHMEM" in output
    assert "checks passed on all ranks" in output


def test_an_exit_without_finalize_is_clean(tmp_path):
    (script := tmp_path / "never_finalizes.py").write_text(NEVER_FINALIZES)
    assert rig.torchrun(2, script, one_card=True).count("the sum is 2\n") == 2


def test_a_fault_is_printed_and_stops_torch_and_the_exit_status_is_not_0():
    done = rig.python(IGNORES_A_FAULT)
    assert (done.stdout, done.returncode) == ("torch refused\n", 1), done.stderr
    assert "wait_signal(channel 0) at <string>:5 failed" in done.stderr
    assert "exiting with status 1, because of the fault" in done.stderr
