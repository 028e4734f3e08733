"""Starts NVSHMEM over torch.distributed, in rounds, so that a failure anywhere is raised by all."""

import collections
import json
import secrets
import threading
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch
import torch.distributed as dist

from ..._base import _C, cuda, devices
from ..._base.errors import BackendUnavailableError, SymmemError, is_ending_in_an_error
from ..._base.settings import DEFAULT_TIMEOUT, Settings
from ..._bootstrap import consensus
from ..._bootstrap.topology import Topology
from . import kernel, libraries, options, workers
from .backend import NvshmemBackend, would_hang_at_end

_CALL = "symmem's NVSHMEM set-up"

# What nvshmemx_init_status returns. Anything higher means that it is running.
_NOT_STARTED, _HALF_STARTED = 0, 1


@dataclass(frozen=True)
class _OpenSession:
    """A session that still holds NVSHMEM.

    Ending a session is collective, so if the heap had to be closed locally, the next start ends it.
    """

    name: str
    session: _C.nvshmem.Session
    timeout: float


@dataclass(frozen=True)
class _Hello:
    card: str
    #: The name of its multi-node NVLink fabric, or an empty string.
    fabric: str
    #: The cards of its host that this rank is known to reach directly, with atomics.
    linked: list[str]
    release: str
    options: str
    #: "not running", "running", or the name of the session that was left running.
    state: str


class NvshmemStarter:
    """Starts NVSHMEM, of which a process has at most one, and remembers what it started."""

    def __init__(self) -> None:
        #: The back end, while the CUDA heap is open.
        self.running: NvshmemBackend | None = None
        self.unended: _OpenSession | None = None
        #: The compiled Triton kernels that NVSHMEM has initialized, by module. NVSHMEM writes to
        #: them until it is ended, so they must stay loaded.
        self.linked: dict[int, object] = {}
        #: What NVSHMEM took from the GPU for itself at the last start that is not yet ended.
        self.own_bytes = 0
        #: The variables that followed from the ranks' places at NVSHMEM's first bootstrap.
        self.first_placement: dict[str, str] | None = None
        self._lock = threading.RLock()

    def start(
        self,
        device: torch.device,
        settings: Settings,
        world: Topology,
        heap_of: Callable[[torch.device], _C.Heap],
        timeout: float,
    ) -> NvshmemBackend:
        """Starts NVSHMEM, collectively over the world, unless another thread has done so."""
        with self._lock:
            if self.running is None:
                self.running = _StartAttempt(self, device, settings, world, timeout).run(heap_of)
            return self.running

    def drain_at_exit(self) -> None:
        """Waits for the GPU, since peers wait for this rank's kernels, and raises its fault."""
        if self.unended:
            self.unended.session.drain_at_exit(self.unended.timeout)

    def at_exit(self) -> None:
        """A fault has been printed already, and the session's own exit handler sets the status."""
        if is_ending_in_an_error():
            return
        try:
            self.drain_at_exit()
        except SymmemError:
            _C.report_exit(1)  # Peers would otherwise hear the status before that handler has run.

    def heap_closed(self, *, together: bool) -> None:
        self.running = None
        if together:
            self.unended = None
            self.own_bytes = 0
            self.linked.clear()


class _StartAttempt:
    """One attempt to start NVSHMEM. ``run`` lists its rounds, and a method is this rank's part."""

    def __init__(
        self,
        starter: NvshmemStarter,
        device: torch.device,
        settings: Settings,
        world: Topology,
        timeout: float,
    ) -> None:
        self._starter = starter
        self._asked = device
        self._settings = settings
        self._timeout = timeout
        self._topology = world
        self._world = world.group
        self._session: _C.nvshmem.Session

    def _round(self, step: consensus.Step) -> list[bytes]:
        return consensus.gather(self._world, _CALL, step, self._timeout)

    def run(self, heap_of: Callable[[torch.device], _C.Heap]) -> NvshmemBackend:
        hellos = [_Hello(**json.loads(hello)) for hello in self._round(self._hello)]
        self._check_alike(hellos)
        if self._starter.unended:
            self._starter.unended.session.end()
            self._starter.unended = None
        self._ranks_on_card = sum(each.card == hellos[self._world.rank].card for each in hellos)
        placed = self._placement(hellos).defaults()
        with options.applied(placed):
            proposals = self._round(lambda: self._prepare(placed))
            name, _, unique_id = proposals[0].partition(b" ")
            self._round(lambda: self._join(name.decode(), unique_id, placed))
        networked = any(self._round(lambda: self._take_workspace(hellos)))
        process_group = dist.group.WORLD
        backend = NvshmemBackend(
            self._device.index,
            heap_of(self._device),
            self._session,
            self._settings.timeout or DEFAULT_TIMEOUT,
            self._settings.early_checks is not False,
            self._options.uses_nccl,
            self._facts.capability,
            None if process_group is None else weakref.ref(process_group),
            frozenset(() if networked else self._without_atomics),
        )
        try:
            self._round(lambda: self._open(backend, networked=networked))
        except BaseException:
            backend.heap.close(False)
            raise
        return backend

    def _hello(self) -> bytes:
        """Describes this rank, with everything that can be found out without entering NVSHMEM."""
        self._settings = self._settings.or_environment()
        self._device = devices.for_allocating(self._asked)
        if cuda.is_capturing():
            raise SymmemError("symmem cannot start while a CUDA graph is being captured")
        cuda.hold_context(self._device.index)
        self._facts = _C.nvshmem.DeviceFacts(self._device.index)
        self._library = libraries.load_nvshmem()
        self._image = kernel.cached_image(libraries.find_nvrtc().path, self._facts.capability)
        native = self._library.native
        if native.status == _HALF_STARTED:
            raise BackendUnavailableError(
                "an earlier start of NVSHMEM in this process could not set up the GPU, and cannot "
                "be undone; restart the process"
            )
        if native.status == _NOT_STARTED:
            options.set_defaults(native.version)
            state = "not running"
        else:
            state = (
                f"left running by symmem ({self._starter.unended.name})"
                if self._starter.unended
                else "running"
            )
            self._check_place(*native.place)
        self._options = options.Options.from_environment(
            native.version, heap_can_grow=self._facts.heap_can_grow
        )
        if (unended := self._starter.unended) and would_hang_at_end(
            unended.session, uses_nccl=self._options.uses_nccl
        ):
            raise SymmemError(
                "NVSHMEM cannot start again while a CUDA graph from before symmem.finalize() "
                "holds one of its NCCL collectives; destroy the graph"
            )
        settings = f"{self._options}, early_checks={self._settings.early_checks is not False}"
        host = self._topology.leaders[self._world.rank]
        visible = (_C.nvshmem.DeviceFacts(index).bus for index in range(cuda.device_count()))
        own = self._facts.bus
        linked = [f"{host}/{bus}" for bus in visible if not _C.nvshmem.why_no_atomics(own, bus)]
        fabric = _C.nvshmem.fabric_of(own)
        hello = _Hello(f"{host}/{own}", fabric, linked, self._library.version, settings, state)
        return json.dumps(asdict(hello)).encode()

    def _check_place(self, pe: int, pes: int) -> None:
        # Any order of the same ranks can end a session that was left running.
        if pes == self._world.size and (pe == self._world.rank or self._starter.unended):
            return
        by = (
            "symmem, for an earlier world,"
            if self._starter.unended
            else "another library in this process"
        )
        raise BackendUnavailableError(
            f"{by} has started NVSHMEM as rank {pe} of {pes}, but this is rank "
            f"{self._world.rank} of {self._world.size}, and a process has only one NVSHMEM. "
            + (
                "Restart the process."
                if self._starter.unended
                else "It can be shared only over the world."
            )
        )

    def _check_alike(self, hellos: list[_Hello]) -> None:
        """Raises on all ranks or on none, since they all read the same records."""
        for what, values in [
            ("releases", [hello.release for hello in hellos]),
            ("settings", [hello.options for hello in hellos]),
            ("states", [hello.state for hello in hellos]),
        ]:
            differing = (rank for rank, value in enumerate(values) if value != values[0])
            if (other := next(differing, None)) is not None:
                raise BackendUnavailableError(
                    f"NVSHMEM's {what} differ between ranks: {values[0]} on rank 0, "
                    f"{values[other]} on rank {other}"
                )
        counts = sorted(set(collections.Counter(self._topology.leaders).values()))
        if len(counts) > 1:
            raise BackendUnavailableError(
                "NVSHMEM needs the same number of ranks on every host, but these have between "
                f"{counts[0]} and {counts[-1]}"
            )

    def _placement(self, hellos: list[_Hello]) -> options.Placement:
        cards = {hello.card for hello in hellos}
        return options.Placement(
            one_host=len(set(self._topology.leaders)) == 1,
            all_linked=all(cards.issubset(hello.linked) for hello in hellos),
            shares_cards=len(cards) < len(hellos),
        )

    def _prepare(self, placed: dict[str, str]) -> bytes:
        native, chosen = self._library.native, self._options
        shared = native.status != _NOT_STARTED
        if shared:
            self._check_place(*native.place)
        elif options.needs_more_network(self._starter.first_placement or {}, placed):
            raise BackendUnavailableError(
                "NVSHMEM first started in this process without a network, which its world did not "
                "need, and it keeps that choice. Restart the process for this world."
            )
        own_bytes = chosen.own_bytes(self._world.size)
        growth = _C.nvshmem.Growth(
            granule=chosen.granule,
            # The session does not see the steps that NVSHMEM fills by itself.
            ceiling=max(chosen.ceiling - own_bytes // chosen.granule * chosen.granule, 0),
            ranks_on_card=self._ranks_on_card,
            fixed=chosen.fixed,
            shared=shared,
        )
        self._session = _C.nvshmem.Session(
            native, self._device.index, self._image, growth, chosen.team_rules()
        )
        if not shared:
            self._session.check_room(own_bytes)
        if self._world.rank != 0:
            return b""
        return f"{secrets.token_hex(4)} ".encode() + (b"" if shared else native.unique_id())

    def _join(self, name: str, unique_id: bytes, placed: dict[str, str]) -> None:
        if self._starter.first_placement is None:
            started = self._library.native.status != _NOT_STARTED
            self._starter.first_placement = {} if started else placed
        # No rank gets past the bootstrap, and so takes memory, until all have read this.
        self._free_before = self._session.free_memory
        try:
            self._session.join(unique_id, self._world.rank, self._world.size, self._timeout)
        finally:
            libraries.keep_network_drivers()
        self._starter.unended = _OpenSession(name, self._session, self._timeout)
        workers.check_at_end(self._starter.drain_at_exit)
        self._session.check_room(_C.nvshmem.WORKSPACE_BYTES)

    def _take_workspace(self, hellos: list[_Hello]) -> bytes:
        self._without_atomics = self._links_without_atomics(hellos)
        self._session.start(self._world, self._topology.neighbours, self._without_atomics)
        return b"" if self._session.maps_all else b"networked"

    def _links_without_atomics(self, hellos: list[_Hello]) -> dict[int, str]:
        """Says why, for each rank whose link would have no atomics if NVSHMEM mapped its memory.

        Outside a fabric it maps only this machine's GPUs. These may belong to ranks that symmem
        takes for another host's, as in containers, so every rank's bus id is looked up here.
        """
        fabric = hellos[self._world.rank].fabric
        buses = {
            rank: hello.card.partition("/")[2]
            for rank, hello in enumerate(hellos)
            if not fabric or hello.fabric != fabric
        }
        why = {bus: _C.nvshmem.why_no_atomics(self._facts.bus, bus) for bus in set(buses.values())}
        return {rank: why[bus] for rank, bus in buses.items() if why[bus]}

    def _open(self, backend: NvshmemBackend, *, networked: bool) -> None:
        # NVSHMEM has no call that says what it holds, so the driver is asked.
        taken = (self._free_before - self._session.free_memory) // self._ranks_on_card
        self._starter.own_bytes = max(taken - self._session.backed_bytes, 0)
        chosen = replace(self._settings, strict=True).heap_options(self._facts.memory)
        self._session.open_heap(backend.heap, chosen, self._world, networked, backend)
