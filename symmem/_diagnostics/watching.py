"""Feeds a native journal with what only Python can see: ordinary tensors, and uses.

Symmetric allocations reach the journal from the heaps themselves. For the rest, one dispatch mode
for each thread serves all the watchers that the thread has open. torch carries it into backward.
"""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from .. import _C, _dtypes, _heaps, _uses
from .._errors import InvalidArgumentError
from . import storages
from .storages import Entry, entries

Track: TypeAlias = Literal["symmetric", "all"]
#: By the ``id`` of the storage.
_Found: TypeAlias = dict[int, tuple[torch.Tensor, torch.UntypedStorage]]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRESH = "aten::lift_fresh"  # How torch.tensor() shows its result to a mode.
_FUNCTIONAL = "_c10d_functional::"

#: Those of every thread that use the mode. Replaced rather than changed, as other threads read it.
_dispatching: tuple["Watcher", ...] = ()
_changing = threading.RLock()


def tracks_all(track: object) -> bool:
    if not isinstance(track, str):
        raise TypeError(f"track must be a string, not {type(track).__name__}")
    if (word := track.strip().lower()) not in ("symmetric", "all"):
        raise InvalidArgumentError(f'track is {track!r}; expected "symmetric" or "all"')
    return word == "all"


class Watcher:
    """An open journal. With a ``capacity`` it keeps history; without, only what is active."""

    def __init__(self, *, ordinary: bool, uses: bool = False, capacity: int = 0) -> None:
        self.ordinary = ordinary
        self.uses = uses
        self.watch = _C.diagnostics.Watch(capacity)
        for heap in _heaps.matching(None):
            self.watch.seed(heap)
        self._mode = _Mode.join(self) if ordinary or uses else None

    def summary(self) -> _C.diagnostics.Summary:
        if self._mode and self.ordinary:
            # A storage can be resized without an operation, as FSDP does.
            for entry in entries.copy().values():
                if (storage := entry()) is not None:
                    _check_size(entry, storage)
        return self.watch.summary()

    def close(self) -> _C.diagnostics.Summary:
        if self._mode:
            self.summary()
            self._mode.leave(self)
            self._mode = None
        self.watch.close()
        return self.watch.summary()


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watchers: tuple[Watcher, ...] = ()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would fall back to eager code while we watch.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way would import the compiler. See _hide_from_compiler.

    @staticmethod
    def join(watcher: Watcher) -> "_Mode":
        global _dispatching
        # From torch's stack rather than a thread-local: on a GPU, backward has threads of its own.
        mode = next(
            (each for each in _get_current_dispatch_mode_stack() if isinstance(each, _Mode)), None
        )
        if mode is None:
            mode = _Mode()
            _hide_from_compiler()
            mode.__enter__()  # type: ignore[no-untyped-call]
        mode.watchers += (watcher,)
        with _changing:
            if not _dispatching:
                _uses.hooks.append(_note_native_use)
            _dispatching += (watcher,)
        return mode

    def leave(self, watcher: Watcher) -> None:
        global _dispatching
        self.watchers = tuple(each for each in self.watchers if each is not watcher)
        if not self.watchers:
            self._withdraw()
        with _changing:
            _dispatching = tuple(each for each in _dispatching if each is not watcher)
            if not _dispatching:
                _uses.hooks.remove(_note_native_use)
                for entry in entries.copy().values():
                    _note_wait(entry)  # From here on, a wait would go unseen.

    def _withdraw(self) -> None:
        """Leaves other modes as they are, wherever this one is on the stack, if at all: autograd
        discards a mode that a hook has pushed.
        """
        above = []
        if any(each is self for each in _get_current_dispatch_mode_stack()):
            while (top := torch._C._pop_torch_dispatch_stack(None)) is not self:
                above.append(top)
        torch._C._push_on_torch_dispatch_stack(self)
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        for mode in reversed(above):
            torch._C._push_on_torch_dispatch_stack(mode)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A DTensor or the like comes back as the tensors inside it.
        result = func(*args, **kwargs) if kwargs else func(*args)
        name = func.name()
        inputs = {} if name == _FRESH else _storages_in((args, kwargs) if kwargs else args, {})
        outputs = _storages_in((result,), {})
        # Making a view is not a use. In inference mode, though, reshape() and to() may have copied.
        if not (getattr(func, "is_view", False) and outputs.keys() <= inputs.keys()):
            self._note(name, inputs, outputs)
        return result

    def _note(self, name: str, inputs: _Found, outputs: _Found) -> None:
        used = [entry for _, storage in inputs.values() if (entry := _entry_of(storage))]
        caller = sys._getframe(1).f_back
        if caller and caller.f_code.co_filename.startswith(_PACKAGE):
            outputs = {}  # symmem's own scratch tensors, and its work on them, are not the user's.
            if not used:
                return
        if inputs or outputs:
            _step([entry.id for entry in used], name.partition("::")[2] or name)
        for key, (tensor, storage) in outputs.items():
            if key not in inputs and _entry_of(storage) is None:
                self._begin(tensor, storage)
        if name.startswith(_FUNCTIONAL):
            self._note_collective(name.removeprefix(_FUNCTIONAL), outputs.values())
        elif name == "c10d::barrier":
            for entry in used:  # Its one-byte placeholder, which torch 2.11 keeps until the next.
                _died(entry)

    def _begin(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> Entry | None:
        watchers = [watcher for watcher in self.watchers if watcher.ordinary]
        if not watchers or storage.device.type == "meta":
            return None
        entry = storages.follow(storage, storages.new_ordinary_id(), _died)
        dtype, device = _dtypes.name_of(tensor.dtype), str(storage.device)
        shape = [tensor.numel()] if tensor.is_nested else tensor.shape
        for watcher in watchers:
            watcher.watch.begin(entry.id, entry.nbytes, dtype, shape, device)
        return entry

    def _note_collective(
        self, name: str, written: Iterable[tuple[torch.Tensor, torch.UntypedStorage]]
    ) -> None:
        for tensor, storage in written:
            entry = entries.get(id(storage))
            if name.startswith("wait_tensor"):
                if entry:
                    _note_wait(entry)
            elif not name.startswith("_"):
                # Inductor allocates behind the dispatcher's back, so this may be our first sight.
                if entry is None and (entry := self._begin(tensor, storage)):
                    entry.borrowed = True
                if entry:
                    site = _C.diagnostics.find_site()
                    entry.unwaited = name.rstrip("_") + (f" at {site}" if site else "")


def _storages_in(values: Iterable[object], found: _Found) -> _Found:
    for value in values:
        if isinstance(value, torch.Tensor):
            if (storage := storages.storage_of(value)) is not None:
                found[id(storage)] = value, storage
        elif isinstance(value, (tuple, list)):
            _storages_in(value, found)
        elif type(value) is dict:
            _storages_in(value.values(), found)
    return found


def _entry_of(storage: torch.UntypedStorage) -> Entry | None:
    """``None`` for an ordinary storage that no watcher saw being made."""
    if (entry := entries.get(id(storage))) is not None:
        _check_size(entry, storage)
        return entry
    place = storages.place_of(storage)
    return storages.follow(storage, place.buffer, _died) if place else None


def _check_size(entry: Entry, storage: torch.UntypedStorage) -> None:
    if (nbytes := storage.nbytes()) != entry.nbytes:
        entry.nbytes = nbytes
        for watcher in _dispatching:
            watcher.watch.resize(entry.id, nbytes)


def _step(used: list[int], operation: str) -> None:
    for watcher in _dispatching:
        if watcher.uses:
            watcher.watch.step(used, operation)


def _note_native_use(*things: torch.Tensor | int) -> None:
    found = (_entry_of(storage) for _, storage in _storages_in(things, {}).values())
    ids = [thing for thing in things if isinstance(thing, int)]
    _step(ids + [entry.id for entry in found if entry], "a symmem operation")


def _note_wait(entry: Entry) -> None:
    entry.unwaited = None
    if entry.borrowed:
        _died(entry)


def _died(entry: Entry, entries: dict[int, Entry] = entries) -> None:
    entries.pop(entry.key, None)
    if entry.id < 0:
        for watcher in _dispatching or ():  # None while the interpreter exits.
            watcher.watch.end(entry.id)


def _hide_from_compiler() -> None:
    """These can be called in the middle of a compiled function, and must not be compiled too."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in (_Mode.__torch_dispatch__, _note_native_use, _died):
        frames.set_code_exec_strategy(function.__code__, skip)


def _start_afresh() -> None:
    global _changing
    _changing = threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)
