"""NVSHMEM's own settings, where symmem must know them in order to stay within its limits."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..._base import _C
from ..._base.errors import InvalidArgumentError
from ..._base.units import format_bytes

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])\w*)?\s*", re.IGNORECASE)
_TEAMS = "NVSHMEM_MAX_TEAMS"
_NO_NCCL = "NVSHMEM_DISABLE_NCCL"
_NO_SHARING = "NVSHMEM_DISABLE_NVLS_SHARING"
_NO_VMM = "NVSHMEM_DISABLE_CUDA_VMM"
_TRANSPORT = "NVSHMEM_REMOTE_TRANSPORT"
_INTERFACE = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"

# From this release on, a team with multicast is copied 15 times as soon as it is made, and the
# default number of teams allows for that.
_COPYING_RELEASE = (3, 5, 0)
# Before this release, different teams of equal size and stride count as the same.
_MENDED_RELEASE = (3, 9, 0)

# The world alone nearly uses up the default of release 3.4, which is 32. On a machine with
# multicast, NVSHMEM reserves space for this many in any case.
_TEAMS_ASKED_FOR = 64

# NVSHMEM takes these from its heap when it starts (team_internal.cpp and proxy.cpp).
_BYTES_FOR_A_TEAM, _BYTES_FOR_A_LATER_TEAM = 4_063_232, 4_947_968
_BYTES_FOR_A_TEAM_AND_RANK = 8_200
_BYTES_FOR_THE_PROXY = 10 << 20


@dataclass(frozen=True)
class Options:
    granule: int
    ceiling: int
    #: If the heap cannot grow, this sentence gives its size and the reason. Otherwise it is empty.
    fixed: str
    teams: int
    old_teams: bool
    copies_teams: bool
    shares_multicast: bool
    barrier_radix: int
    uses_nccl: bool

    @staticmethod
    def from_environment(release: tuple[int, int, int], *, heap_can_grow: bool) -> "Options":
        mended, copying = release >= _MENDED_RELEASE, release >= _COPYING_RELEASE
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
            teams=_size(_TEAMS, 256 if mended else 128 if copying else 32),
            old_teams=not mended,
            copies_teams=copying,
            shares_multicast=not _is_on(_NO_SHARING),
            barrier_radix=_size("NVSHMEM_BARRIER_TG_DISSEM_KVAL", 2),
            uses_nccl=not _is_on(_NO_NCCL),
        )

    def own_bytes(self, ranks: int) -> int:
        """The most that NVSHMEM takes from its heap for itself."""
        each = _BYTES_FOR_A_LATER_TEAM if self.copies_teams else _BYTES_FOR_A_TEAM
        teams = max(self.teams, _TEAMS_ASKED_FOR)
        return teams * (each + ranks * _BYTES_FOR_A_TEAM_AND_RANK) + _BYTES_FOR_THE_PROXY

    def team_rules(self) -> _C.nvshmem.TeamRules:
        return _C.nvshmem.TeamRules(
            most=self.teams,
            start_is_unset=self.old_teams,
            copies_at_once=self.copies_teams,
            shares_multicast=self.shares_multicast,
            network_radix=self.barrier_radix,
        )


def defaults(release: tuple[int, int, int]) -> dict[str, str]:
    """Returns symmem's defaults for NVSHMEM's variables, which only its first bootstrap reads."""
    # NVSHMEM's NCCL communicators take memory that nobody can check for, and it exits if they fail.
    chosen = {_NO_NCCL: "1"}
    # Without a network, NVSHMEM's proxy thread spins only to serve nvshmem_global_exit.
    chosen["NVSHMEM_DISABLE_LOCAL_ONLY_PROXY"] = "1"
    if release < _COPYING_RELEASE:
        chosen[_TEAMS] = str(_TEAMS_ASKED_FOR)
    if release < _MENDED_RELEASE:
        chosen[_NO_SHARING] = "1"
    return chosen


def set_defaults(release: tuple[int, int, int]) -> None:
    for name, value in defaults(release).items():
        os.environ.setdefault(name, value)


@dataclass(frozen=True)
class Placement:
    """Says where the world's ranks are. All ranks compute the same placement."""

    one_host: bool
    #: Whether each rank is known to reach every other's GPU directly, atomics included.
    all_linked: bool
    #: Whether any two ranks use the same GPU.
    shares_cards: bool

    def defaults(self) -> dict[str, str]:
        """Returns NVSHMEM's variables for this placement, except those that the user has set."""
        chosen = {}
        if self.one_host:
            chosen[_INTERFACE] = "lo"
        # A network transport has a thread that spins.
        if self.one_host and self.all_linked and not _is_on("NVSHMEM_DISABLE_P2P"):
            chosen[_TRANSPORT] = "none"
        # Binding one GPU to a multicast object twice ends the process.
        if self.shares_cards:
            chosen["NVSHMEM_DISABLE_NVLS"] = "1"
        return {name: value for name, value in chosen.items() if name not in os.environ}


def needs_more_network(first: dict[str, str], now: dict[str, str]) -> bool:
    """Compares two ``Placement.defaults``. NVSHMEM reads its variables only at its first start."""
    return any(name in first and name not in now for name in (_INTERFACE, _TRANSPORT))


@contextlib.contextmanager
def applied(chosen: dict[str, str]) -> Iterator[None]:
    """Sets the variables that the user has not, then unsets them: a child's needs may differ."""
    added = {name: value for name, value in chosen.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _is_on(name: str) -> bool:
    """Reads a switch as NVSHMEM does."""
    return os.environ.get(name, "0")[:1] not in ("0", "n", "N", "f", "F")


def _size(name: str, default: int) -> int:
    """Reads a size as NVSHMEM does: every suffix is a power of 1,024."""
    if (text := os.environ.get(name)) is None:
        return default
    parsed = _SIZE.fullmatch(text)
    if parsed:
        size = int(float(parsed[1]) * 1024 ** " kmgt".index((parsed[2] or " ").lower()))
        if 0 < size < 1 << 62:
            return size
    raise InvalidArgumentError(f"{name} is {text!r}; NVSHMEM takes a number such as 64 or 512M")
