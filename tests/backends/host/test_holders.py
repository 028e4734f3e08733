import pytest

from symmem.testing import run_ranks
from tests.backends.contract import Backend
from tests.support import kernel
from tests.torch.bridge.support import compiled_bridge

from .holders import HoldersProgram


@pytest.mark.parametrize(("world", "strict"), [(1, False), (3, False), (3, True)])
def test_random_programs_with_every_kind_of_holder_follow_the_model(world, strict):
    def body(rank):
        program = HoldersProgram(Backend("cpu", strict, kernel.heap_pages), world, rank)
        program.run(1500)
        assert kernel.heap_pages() < kernel.MIB
        return program.names

    with compiled_bridge():
        assert min(run_ranks(body, world, strict=strict, timeout=200)) > 3
