"""Notes each export of symmetric CPU memory to NumPy or DLPack.

Whoever has an export can touch the memory unseen, so the race check must know them all. torch keeps
no list of them. A DLPack consumer could not be found afterwards, so importing this wraps the two
functions that make capsules. An array can, so ``Tensor`` is left alone until a check needs it.
"""

import dataclasses
import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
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


def _note(name: str, tensor: Tensor, site: str = "") -> None:
    live, key = context.service(LiveExports), id(tensor)
    if key not in live.by_id:  # Under a TorchFunctionMode, a method is entered twice.
        held = weakref.ref(tensor, lambda _: live.by_id.pop(key, None))
        export = live.by_id[key] = Export(name, site or _C.find_site() or "an unknown line", held)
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


def _make_capsule(usual: Callable[..., Any], data: Tensor, *given: Any, **named: Any) -> Any:
    if not _is_symmetric(data) or _is_for_torch():
        return usual(data, *given, **named)
    alias = data.detach().requires_grad_(data.requires_grad)
    capsule = usual(alias, *given, **named)
    _note("DLPack", alias)
    return capsule


@functools.cache
def watch_arrays() -> None:
    """From now on, exports to NumPy are noted. Those that exist already are not."""
    usual = Tensor.numpy

    @functools.wraps(usual)
    def numpy(self: Tensor, *given: Any, **named: Any) -> Any:
        array = usual(self, *given, **named)
        if _is_symmetric(base := getattr(array, "base", None)):
            _note("numpy", base)  # type: ignore[arg-type]
        return array

    compat.hide_from_compiler(numpy)
    Tensor.numpy = numpy  # type: ignore[assignment]


def find_arrays(variables: Iterable[object]) -> None:
    """Calls ``watch_arrays``, and notes the older arrays among these and all other objects."""
    if watch_arrays.cache_info().currsize:
        return
    watch_arrays()
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    if not ndarray or not any(heap.snapshot() for heap in context.heaps.matching("cpu")):
        return
    # The collector lists no array, no container of arrays alone, and nothing that is frozen.
    # The order of these steps keeps each list from containing itself, and so from keeping the rest.
    roots = [sys.modules, *variables]
    layer = gc.get_objects() + roots
    seen: dict[int, object] = {}
    while layer:
        new = dict(zip(map(id, layer), layer, strict=True))
        layer = [new[key] for key in new.keys() - seen.keys()]
        seen |= new
        arrays: list[Any] = [each for each in layer if issubclass(type(each), ndarray)]
        bases = [each.base for each in arrays]
        for tensor in filter(_is_symmetric, bases):
            _note("numpy", tensor, "a line before the first check")
        layer = gc.get_referents(*layer) + bases


def _watch_capsules() -> None:
    """Also replaces the functions in each module that has imported one, as torch itself has."""
    names = list(filter(compat.exists, ("to_capsule", "to_versioned_capsule")))
    usual = {name: getattr(*compat.place_of(name)) for name in names}
    # The collector lists nothing that is frozen, and sys.modules need not have every module.
    holders = gc.get_referrers(*usual.values()) + gc.get_referents(*sys.modules.values())
    modules = [each for each in holders if type(each) is dict and "__spec__" in each]
    for name in names:
        compat.wrap(name, _make_capsule)
        for module in modules:
            for variable in [key for key, value in module.items() if value is usual[name]]:
                module[variable] = getattr(*compat.place_of(name))


_watch_capsules()
