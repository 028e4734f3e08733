"""NVSHMEM's own settings, where symmem must know them in order to stay within its limits."""

import os
import re
from dataclasses import dataclass

from ..._base.errors import InvalidArgumentError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])\w*)?\s*", re.IGNORECASE)
_TEAMS = "NVSHMEM_MAX_TEAMS"

# Before this release the default is 32 teams, which the world alone nearly uses up.
_ROOMY_RELEASE = (3, 9, 0)
_TEAMS_ASKED_FOR = 128


@dataclass(frozen=True)
class Options:
    granule: int
    ceiling: int
    #: The size of the heap, if it does not grow.
    fixed_size: int | None
    teams: int

    @staticmethod
    def from_environment(release: tuple[int, int, int]) -> "Options":
        roomy = release >= _ROOMY_RELEASE
        switch = os.environ.get("NVSHMEM_DISABLE_CUDA_VMM", "0")
        fixed = switch[:1] not in ("0", "n", "N", "f", "F")
        return Options(
            max(_size("NVSHMEM_CUMEM_GRANULARITY", 512 << 20), 2 << 20),
            _size("NVSHMEM_MAX_MEMORY_PER_GPU", (256 if roomy else 128) << 30),
            _size("NVSHMEM_SYMMETRIC_SIZE", 1 << 30) if fixed else None,
            _size(_TEAMS, 256 if roomy else 32),
        )


def ask_for_teams(release: tuple[int, int, int]) -> None:
    """Only has an effect before NVSHMEM's first bootstrap in the process."""
    if release < _ROOMY_RELEASE:
        os.environ.setdefault(_TEAMS, str(_TEAMS_ASKED_FOR))


def _size(name: str, default: int) -> int:
    """As NVSHMEM reads one: every suffix is a power of 1,024."""
    if (text := os.environ.get(name)) is None:
        return default
    parsed = _SIZE.fullmatch(text)
    if parsed:
        size = int(float(parsed[1]) * 1024 ** " kmgt".index((parsed[2] or " ").lower()))
        if 0 < size < 1 << 62:
            return size
    raise InvalidArgumentError(f"{name} is {text!r}; NVSHMEM takes a number such as 64 or 512M")
