"""The Triton kernels that also run under the interpreter."""

import pytest

from tests.kernels.suite import TritonContract

from . import rig
from .test_gpu import OnACardEach, OnOneCard

pytestmark = pytest.mark.gpu

# Linking NVSHMEM's device library takes about 10 s for each kernel that Triton has not cached.
SECONDS = 3 * rig.SECONDS


class TestKernelsAlone(TritonContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu((1,), seconds=SECONDS)


class TestKernelsOnOneCard(OnOneCard, TritonContract):
    seconds = SECONDS


class TestKernelsOnCards(OnACardEach, TritonContract):
    seconds = SECONDS
