"""Gloo in NCCL's place, with those of NCCL's ways that decide the order of a group's calls."""

import torch.distributed as dist

from symmem._base import cuda

from . import rig


class Stream:
    """As a ``torch.cuda.Stream``.

    NCCL starts behind the current stream's work. Gloo starts at once, so entering waits for that.
    """

    def __init__(self, index):
        self.cuda_stream = rig.call("double_new_stream")

    def __enter__(self):
        rig.call("double_catch_up", self.cuda_stream)

    def __exit__(self, *error):
        pass


def new_group(backend, ranks=None, **options):
    """As ``rig.new_group``, for a group that passes calls on to NCCL while the kernels serve it."""
    cuda.new_stream = Stream
    return rig.new_group(backend, ranks, **options)


def make_locally():
    """NCCL is made without its peers, where Gloo connects. A Gloo of one rank needs none."""
    cuda.new_nccl_backend = lambda store, rank, world_ranks, name, timeout, options: (
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout)
    )
