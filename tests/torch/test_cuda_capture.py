import pytest
import torch

from tests.backends.nvshmem import rig
from tests.support.ranks import torchrun

from .bridge.support import compiled_bridge


@pytest.mark.every_torch
@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, but no GPU")
def test_torchs_allocator_never_reuses_a_shared_block_by_itself():
    double = rig.build()
    with compiled_bridge():
        output = torchrun(
            *(2, "-m", "tests.torch.cuda_capture_cases", double),
            cwd=rig.ROOT,
            env={"LD_PRELOAD": str(double / rig.DRIVER)},
        )
    assert output.count("all passed") == 2
