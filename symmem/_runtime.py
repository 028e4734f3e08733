"""Starting and stopping symmem, and what it can run on."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch

from . import _C, _accounting, _arguments, _devices, _groups, _heaps
from ._cuda import libraries as _libraries
from ._cuda import runtime as _gpu
from ._cuda import start as _start
from ._devices import DeviceLike
from ._errors import InUseError, InvalidArgumentError, PeerLostError, SymmemError
from ._groups import verdict
from ._settings import Settings

# torch's worker threads let go of a tensor a moment after its collective has returned.
_SETTLE_SECONDS = 1.0

#: What ``finalize`` calls first, so that the layers above give up their workspaces and groups.
finalizers: list[Callable[[], None]] = []


def init(
    device: DeviceLike = None,
    *,
    heap_limit: int | str | None = None,
    timeout: float | str | timedelta | None = None,
    strict: bool | None = None,
) -> None:
    """Starts symmem on a device. Optional: the first use does it, with the environment's settings.

    Args:
        device: torch's default device if ``None``.
        heap_limit: the most that this rank may reserve, in bytes or as text such as ``"4GiB"``.
            Otherwise ``SYMMEM_HEAP_LIMIT``, or the memory that the process may use.
        timeout: the seconds that a wait for a peer may last. Otherwise ``SYMMEM_TIMEOUT``, or 600.
        strict: apply the GPU's rules on the CPU too. Otherwise ``SYMMEM_STRICT``.

    On CUDA it is collective over the world.
    """
    open_heap(_devices.or_default(device), Settings.from_arguments(heap_limit, timeout, strict))


def open_heap(device: torch.device, settings: Settings) -> _C.Heap:
    """The device's heap, opened if need be."""
    if device.type == "cpu":
        return _heaps.open_cpu(settings)
    return _start.open_heap(device, settings)


def prepare_to_allocate(device: object) -> tuple[_C.Heap, _C.Group | None]:
    """The open heap, and the world if allocation is collective. On CUDA, so is this call."""
    try:
        asked = _devices.or_default(device)
    except (SymmemError, TypeError) as error:
        # Wherever this was meant for, the peers may be waiting for this rank's vote.
        if any(heap.options and heap.options.collective for heap in _heaps.matching(None)):
            verdict.refuse(_groups.resolve(None), "empty", error, _heaps.timeout())
        raise
    if asked.type == "cpu":
        heap = _heaps.open_cpu(Settings())
        options = heap.options
        return heap, _groups.resolve(None) if options and options.collective else None
    if _gpu.current is None:
        _start.open_heap(asked, Settings())
    assert _gpu.current is not None
    world = _groups.resolve(None)
    _gpu.current.admit(world, "empty", asked)
    return _gpu.current.heap, world


def settle(done: Callable[[], bool]) -> bool:
    """Gives other threads up to a second to make ``done()`` true, and says whether they did."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    pause = 1e-4
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return True


def collect(device: DeviceLike = None) -> None:
    """Collective over the world: reclaims, on every rank, what all sharers had released."""
    collect_within(device, _heaps.timeout())


def collect_within(device: DeviceLike, timeout: float) -> None:
    world = _groups.resolve(None)
    cpu = _heaps.of(_devices.CPU)
    try:
        # Ranks open the CPU heap one by one, so it takes part even while it is closed.
        heaps = [heap for heap in _heaps.matching(device) if heap is cpu or heap.options]
    except (SymmemError, TypeError) as error:
        verdict.refuse(world, "collect", error, timeout)
    for heap in heaps:
        if _gpu.current and heap is _gpu.current.heap:
            _gpu.current.admit(world, "collect")
        heap.collect(world, timeout)


def finalize() -> None:
    """Returns every mapping and descriptor; ``init`` may follow. Never required before exit.

    Collective over the world, but local after a lost peer or ``destroy_process_group``. If any rank
    has active allocations, all raise ``InUseError`` and nothing changes.
    """
    settle(lambda: _accounting.num_active_allocations() == 0)
    held = _accounting.describe(_accounting.active_allocations())
    timeout = _heaps.timeout()
    world, reports = _reports_of_all(held, timeout) or (None, {"this rank": held})
    if any(reports.values()):
        listing = "".join(f"\n{who}:\n{report}" for who, report in reports.items() if report)
        raise InUseError(f"cannot finalize while symmetric tensors are active:{listing}")

    for finalizer in finalizers:
        finalizer()
    for heap in _heaps.matching(None):
        options = heap.options
        together = False
        if world and options and options.collective and not heap.bound_elsewhere(world):
            try:
                heap.collect(world, timeout)
                together = True
            except PeerLostError:
                world = None
        _heaps.close(heap, together=together)
        if _gpu.current and heap is _gpu.current.heap:
            _start.closed(together=together)
    _groups.forget_all()
    _heaps.drop_node()


def _reports_of_all(own: str, timeout: float) -> tuple[_C.Group, dict[str, str]] | None:
    """The world and each rank's report, unless the world can no longer act together."""
    try:
        if _groups.any_rank_is_dead() or (world := _groups.resolve(None)).poisoned:
            return None
        if _gpu.current and not _gpu.current.heap.bound_elsewhere(world):
            _gpu.current.admit(world, "finalize")
        gathered = world.gather("finalize", own.encode(), timeout)
    except PeerLostError:
        return None
    return world, {f"rank {rank}": report.decode() for rank, report in enumerate(gathered)}


def get_backend(device: DeviceLike) -> str | None:
    """``"HOST"``, ``"NVSHMEM"``, or ``None`` where no back end can run. Never raises."""
    try:
        kind = _devices.or_default(device).type
    except (SymmemError, TypeError):
        return None
    if kind == "cpu":
        return "HOST"
    return "NVSHMEM" if is_nvshmem_available() else None


def is_nvshmem_available() -> bool:
    """Whether the NVSHMEM back end can run here. Never raises, and never communicates."""
    return _libraries.problem() is None


def set_backend(name: str) -> None:
    """For ported code: accepts ``"HOST"`` and ``"NVSHMEM"``. The device decides the back end."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if name.strip().upper() not in ("HOST", "NVSHMEM"):
        raise InvalidArgumentError(f'name is {name!r}, but the back ends are "HOST" and "NVSHMEM"')


def enable_symm_mem_for_group(group_name: str) -> None:
    """For ported code: does nothing, since every group is set up at its first use."""


def get_signal_pad_size() -> int:
    """The size in bytes of the signal pad that each new allocation gets."""
    return _C.signal_pad_size()


def set_signal_pad_size(size: int) -> None:
    """Sets the signal pad's size in bytes for later allocations. Ranks must agree on it."""
    _C.set_signal_pad_size(_arguments.extent(size, "size"))
