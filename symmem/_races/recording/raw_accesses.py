"""Logs the places where torch reaches a tensor's memory without an operator that a mode can see."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._base import compat
from ..._runtime import streams
from ..events import READ, WRITE, Touch
from .patches import Patches
from .recorder import Recorder, run_of

#: For each method of ``Tensor``: its name in reports, and what it does to its first operands.
#: ``torch.tensor([t[0]])`` converts to a number with the modes switched off.
_METHODS: dict[str, tuple[Any, ...]] = {
    "tolist": ("tolist", READ),
    "__repr__": ("print", READ),
    **{f"__{kind}__": (kind, READ) for kind in ("bool", "int", "float", "complex", "index")},
    "apply_": ("apply_", WRITE),
    "map_": ("map_", WRITE, READ),
    "map2_": ("map2_", WRITE, READ, READ),
}
_STORAGE_METHODS = {"byteswap": WRITE, "resize_": READ}
#: These operators take numbers out of some arguments, and only then call other operators.
_NUMBERS = {
    "tensor_split.tensor_indices_or_sections": ["tensor_indices_or_sections"],
    "ctc_loss.Tensor": ["input_lengths", "target_lengths"],
    "_pad_packed_sequence.default": ["batch_sizes"],
    "choose_qparams_optimized.default": ["input"],
    **{f"{name}.data": ["batch_sizes"] for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}


class _Pickling(threading.local):
    #: The address of the storage whose tensor this thread has just begun to pickle.
    storage = 0


class RawAccesses:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._pickling = _Pickling()
        self._library = torch.library.Library("aten", "IMPL")

    def open(self, patches: Patches) -> None:
        for method, (name, *kinds) in _METHODS.items():
            patches.wrap(Tensor, method, functools.partial(self._tensor_method, name, kinds))
        for method, kind in _STORAGE_METHODS.items():
            wrapper = functools.partial(self._storage_method, method, kind)
            patches.wrap(torch.UntypedStorage, method, wrapper)
        patches.wrap(Tensor, "__reduce_ex__", self._pickle_tensor)
        patches.wrap(torch.serialization, "location_tag", self._pickle_storage)
        for path, parameters in _NUMBERS.items():
            name, _, overload = path.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload)
            kernel = functools.partial(self.composite, name, operator, parameters)
            for key in ("AutogradCPU", "CPU"):  # Inference mode skips the first.
                self._library.impl(operator, kernel, key)

    def close(self) -> None:
        compat.withdraw_library(self._library)

    def composite(self, name: str, operator: Any, read: list[str], *args: Any, **named: Any) -> Any:
        given = dict(zip(compat.parameters_of(operator), args, strict=False))
        self._recorder.log_access(name, *(self._recorder.touch_of(READ, given[at]) for at in read))
        return operator.decompose(*args, **named)

    def _tensor_method(
        self, name: str, kinds: list[Any], usual: Callable[..., Any], *args: Any, **named: Any
    ) -> Any:
        __tracebackhide__ = True
        result = usual(*args, **named)
        touches = list(map(self._recorder.touch_of, kinds, args))
        self._recorder.log_access(name, *touches)
        if any(touches) and not self._recorder.thread.operator:
            streams.wait_for(streams.thread.stream, None)  # The host now has the value.
        return result

    def _storage_method(
        self, name: str, kind: int, usual: Callable[..., Any], *args: Any, **named: Any
    ) -> Any:
        __tracebackhide__ = True
        touch = touch_of_storage(self._recorder, kind, args[0])  # A resize moves the storage.
        result = usual(*args, **named)
        self._recorder.log_access(name, touch)
        return result

    def _pickle_tensor(self, usual: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
        if touch := self._recorder.touch_of(READ, tensor):
            self._recorder.log_access("pickle", touch)
            self._pickling.storage = tensor.untyped_storage().data_ptr()
        return usual(tensor, protocol)

    def _pickle_storage(self, usual: Callable[..., Any], storage: Any) -> Any:
        """A view is saved with its whole storage, but only its own elements count as read."""
        untyped = storage.untyped()
        if touch := touch_of_storage(self._recorder, READ, untyped):
            if self._pickling.storage != untyped.data_ptr():
                self._recorder.log_access("pickle", touch)
            self._pickling.storage = 0
        return usual(storage)


def touch_of_storage(recorder: Recorder, kind: int, storage: torch.UntypedStorage) -> Touch | None:
    try:
        found = storage.device.type == "cpu" and recorder.place_of(storage.data_ptr())
    except RuntimeError:  # The storage of a wrapper, such as a DTensor, has no memory.
        return None
    return run_of(kind, *found, storage.nbytes()) if found else None
