"""Logs what may be done through a NumPy array or a DLPack capsule, for as long as that lives.

Its reads cannot be seen, so it counts as read between any two events that order the rank. It counts
as written there too, wherever its bytes have changed.
"""

import dataclasses
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ..._base import compat
from ..._runtime.context import context
from ..._torch.exports import Export, LiveExports
from ..events import AT_ONCE, READ, UNTIL_WAITED, WHILE_EXPORTED, WRITE, Touch
from . import selections
from .recorder import Recorder


@dataclasses.dataclass(eq=False)
class _Followed:
    export: Export
    read: Touch
    #: The exported memory, with a last dimension for the bytes of each element.
    memory: Tensor
    earlier_copy: Tensor
    #: This is ``AT_ONCE`` until the export has lived through an event that orders the rank.
    lasts: str
    #: A weak reference whose callback runs when the export ends.
    watch: object = None


class Exports:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._lock = threading.RLock()
        self._followed: set[_Followed] = set()
        self._live = context.service(LiveExports)

    def open(self) -> None:
        self._recorder.before_ordering = self._before_ordering
        self._live.listener = self._follow
        for export in list(self._live.by_id.values()):
            self._follow(export, WHILE_EXPORTED)

    def close(self) -> None:
        self._live.listener = None
        for followed in list(self._followed):
            self._drop(followed)

    def _follow(self, export: Export, lasts: str = AT_ONCE) -> None:
        if (tensor := export.tensor()) is None or not (
            read := self._recorder.touch_of(READ, tensor)
        ):
            return
        with compat.without_torch_function(), compat.without_torch_dispatch():
            size, start = tensor.itemsize, int(tensor.storage_offset()) * tensor.itemsize
            strides = [*(each * size for each in tensor.stride()), 1]
            memory = torch.empty(0, dtype=torch.uint8, device="cpu")
            memory.set_(tensor.untyped_storage(), start, [*tensor.shape, size], strides)
            followed = _Followed(export, read, memory, memory.clone(), lasts)
        followed.watch = weakref.ref(tensor, lambda _: self.ended(followed))
        self._followed.add(followed)
        self._log(followed, [read])

    def _before_ordering(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._followed:
            return
        # While the host waits for a kernel or a blocking call, it is not the one that writes.
        was_blocked = event == "land" or (event == "end" and arguments[2][2] != UNTIL_WAITED)
        with self._lock:
            for followed in list(self._followed):
                written = self._take_changes(followed)
                if not was_blocked:
                    self._log(followed, [followed.read, *written])
                followed.lasts = WHILE_EXPORTED

    def ended(self, followed: _Followed) -> None:
        with self._lock:
            self._log(followed, [followed.read, *self._take_changes(followed)])
            self._drop(followed)

    def _drop(self, followed: _Followed) -> None:
        self._followed.discard(followed)
        followed.watch = None  # Its callback refers to `followed`, which holds the memory.

    def _take_changes(self, followed: _Followed) -> list[Touch]:
        """Returns a write of the elements that have changed since this was last asked."""
        with compat.without_torch_function(), compat.without_torch_dispatch():
            memory, (_, buffer, whole) = followed.memory, followed.read
            if torch.equal(memory, followed.earlier_copy):
                return []
            earlier, followed.earlier_copy = followed.earlier_copy, memory.clone()
            changed = (earlier != followed.earlier_copy).any(-1, keepdim=True)
            chosen = selections.SELECTORS["masked_select"](memory, changed)
            regions = selections.regions_of(*chosen, whole[0][0])
        return [(WRITE, buffer, regions)] if regions else []

    def _log(self, followed: _Followed, touches: list[Touch]) -> None:
        label = followed.export.name, followed.export.site, followed.lasts
        self._recorder.log("access", None, label, touches)
