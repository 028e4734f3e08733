"""Which device a ``device`` argument means."""

from typing import TypeAlias

import torch

from ._errors import BackendUnavailableError, InvalidArgumentError

DeviceLike: TypeAlias = torch.device | str | int | None

CPU = torch.device("cpu")


def parse(device: object) -> torch.device:
    """The device as written, which may lack an index."""
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device or a string, not {type(device).__name__}")
    try:
        if isinstance(device, int):
            return torch.device("cuda", device)
        parsed = torch.device(device.strip().lower()) if isinstance(device, str) else device
    except (RuntimeError, ValueError) as error:
        raise InvalidArgumentError(f"device {device!r} is not a device: {error}") from None
    if parsed.type not in ("cpu", "cuda"):
        raise BackendUnavailableError(f'device "{parsed}" has no back end; use "cpu" or "cuda"')
    return CPU if parsed.type == "cpu" else parsed


def for_allocating(device: object) -> torch.device:
    """One device; ``None`` is torch's default."""
    parsed = parse(torch.get_default_device() if device is None else device)
    if parsed.type == "cuda":
        raise BackendUnavailableError('device "cuda" has no back end in this build')
    return parsed


def covers(asked: torch.device | None, device: torch.device) -> bool:
    """Whether a question about ``asked`` includes ``device``; ``None`` includes all."""
    return asked is None or (asked.type == device.type and asked.index in (None, device.index))
