"""Starts NVSHMEM over torch.distributed, in rounds, so that a failure anywhere is raised by all."""

import collections
import json
import os
import secrets
import threading
import weakref
from dataclasses import asdict, dataclass, replace

import torch

from .. import _C, _devices, _groups, _heaps
from .._errors import BackendUnavailableError, SymmemError
from .._groups import verdict
from .._settings import DEFAULT_TIMEOUT, Settings
from . import kernel, libraries, options, platform, runtime

_CALL = "symmem's NVSHMEM set-up"

# What nvshmemx_init_status returns. Anything higher means that it is running.
_NOT_STARTED, _HALF_STARTED = 0, 1


@dataclass(frozen=True)
class _Unended:
    """A session that holds NVSHMEM. If its heap closes locally, a later start can still end it."""

    name: str
    session: _C.nvshmem.Session


_lock = threading.RLock()
_unended: _Unended | None = None


@dataclass(frozen=True)
class _Hello:
    card: str
    release: str
    options: str
    #: "not running", "running", or the name of the session that was left running.
    state: str


def open_heap(device: torch.device, settings: Settings) -> _C.Heap:
    """Collective the first time. Afterwards, checks that the heap is open with these settings."""
    settings = replace(settings, strict=None)  # The GPU's rules are the strict ones.
    running = runtime.current
    if running is None:
        with _lock:
            running = runtime.current = runtime.current or _Start(device, settings).run()
    running.check_device(device)
    _heaps.check_unchanged(running.heap, _options_of(running.heap), settings)
    return running.heap


def _options_of(heap: _C.Heap) -> _C.HeapOptions:
    assert heap.options is not None
    return heap.options


def closed(*, together: bool) -> None:
    """The CUDA heap has been closed."""
    global _unended
    runtime.current = None
    if together:
        _unended = None


class _Start:
    def __init__(self, device: torch.device, settings: Settings) -> None:
        self._asked = device
        self._settings = settings
        self._timeout = settings.timeout or _heaps.timeout()
        self._link = _groups.link_of(None, self._timeout)
        self._world = self._link.group
        self._session: _C.nvshmem.Session

    def _round(self, step: verdict.Step) -> list[bytes]:
        return verdict.gather(self._world, _CALL, step, self._timeout)

    def run(self) -> runtime.Runtime:
        global _unended
        hellos = [_Hello(**json.loads(hello)) for hello in self._round(self._hello)]
        self._check_alike(hellos)
        if _unended:
            _unended.session.end()
            _unended = None
        offers = self._round(lambda: self._prepare(hellos))
        name, _, unique_id = offers[0].partition(b" ")
        self._round(lambda: self._join(name.decode(), unique_id))
        networked = any(self._round(self._take_workspace))
        heap = _heaps.of(self._device)
        try:
            self._round(lambda: self._open(heap, networked=networked))
        except BaseException:
            heap.close(False)
            raise
        process_group = _groups.process_group_of(None)
        return runtime.Runtime(
            self._device.index,
            heap,
            self._session,
            self._session.workspace(heap),
            _options_of(heap).timeout,
            self._options.teams,
            None if process_group is None else weakref.ref(process_group),
        )

    def _hello(self) -> bytes:
        """Everything that can be found out without entering NVSHMEM."""
        self._settings = self._settings.or_environment()
        self._device = _devices.for_allocating(self._asked)
        if platform.is_capturing():
            raise SymmemError("symmem cannot start while a CUDA graph is being captured")
        platform.hold_context(self._device.index)
        self._facts = _C.nvshmem.DeviceFacts(self._device.index)
        self._library = libraries.load_nvshmem()
        self._image = kernel.image(libraries.find_nvrtc().path, self._facts.capability)
        native = self._library.native
        if native.status == _HALF_STARTED:
            raise BackendUnavailableError(
                "an earlier start of NVSHMEM in this process could not set up the GPU, and cannot "
                "be undone; restart the process"
            )
        if native.status == _NOT_STARTED:
            options.ask_for_teams(native.version)
            state = "not running"
        else:
            state = f"left running by symmem ({_unended.name})" if _unended else "running"
            self._check_place(*native.place)
        self._options = options.Options.from_environment(native.version)
        card = f"{self._link.leaders[self._world.rank]}/{self._facts.bus}"
        hello = _Hello(card, self._library.version, str(self._options), state)
        return json.dumps(asdict(hello)).encode()

    def _check_place(self, pe: int, pes: int) -> None:
        # Any order of the same ranks can end a session that was left running.
        if pes == self._world.size and (pe == self._world.rank or _unended):
            return
        by = "symmem, for an earlier world," if _unended else "another library in this process"
        raise BackendUnavailableError(
            f"{by} has started NVSHMEM as rank {pe} of {pes}, but this is rank "
            f"{self._world.rank} of {self._world.size}, and a process has only one NVSHMEM. "
            + ("Restart the process." if _unended else "It can be shared only over the world.")
        )

    def _check_alike(self, hellos: list[_Hello]) -> None:
        """All ranks reach the same result, since they read the same records."""
        for what, values in [
            ("releases", [hello.release for hello in hellos]),
            ("settings", [hello.options for hello in hellos]),
            ("states", [hello.state for hello in hellos]),
        ]:
            if (other := next((r for r, v in enumerate(values) if v != values[0]), 0)) != 0:
                raise BackendUnavailableError(
                    f"NVSHMEM's {what} differ between ranks: {values[0]} on rank 0, "
                    f"{values[other]} on rank {other}"
                )
        crowds = sorted(set(collections.Counter(self._link.leaders).values()))
        if len(crowds) > 1:
            raise BackendUnavailableError(
                "NVSHMEM needs the same number of ranks on every host, but these have between "
                f"{crowds[0]} and {crowds[-1]}"
            )

    def _prepare(self, hellos: list[_Hello]) -> bytes:
        native, chosen = self._library.native, self._options
        shared = native.status != _NOT_STARTED
        if shared:
            self._check_place(*native.place)
        growth = _C.nvshmem.Growth(
            granule=chosen.granule,
            ceiling=chosen.ceiling,
            ranks_on_card=sum(hello.card == hellos[self._world.rank].card for hello in hellos),
            fixed=chosen.fixed_size is not None,
            shared=shared,
        )
        self._session = _C.nvshmem.Session(native, self._device.index, self._image, growth)
        if not shared:
            self._session.check_room(chosen.granule)  # Starting takes that much.
        if self._world.rank != 0:
            return b""
        return f"{secrets.token_hex(4)} ".encode() + (b"" if shared else native.unique_id())

    def _join(self, name: str, unique_id: bytes) -> None:
        global _unended
        self._session.join(unique_id, self._world.rank, self._world.size, self._timeout)
        _unended = _Unended(name, self._session)
        self._session.check_room(_C.nvshmem.WORKSPACE_BYTES)

    def _take_workspace(self) -> bytes:
        self._session.start(self._world, self._link.neighbours)
        return b"" if all(self._session.mapped) else b"networked"

    def _open(self, heap: _C.Heap, *, networked: bool) -> None:
        limit = min(self._settings.heap_limit or self._facts.memory, _C.MAX_BYTES)
        chosen = _C.HeapOptions(limit, self._settings.timeout or DEFAULT_TIMEOUT, True)
        self._session.open_heap(heap, chosen, self._world, networked)


def _start_afresh() -> None:
    global _lock, _unended
    _lock, _unended, runtime.current = threading.RLock(), None, None


os.register_at_fork(after_in_child=_start_afresh)
