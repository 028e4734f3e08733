"""Reaches a tensor's memory as native code does: unseen by autograd, and in any mode."""

import torch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor, as a flat ``uint8`` view."""
    return tensor.data.as_strided([tensor.numel()], [1]).view(torch.uint8)
