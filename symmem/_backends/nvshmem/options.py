"""NVSHMEM's own settings, where symmem must know them in order to stay within its limits."""

import os
import re
from dataclasses import dataclass

from ..._base import _C
from ..._base.errors import InvalidArgumentError
from ..._base.units import format_bytes

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])\w*)?\s*", re.IGNORECASE)
_TEAMS = "NVSHMEM_MAX_TEAMS"
_NO_NCCL = "NVSHMEM_DISABLE_NCCL"
_NO_SHARING = "NVSHMEM_DISABLE_NVLS_SHARING"
_NO_VMM = "NVSHMEM_DISABLE_CUDA_VMM"

# Before this release the default is 32 teams, which the world alone nearly uses up, and different
# teams of equal size and stride count as the same.
_MENDED_RELEASE = (3, 9, 0)
_TEAMS_ASKED_FOR = 128


@dataclass(frozen=True)
class Options:
    granule: int
    ceiling: int
    #: If the heap does not grow: its size and the reason, in words.
    fixed: str
    teams: int
    old_teams: bool
    shares_multicast: bool
    barrier_radix: int
    uses_nccl: bool

    @staticmethod
    def from_environment(release: tuple[int, int, int], *, heap_can_grow: bool) -> "Options":
        mended = release >= _MENDED_RELEASE
        fixed = ""
        if _is_on(_NO_VMM) or not heap_can_grow:
            size = format_bytes(_size("NVSHMEM_SYMMETRIC_SIZE", 1 << 30))
            why = (
                f"{_NO_VMM} is set" if heap_can_grow else "this GPU has no GPUDirect RDMA with VMM"
            )
            fixed = f"It is fixed at {size}, since {why}; NVSHMEM_SYMMETRIC_SIZE sets that size"
        return Options(
            granule=max(_size("NVSHMEM_CUMEM_GRANULARITY", 512 << 20), 2 << 20),
            ceiling=_size("NVSHMEM_MAX_MEMORY_PER_GPU", (256 if mended else 128) << 30),
            fixed=fixed,
            teams=_size(_TEAMS, 256 if mended else 32),
            old_teams=not mended,
            shares_multicast=not _is_on(_NO_SHARING),
            barrier_radix=_size("NVSHMEM_BARRIER_TG_DISSEM_KVAL", 2),
            uses_nccl=not _is_on(_NO_NCCL),
        )

    def team_rules(self) -> _C.nvshmem.TeamRules:
        return _C.nvshmem.TeamRules(
            most=self.teams,
            start_is_unset=self.old_teams,
            shares_multicast=self.shares_multicast,
            network_radix=self.barrier_radix,
        )


def set_defaults(release: tuple[int, int, int]) -> None:
    """Only has an effect before NVSHMEM's first bootstrap in the process."""
    # Its NCCL communicators take memory that nobody can check for, and it exits if they fail.
    os.environ.setdefault(_NO_NCCL, "1")
    if release < _MENDED_RELEASE:
        os.environ.setdefault(_TEAMS, str(_TEAMS_ASKED_FOR))
        os.environ.setdefault(_NO_SHARING, "1")


def _is_on(name: str) -> bool:
    """As NVSHMEM reads a switch."""
    return os.environ.get(name, "0")[:1] not in ("0", "n", "N", "f", "F")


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
