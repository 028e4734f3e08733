import pytest

from tests.backends.nvshmem.simulation import A_QUEUE_FOR_EACH_STREAM
from tests.backends.nvshmem.simulation_suite import SimulationContract

from . import rig

pytestmark = pytest.mark.gpu


class TestOneRankSimulatesSeveral(SimulationContract):
    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setenv(*A_QUEUE_FOR_EACH_STREAM)
        return rig.gpu((1,))
