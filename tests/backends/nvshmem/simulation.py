"""Ranks on the streams of one process, so that one card runs their kernels at the same time."""

import torch

from symmem import _C
from symmem._backends.nvshmem import kernel, libraries
from symmem._base import cuda

CALLS = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
#: Set it before CUDA starts. A kernel that waits holds up the streams that share its queue.
A_QUEUE_FOR_EACH_STREAM = ("CUDA_DEVICE_MAX_CONNECTIONS", "32")


class Simulation:
    """Tensors are float32, with a row for each rank. Reductions are sums, and the root is 0."""

    def __init__(self, ranks, timeout=30):
        index = cuda.current_device()
        cuda.hold_context(index)
        capability = _C.nvshmem.DeviceFacts(index).capability
        image = kernel.cached_image(libraries.find_nvrtc().path, capability)
        self.ranks = ranks
        self.native = _C.nvshmem.SimulatedRanks(index, image, ranks, timeout)
        self.streams = [cuda.new_stream(index) for _ in range(ranks)]

    def operands(self, name, piece, device):
        """Outputs and inputs for pieces of this many elements. In place, they are one tensor."""
        gathers = name in ("all_gather", "all_to_all")
        scatters = name in ("reduce_scatter", "all_to_all")
        inputs = torch.zeros(self.ranks, piece * (self.ranks if scatters else 1), device=device)
        if not gathers and not scatters:
            return inputs, inputs
        return torch.zeros(
            self.ranks, piece * (self.ranks if gathers else 1), device=device
        ), inputs

    def launch(self, name, outputs, inputs, counterparts, rank):
        """Queues one rank's part on its stream. Only ``counterparts`` are read where they are."""
        piece = min(outputs.size(1), inputs.size(1)) * 4
        if name == "all_to_all":
            piece //= self.ranks
        addresses = outputs[rank].data_ptr(), inputs[rank].data_ptr()
        stream = self.streams[rank].cuda_stream
        self.native.launch(rank, name, *addresses, piece, counterparts, stream)


def expected(name, inputs):
    """Every rank's output."""
    ranks = len(inputs)
    if name == "all_reduce":
        return inputs.sum(0).expand(ranks, -1)
    if name == "broadcast":
        return inputs[0].expand(ranks, -1)
    if name == "all_gather":
        return inputs.flatten().expand(ranks, -1)
    pieces = inputs.view(ranks, ranks, -1)
    return pieces.sum(0) if name == "reduce_scatter" else pieces.transpose(0, 1).flatten(1)
