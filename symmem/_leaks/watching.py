"""Feeds a native journal with what only Python can see: ordinary tensors, and uses.

Symmetric allocations reach the journal from the heaps themselves. For the rest, one dispatch mode
for each thread serves all the watchers that the thread has open. torch carries it into backward.
"""

import collections
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import torch

from .._base import _C, compat, dtypes
from .._base.errors import InvalidArgumentError
from .._base.extension import PACKAGE
from .._runtime.context import context
from .._runtime.observers import Observer
from . import storages
from .modes import ObservingMode
from .storages import TrackedStorage, tracked

Track: TypeAlias = Literal["symmetric", "all"]
#: Tensors with their storages, by the ``id`` of the storage.
_Found: TypeAlias = dict[int, tuple[torch.Tensor, torch.UntypedStorage]]

_FRESH = "aten::lift_fresh"  # This is how torch.tensor() shows its result to a mode.
#: With this, deepcopy, torch.load and unpickling put a tensor on a storage that they have made.
_ONTO_STORAGE = "aten::set_.source_Storage_storage_offset"
_FUNCTIONAL = "_c10d_functional::"


@dataclasses.dataclass(eq=False)
class Span:
    """A phase as a trace keeps it. Times are of ``time.monotonic_ns``."""

    name: str
    thread: int
    start: int
    end: int | None = None
    peak_bytes: int | None = None
    error: str | None = None


def tracks_all(track: object) -> bool:
    if not isinstance(track, str):
        raise TypeError(f"track must be a string, not {type(track).__name__}")
    if (word := track.strip().lower()) not in ("symmetric", "all"):
        raise InvalidArgumentError(f'track is {track!r}; expected "symmetric" or "all"')
    return word == "all"


class Watcher(Observer):
    """An open journal. With a ``capacity`` it keeps history; without, only what is active.

    A watcher that follows ordinary tensors or uses observes the context until it is closed.
    """

    def __init__(
        self, *, ordinary: bool, uses: bool = False, capacity: int = 0, swept: bool = False
    ) -> None:
        self.ordinary = ordinary
        #: Whether a sweep has made every older storage a followed one.
        self.swept = swept
        self.uses = uses
        #: The phases that began meanwhile, if it follows uses.
        self.spans: collections.deque[Span] = collections.deque(maxlen=capacity)
        self.watch = _C.diagnostics.Watch(capacity)
        for heap in context.heaps.matching():
            self.watch.seed(heap)
        self._mode = _WatcherMode.join(self) if ordinary or uses else None

    def note_use(self, *used: torch.Tensor | int) -> None:
        if self.uses:
            found = (known_storage(storage) for _, storage in _storages_in(used, {}).values())
            ids = [each for each in used if isinstance(each, int)]
            self.watch.step(ids + [known.id for known in found if known], "a symmem operation")

    def summary(self) -> _C.diagnostics.Summary:
        if self._mode and self.ordinary:
            # A storage can be resized without an operation, as FSDP does.
            for known in tracked.copy().values():
                if (storage := known()) is not None and storage.nbytes() != known.nbytes:
                    known_storage(storage)
        return self.watch.summary()

    def close(self) -> _C.diagnostics.Summary:
        if self._mode:
            self.summary()
        self.stop()
        return self.watch.summary()

    def stop(self) -> None:
        """Acts as ``close`` for a caller that needs no summary."""
        if self._mode:
            self._mode.leave(self)
            self._mode = None
        self.watch.close()


def open_watchers() -> list[Watcher]:
    """The watchers of every thread that follow ordinary tensors or uses."""
    return [each for each in context.observers if isinstance(each, Watcher)]


def note_phase(span: Span) -> None:
    for watcher in open_watchers():
        if watcher.uses:
            watcher.spans.append(span)


class _WatcherMode(ObservingMode):
    def __init__(self) -> None:
        super().__init__()
        self.watchers: tuple[Watcher, ...] = ()
        self._uses_of_a_bare_storage = list(map(_count_uses_of_a_bare_storage, (False, True)))
        self._modules = len(sys.modules)
        self._outer_imports = _count_importing_frames()

    @staticmethod
    def join(watcher: Watcher) -> "_WatcherMode":
        # torch's stack is asked, not a thread-local: on a GPU, backward has threads of its own.
        mode = next((each for each in compat.dispatch_modes() if type(each) is _WatcherMode), None)
        if mode is None:
            mode = _WatcherMode()
            # These can be called in the middle of a compiled function.
            compat.hide_from_compiler(Watcher.call, Watcher.note_use, forget)
            mode.push()
        mode.watchers += (watcher,)
        context.add_observer(watcher)
        return mode

    def leave(self, watcher: Watcher) -> None:
        self.watchers = tuple(each for each in self.watchers if each is not watcher)
        if not self.watchers:
            self.withdraw()
        context.remove_observer(watcher)
        if not open_watchers():
            for known in tracked.copy().values():
                _note_wait(known)  # From here on, a wait would go unseen.

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.name()
        is_fresh = name == _FRESH or (name == _ONTO_STORAGE and self._is_new(args[1]))
        result = func(*args, **kwargs) if kwargs else func(*args)
        inputs = {} if is_fresh else _storages_in((args, kwargs) if kwargs else args, {})
        outputs = _storages_in((result,), {})
        # Making a view is not a use. In inference mode, though, reshape() and to() may have copied.
        if not (getattr(func, "is_view", False) and outputs.keys() <= inputs.keys()):
            self._note(name, inputs, outputs, by_symmem=_called_by_symmem())
        return result

    def _note(self, name: str, inputs: _Found, outputs: _Found, *, by_symmem: bool) -> None:
        used = [known for _, storage in inputs.values() if (known := known_storage(storage))]
        if by_symmem:
            outputs = {}  # symmem's own scratch tensors, and its work on them, are not the user's.
            if not used:
                return
        if inputs or outputs:
            _step([known.id for known in used], name.partition("::")[2] or name)
        for key, (tensor, storage) in outputs.items():
            if key not in inputs and known_storage(storage) is None:
                self._begin(tensor, storage)
        if name.startswith(_FUNCTIONAL):
            self._note_collective(name.removeprefix(_FUNCTIONAL), outputs.values())
        elif name == "c10d::barrier":
            for known in used:  # torch 2.11 keeps a barrier's one-byte tensor until the next.
                known.excused = True
                _end(known)

    def _is_new(self, storage: Any) -> bool:
        """Whether a storage that nothing follows is new. It is, unless a tensor has it already."""
        if any(watcher.swept for watcher in self.watchers):
            return True
        bare = self._uses_of_a_bare_storage[torch.is_inference_mode_enabled()]
        return compat.storage_use_count(storage.untyped()) == bare

    def _is_importing(self) -> bool:
        """Whether this thread is in an import that began after the mode did."""
        if len(sys.modules) == self._modules:
            return False
        if _count_importing_frames() > self._outer_imports:
            return True
        self._modules = len(sys.modules)
        return False

    def _begin(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> TrackedStorage | None:
        watchers = [watcher for watcher in self.watchers if watcher.ordinary]
        if not watchers or storage.device.type == "meta":
            return None
        known = storages.follow(storage, storages.new_ordinary_id(), forget)
        known.excused = self._is_importing()  # A module's constants are made only once.
        (shape, dtype), device = storages.shape_and_dtype(tensor), str(storage.device)
        for watcher in watchers:
            watcher.watch.begin(known.id, known.nbytes, dtypes.name_of(dtype), shape, device)
        return known

    def _note_collective(
        self, name: str, written: Iterable[tuple[torch.Tensor, torch.UntypedStorage]]
    ) -> None:
        for tensor, storage in written:
            known = tracked.get(id(storage))
            if name.startswith("wait_tensor"):
                if known:
                    _note_wait(known)
            elif not name.startswith("_"):
                # Inductor allocates behind the dispatcher's back, so this may be our first sight.
                if known is None and (known := self._begin(tensor, storage)):
                    known.borrowed = True
                if known:
                    site = _C.find_site()
                    known.unwaited = name.rstrip("_") + (f" at {site}" if site else "")


@functools.cache
def _count_uses_of_a_bare_storage(in_inference_mode: bool) -> int:
    """Counts the references that a mode sees in ``set_`` if no tensor has one, in this torch."""
    counts = []

    class UseCounter(ObservingMode):
        def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if func.name() == _ONTO_STORAGE:
                counts.append(compat.storage_use_count(args[1].untyped()))
            return args[0]

    with compat.without_torch_function(), torch.inference_mode(in_inference_mode):
        with compat.without_torch_dispatch():
            tensor, storage = torch.empty(0, device="cpu"), torch.UntypedStorage(8, device="cpu")
        probe = UseCounter()
        probe.push()
        try:
            tensor.set_(storage, 0, (0,), (1,))
        finally:
            probe.withdraw()
    return min(counts, default=0)


def _count_importing_frames() -> int:
    """Walks the stack, since Python announces the start of an import, but not its end."""
    count, frame = 0, inspect.currentframe()
    while frame := frame and frame.f_back:
        count += frame.f_code.co_filename.startswith("<frozen importlib")
    return count


def _called_by_symmem() -> bool:
    """Whether the operator that the mode is observing was called from symmem's own code.

    It looks at the caller's frame, since a mark around each such call would slow symmem down even
    when nothing watches.
    """
    frame = inspect.currentframe()
    for _ in range(3):  # Past this function, `observe` and `__torch_dispatch__`.
        frame = frame and frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(PACKAGE)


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


def known_storage(storage: torch.UntypedStorage) -> TrackedStorage | None:
    """Finds or follows a storage. An ordinary one that no watcher saw made gives ``None``."""
    known = tracked.get(id(storage))
    if known is not None and known.nbytes == storage.nbytes():
        return known
    place = storages.place_of(storage)
    if known is not None and known.id < 0 and not place:
        known.nbytes = storage.nbytes()
        for watcher in open_watchers():
            watcher.watch.resize(known.id, known.nbytes)
        return known
    if known is not None:
        forget(known)  # Resizing takes a storage out of its allocation, or into a captured one.
    return storages.follow(storage, place.buffer, forget) if place else None


def _step(used: list[int], operation: str) -> None:
    for watcher in open_watchers():
        if watcher.uses:
            watcher.watch.step(used, operation)


def _note_wait(known: TrackedStorage) -> None:
    known.unwaited = None
    if known.borrowed:
        forget(known)


def forget(known: TrackedStorage, tracked: dict[int, TrackedStorage] = tracked) -> None:
    tracked.pop(known.key, None)
    if context and context.observers:  # Globals become None at exit.
        _end(known)


def _end(known: TrackedStorage) -> None:
    for watcher in open_watchers() if known.id < 0 else ():
        watcher.watch.end(known.id)
