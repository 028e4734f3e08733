"""The peaks of torch's own allocator on the accelerator, for phases that nest.

torch has one pair of peaks for each device. Before they are reset for a new phase, they are folded
into every phase that is open.
"""

import contextlib

import torch


class Peaks:
    """The current device's peaks in one phase. Both stay ``None`` where torch has no figures."""

    def __init__(self) -> None:
        self.allocated: int | None = None
        self.reserved: int | None = None
        if _fold():
            with contextlib.suppress(RuntimeError):
                torch.accelerator.reset_peak_memory_stats()
        _open.append(self)

    def close(self) -> None:
        _fold()
        _open.remove(self)


_open: list[Peaks] = []


def _fold() -> bool:
    if torch.accelerator.current_accelerator() is None:
        return False
    try:
        # The figures are empty until the device is first used, and asking does not start it.
        stats = torch.accelerator.memory_stats()
    except RuntimeError:  # A device that has failed must not hide the body's error.
        return False
    if "allocated_bytes.all.peak" not in stats:
        return False
    for peaks in _open.copy():
        peaks.allocated = max(peaks.allocated or 0, stats["allocated_bytes.all.peak"])
        peaks.reserved = max(peaks.reserved or 0, stats.get("reserved_bytes.all.peak", 0))
    return True
