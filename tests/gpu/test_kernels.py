"""The Triton kernels that also run under the interpreter."""

import pytest

from tests.kernels.suite import TritonContract

from . import rig
from .test_gpu import OnACardEach, OnOneCard

pytestmark = pytest.mark.gpu


class TestKernelsAlone(TritonContract):
    @pytest.fixture
    def backend(self):
        return rig.gpu((1,))


class TestKernelsOnOneCard(OnOneCard, TritonContract):
    pass


class TestKernelsOnCards(OnACardEach, TritonContract):
    pass
