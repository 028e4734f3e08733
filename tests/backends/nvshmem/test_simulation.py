import runpy

import pytest

from . import rig
from .simulation_suite import SimulationContract

SCRIPT = str(rig.ROOT / "benchmarks" / "gpu_simulated_ranks.py")


class TestOverTheDouble(SimulationContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu()


def test_the_benchmark_has_a_ratio_for_each_way_and_checks_its_results():
    def body(rank):
        script = runpy.run_path(SCRIPT)

        def timer(streams, part):
            for each in range(len(streams)):
                part(each)
            rig.synchronize()
            return len(streams) * 1e-6

        def idle(streams, part):
            return 1e-6

        with pytest.raises(AssertionError, match="wrong result"):
            script["measure"](2, [2048], idle, "cpu")
        return script["table"](script["measure"](3, [2048], timer, "cpu"))

    (table,) = rig.run_audited(body, 1)
    assert "| 3 | all_reduce | 2,048 | 3.0 | 3.0 | 1.0 | 3.00 | 3.00 |" in table
