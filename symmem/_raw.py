"""Writes to tensors as a native collective does: unseen by autograd, and in any mode."""

import torch


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():
        target.data.copy_(source)
