"""Which device a ``device`` argument means."""

from typing import TypeAlias

import torch

from . import cuda
from .errors import BackendUnavailableError, InvalidArgumentError

DeviceLike: TypeAlias = torch.device | str | int | None

CPU = torch.device("cpu")


def parse(device: object) -> torch.device:
    """Returns the device as it was written, so a GPU may lack an index."""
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


def or_default(device: object) -> torch.device:
    """Acts as ``parse``, but takes ``None`` for torch's default device."""
    return parse(torch.get_default_device() if device is None else device)


def for_allocating(device: object) -> torch.device:
    """Returns a device that exists. ``None`` is torch's default, and ``"cuda"`` its current GPU."""
    parsed = or_default(device)
    if parsed.type == "cpu":
        return parsed
    if why := cuda.problem():
        raise BackendUnavailableError(
            f'device "{parsed}" cannot be used: {why}. `symmem doctor` says more. {cuda.EMULATE}'
        )
    current = cuda.current_device()
    if parsed.index is None:
        return torch.device("cuda", current)
    if not 0 <= parsed.index < cuda.device_count():
        raise InvalidArgumentError(
            f"device is {parsed}, but the last GPU is cuda:{cuda.device_count() - 1}"
        )
    return parsed


def covers(asked: torch.device | None, device: torch.device) -> bool:
    """Whether a question about ``asked`` includes ``device``; ``None`` includes all."""
    return asked is None or (asked.type == device.type and asked.index in (None, device.index))
