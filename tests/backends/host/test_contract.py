import functools

import pytest

from symmem.testing import run_ranks
from tests.backends.contract import Backend, BackendContract
from tests.backends.contract.rows import RowsContract
from tests.backends.contract.words import WordContract
from tests.support import kernel


class TestHost(BackendContract, WordContract, RowsContract):
    @pytest.fixture(params=[False, True], ids=["default", "strict"])
    def backend(self, request):
        return Backend(
            device="cpu",
            collective=request.param,
            held_bytes=kernel.heap_pages,
            launch=functools.partial(run_ranks, strict=request.param),
        )
