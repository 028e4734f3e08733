"""Works out which of an operator's tensors it reads and writes, mostly from its schema."""

import dataclasses
import enum
import functools
from typing import Any

import torch

from ..._base import compat
from ..events import READ, WRITE

#: These touch no data. Nor do views, or the factories that take a tensor for its shape.
_TOUCH_NOTHING = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_lazy_clone", "record_stream"),
    *("is_same_size", "is_set_to", "is_pinned", "_has_same_storage_numel"),
    *("_assert_tensor_metadata", "size", "stride", "numel", "dim", "is_contiguous"),
}
#: The kernels of these libraries make only calls that the check sees.
_TRANSPARENT = ("symmem", "symm_mem", "_c10d_functional")
STATISTICS = ("running_mean", "running_var")


class Strategy(enum.Enum):
    """How to learn what an operator touches."""

    NOTHING = enum.auto()
    SCHEMA = enum.auto()
    #: Watch the operators that its kernel calls.
    INSIDE = enum.auto()
    #: Do the same, but use its schema if that shows nothing, since it may use raw pointers.
    INSIDE_OR_SCHEMA = enum.auto()


@dataclasses.dataclass(frozen=True)
class Schema:
    #: The name includes the operator's library, unless that is ATen.
    name: str
    strategy: Strategy
    #: The kind of access to each parameter, in order, or ``None`` if its contents do not matter.
    kinds: dict[str, int | None]
    fills_results: bool
    #: The view that it copies, if it is an operator such as ``diagonal_copy``.
    view: Any


@functools.cache
def schema_of(operator: Any) -> Schema:
    library, _, name = operator.name().partition(".")[0].partition("::")
    written, is_aten = compat.written_by(operator), library == "aten"
    for_shape = is_aten and (name.endswith("_like") or name.startswith("new_"))
    read = None if for_shape else READ
    kinds = {each: WRITE if each in written else read for each in compat.parameters_of(operator)}
    copies_view = is_aten and torch.Tag.view_copy in operator.tags and not written
    return Schema(
        name if is_aten else f"{library}.{name}",
        _strategy_of(operator, library, name),
        kinds,
        not written and "empty" not in name,
        getattr(torch.ops.aten, name.removesuffix("_copy"), None) if copies_view else None,
    )


def _strategy_of(operator: Any, library: str, name: str) -> Strategy:
    if library in ("c10d", "prim", "profiler"):
        return Strategy.NOTHING
    if library == "aten":
        if name in _TOUCH_NOTHING or name.startswith("sym_"):
            return Strategy.NOTHING
        if compat.is_composite(operator):  # Only inference mode shows these, such as reshape().
            return Strategy.INSIDE
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return Strategy.NOTHING
    if library == "aten" or not compat.runs_on_the_cpu(operator):
        return Strategy.SCHEMA
    return Strategy.INSIDE if library in _TRANSPARENT else Strategy.INSIDE_OR_SCHEMA
