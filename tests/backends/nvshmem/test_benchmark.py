"""The GPU benchmarks, as far as they can go without a GPU."""

import functools
import json
import runpy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import symmem
from symmem.testing import run_ranks

from . import rig

SCRIPT = str(rig.ROOT / "benchmarks" / "gpu_allocation.py")
COLLECTIVES = str(rig.ROOT / "benchmarks" / "gpu_collectives.py")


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


@pytest.mark.parametrize("script", [SCRIPT, COLLECTIVES])
def test_they_skip_with_a_reason(script, capfd):
    def body(rank):
        symmem.is_nvshmem_available = lambda: False
        sys.argv = [script]
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(script, run_name="__main__")

    run_ranks(body, 1, backend=None)
    assert "skipped: the NVSHMEM back end cannot run" in capfd.readouterr().out


def test_the_collectives_are_set_beside_their_peers():
    def body(rank):
        def cost(name, unit, call):
            counted = rig.costs(call)[name] * unit
            rig.synchronize()  # The CPU's allocator would not wait for the double's streams.
            return counted

        script = runpy.run_path(COLLECTIVES)
        timers = {
            "launches": functools.partial(cost, "launches", 6e-6),
            "rounds": functools.partial(cost, "host_rounds", 1),
        }
        ours = script["measure"](script["symmetric_calls"], [2048], timers)
        assert {ours[key] for key in ours if key[0] == "rounds"} == {1}, "not the default settings"

        group = rig.new_group("cpu:symmem,cuda:symmem")
        calls = functools.partial(script["calls_in"], group, torch.zeros)
        times = {
            "symmem": ours,
            "symmem, ordinary": script["measure"](calls, [2048], timers),
            "NCCL": dict.fromkeys(ours, 12e-6),
            "multimem": {("launches", "all_reduce", 2048): 4e-6},
        }
        dist.destroy_process_group(group)
        return script["table"](times, "launches")

    table = rig.run_audited(body, 2)[0]
    assert (
        "| all_reduce | 2,048 | 6.0 | 6.0 | 12.0 |  |  |  | 4.0 | 1.50 **missed** | 0.50 |" in table
    )
    assert table.count("| 0.50 | 0.50 |") == 4


def test_a_warm_collective_is_one_launch_and_a_pooled_allocation_one_round():
    script = rig.ROOT / "benchmarks" / "gpu_calls.py"
    rows = json.loads(subprocess.check_output([sys.executable, script, "--json"]))
    free = {"launches": 0, "host_rounds": 0, "device_syncs": 0, "nvshmem_calls": 0}
    five = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
    assert rows == [
        *({"call": name, **free, "launches": 1} for name in five),
        {"call": "pooled_empty", **free, "host_rounds": 1},
    ]
