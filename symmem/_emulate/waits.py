"""The copies and the indexing in which the host waits for a GPU's current stream.

Where a tensor's device is only a guess, the host does not wait, so that no race is hidden.
"""

from typing import Any

import torch
from torch import Tensor

from .card import HOST
from .placement import is_on_host, label_of, thread

COPYING = {"copy_", "_to_copy", "to"}
#: These accept indices on the host.
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}


def in_copy(name: str, index: int, args: Any, kwargs: dict[str, Any]) -> int:
    """Returns the GPU that a copy to the device ``index`` waits for, or ``HOST`` for none."""
    source = args[1] if name == "copy_" else args[0]
    non_blocking = next((each for each in args if type(each) is bool), kwargs.get("non_blocking"))
    if non_blocking or not isinstance(source, Tensor) or not args[0].numel():
        return HOST
    if index == HOST:
        return label_of(source).index
    return index if is_on_host(source) or thread.assigns_a_number else HOST


def in_indexing(index: int, args: Any) -> int:
    """The host waits for the count of a mask on a GPU, and for the copy of its own integers."""
    indices = [each for each in args[1] if each is not None and each.numel()]
    may_be_a_fill = len(args) > 2 and len(indices) == 1 and _fills(*args[2:4])

    def waits_for(each: Tensor) -> bool:
        if label_of(each).is_lifted:  # torch makes a list into a tensor on the GPU.
            return True
        if each.dtype in (torch.bool, torch.uint8):
            return label_of(each).index != HOST and not may_be_a_fill
        return is_on_host(each)

    return index if any(map(waits_for, indices)) else HOST


def _fills(value: Tensor, accumulate: bool = False) -> bool:
    """torch turns the assignment of one value of the host's into ``masked_fill_``."""
    label = label_of(value)
    return value.numel() == 1 and (label.index == HOST or label.is_guess) and not accumulate
