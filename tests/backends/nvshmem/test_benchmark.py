"""benchmarks/gpu_allocation.py, as far as it can go without a GPU."""

import runpy
import sys

import pytest

import symmem
from symmem.testing import run_ranks

from . import rig

SCRIPT = str(rig.ROOT / "benchmarks" / "gpu_allocation.py")


def test_it_measures_symmem_and_finds_nothing_lost():
    def body(rank):
        measure = runpy.run_path(SCRIPT)["measure"]
        return [
            row
            for contender in ("symmem", "symmem with a MemPool")
            for row in measure(contender, 10, lambda: rig.call("double_free_memory"))
        ]

    rows = rig.run_audited(body, 2)[0]
    assert [lost for *_, lost in rows] == [0] * 12


def test_it_skips_with_a_reason(capfd):
    def body(rank):
        symmem.is_nvshmem_available = lambda: False
        sys.argv = [SCRIPT]
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(SCRIPT, run_name="__main__")

    run_ranks(body, 1, backend=None)
    assert "skipped: the NVSHMEM back end cannot run" in capfd.readouterr().out
