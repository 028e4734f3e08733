# The native part of the NVSHMEM back end.
from collections.abc import Mapping
from typing import final

from . import Group, Heap, HeapOptions, Peer

WORKSPACE_BYTES: int

def kernel_sources() -> list[tuple[str, str]]: ...
def driver_version() -> int: ...
def contains(heap: Heap, address: int, /) -> bool: ...
def has_joined(storage: int, group: Group, /) -> bool: ...
def is_mapped(group: Group, timeout: float, /) -> bool: ...
def fabric_of(bus: str, /) -> str: ...
def why_no_atomics(own_bus: str, peer_bus: str, /) -> str: ...
def before_kernel(module: int, arguments: list[int], /) -> None: ...

@final
class DeviceFacts:
    def __init__(self, ordinal: int, /) -> None: ...
    name: str
    bus: str
    capability: int
    memory: int
    heap_can_grow: bool

@final
class Library:
    def __init__(self, path: bytes, /) -> None: ...
    version: tuple[int, int, int]
    status: int
    place: tuple[int, int]
    def unique_id(self) -> bytes: ...

@final
class Growth:
    def __init__(
        self, *, granule: int, ceiling: int, ranks_on_card: int, fixed: str, shared: bool
    ) -> None: ...

@final
class TeamRules:
    def __init__(
        self,
        *,
        most: int,
        start_is_unset: bool,
        copies_at_once: bool,
        shares_multicast: bool,
        network_radix: int,
    ) -> None: ...

@final
class SimulatedRanks:
    def __init__(self, ordinal: int, image: bytes, ranks: int, timeout: float, /) -> None: ...
    def launch(
        self,
        rank: int,
        name: str,
        output: int,
        input: int,
        piece: int,
        counterparts: bool,
        stream: int,
        /,
    ) -> None: ...
    def check_faults(self) -> None: ...

@final
class Session:
    def __init__(
        self, library: Library, ordinal: int, image: bytes, growth: Growth, teams: TeamRules, /
    ) -> None: ...
    maps_all: bool
    backed_bytes: int
    free_memory: int
    has_captured_collectives: bool
    def check_room(self, size: int, /) -> None: ...
    def check_faults(self) -> None: ...
    def check_usable(self) -> None: ...
    def join(self, unique_id: bytes, rank: int, ranks: int, timeout: float, /) -> None: ...
    def start(
        self, world: Group, neighbours: Mapping[int, Peer], without_atomics: Mapping[int, str], /
    ) -> None: ...
    def open_heap(
        self, heap: Heap, options: HeapOptions, world: Group, networked: bool, backend: object, /
    ) -> None: ...
    def end(self) -> None: ...
    def capturing(self, stream: int, /) -> bool: ...
    def drain(self, timeout: float, /) -> None: ...
    def drain_at_exit(self, timeout: float, /) -> None: ...
