"""A program for torchrun: the real NVSHMEM, over a driver that it cannot use.

The double's driver gets symmem as far as NVSHMEM's bootstrap. NVSHMEM then finds no GPU.
"""

import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import symmem
from symmem._backends.nvshmem import libraries
from symmem._base import cuda

from . import rig

double, wheels = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
rig.install(Path(double), rank)
nvrtc = libraries.find_nvrtc()
libraries.find_nvrtc = lambda: nvrtc
cuda.cuda_major = lambda: 12
sys.path.insert(0, wheels)

with pytest.raises(symmem.BackendUnavailableError, match="found its peers but could not set up"):
    symmem.empty(4, device="cuda")
library = libraries.load_nvshmem()
assert library.found.path.is_relative_to(wheels)
assert (library.native.status, library.native.place) == (1, (rank, 2))
with pytest.raises(symmem.BackendUnavailableError, match="restart the process"):
    symmem.init("cuda")

tensor = symmem.full((4,), rank)
handle = symmem.rendezvous(tensor)
assert handle.get_buffer(1 - rank, [4], tensor.dtype).eq(1 - rank).all()
del tensor
symmem.finalize()
dist.destroy_process_group()
print(f"rank {rank} is alive\n", end="")
