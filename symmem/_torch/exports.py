"""Notes each export of symmetric CPU memory to NumPy or DLPack. Importing this installs it.

Whoever has an export can touch the memory unseen, so the race check must know them all. torch keeps
no list of them, and those that are older than a check could not be found afterwards.
"""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from .._api.tensors import storage_address
from .._base import _C, compat
from .._runtime.context import Service, context


@dataclasses.dataclass(frozen=True)
class Export:
    name: str
    site: str
    #: The tensor that the consumer holds. Nothing else does, so it lives as long as the export.
    tensor: weakref.ref[Tensor]


class LiveExports(Service):
    def __init__(self) -> None:
        self.by_id: dict[int, Export] = {}
        #: This is told of each new export.
        self.listener: Callable[[Export], None] | None = None


def _note(name: str, tensor: Tensor) -> None:
    live, key = context.service(LiveExports), id(tensor)
    if key not in live.by_id:  # Under a TorchFunctionMode, a method is entered twice.
        held = weakref.ref(tensor, lambda _: live.by_id.pop(key, None))
        export = live.by_id[key] = Export(name, _C.find_site() or "an unknown line", held)
        if listener := live.listener:
            listener(export)


def _is_symmetric(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and _C.is_in_a_cpu_heap(storage_address(tensor))


def _is_for_torch() -> bool:
    """Whether ``torch.from_dlpack`` is asking. It makes a tensor, whose operators can be seen."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is torch.utils.dlpack.from_dlpack.__code__:
            return True
    return False


def _install() -> None:
    to_array, to_capsule, to_dlpack = Tensor.numpy, Tensor.__dlpack__, torch.utils.dlpack.to_dlpack

    @functools.wraps(to_array)
    def numpy(self: Tensor, *given: Any, **named: Any) -> Any:
        array = to_array(self, *given, **named)
        if _is_symmetric(base := getattr(array, "base", None)):
            _note("numpy", base)  # type: ignore[arg-type]
        return array

    def noting(usual: Callable[..., Any]) -> Any:
        @functools.wraps(usual)
        def export(data: Tensor, *given: Any, **named: Any) -> Any:
            if not _is_symmetric(data) or _is_for_torch():
                return usual(data, *given, **named)
            alias = data.detach().requires_grad_(data.requires_grad)
            capsule = usual(alias, *given, **named)
            _note("DLPack", alias)
            return capsule

        return export

    Tensor.numpy = numpy  # type: ignore[assignment]
    Tensor.__dlpack__ = noting(to_capsule)  # type: ignore[method-assign]
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = noting(to_dlpack)
    compat.hide_from_compiler(numpy, Tensor.__dlpack__)


_install()
