"""Starting and stopping symmem, and what it can run on."""

from datetime import timedelta

from .._backends.nvshmem import libraries
from .._base import _C, arguments, devices
from .._base.devices import DeviceLike
from .._base.errors import InvalidArgumentError, SymmemError
from .._base.settings import Settings
from .._runtime.context import context


def init(
    device: DeviceLike = None,
    *,
    heap_limit: int | str | None = None,
    timeout: float | str | timedelta | None = None,
    strict: bool | None = None,
    early_checks: bool | None = None,
) -> None:
    """Starts symmem on a device. Optional: the first use does it, with the environment's settings.

    Args:
        device: torch's default device if ``None``.
        heap_limit: the most that this rank may reserve, in bytes or as text such as ``"4GiB"``.
            Otherwise ``SYMMEM_HEAP_LIMIT``, or the memory that the process may use.
        timeout: the seconds that a wait for a peer may last. Otherwise ``SYMMEM_TIMEOUT``, or 600.
        strict: apply the GPU's rules on the CPU too. Otherwise ``SYMMEM_STRICT``.
        early_checks: if off, the CUDA collectives of ``symmem.ops`` take no round on the host, and
            ranks whose calls differ raise later. Otherwise ``SYMMEM_EARLY_CHECKS``, or on.

    On CUDA it is collective over the world.
    """
    settings = Settings.from_arguments(heap_limit, timeout, strict, early_checks)
    context.open_heap(devices.or_default(device), settings)


def collect(device: DeviceLike = None) -> None:
    """Collective over the world: reclaims, on every rank, what all sharers had released."""
    context.collect(device, context.heaps.timeout())


def finalize() -> None:
    """Returns every mapping and descriptor; ``init`` may follow. Never required before exit.

    Collective over the world, but local after a lost peer or ``destroy_process_group``. If any rank
    has active allocations, all raise ``InUseError`` and nothing changes.
    """
    context.finalize()


def get_backend(device: DeviceLike) -> str | None:
    """``"HOST"``, ``"NVSHMEM"``, or ``None`` where no back end can run. Never raises."""
    try:
        kind = devices.or_default(device).type
    except (SymmemError, TypeError):
        return None
    if kind == "cpu":
        return "HOST"
    return "NVSHMEM" if is_nvshmem_available() else None


def is_nvshmem_available() -> bool:
    """Whether the NVSHMEM back end can run here. Never raises, and never communicates."""
    return libraries.problem() is None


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
    _C.set_signal_pad_size(arguments.extent(size, "size"))
