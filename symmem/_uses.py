"""Tells the diagnostics about uses of tensors that torch's dispatcher does not see."""

from collections.abc import Callable

import torch

#: Each is called with what a native call has just used. Test it before calling `note`.
hooks: list[Callable[..., None]] = []


def note(*used: torch.Tensor | int) -> None:
    """Call it once, after an operation, with all its operands. An integer is an allocation's id."""
    for hook in tuple(hooks):
        hook(*used)
