# The types of the extension, whose functions are defined in csrc/bindings.
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, NoReturn, TypeVar, final

import torch

from . import bridge as bridge
from . import collectives as collectives
from . import diagnostics as diagnostics
from . import engine as engine
from . import nvshmem as nvshmem
from . import one_sided as one_sided
from . import races as races

_F = TypeVar("_F", bound=Callable[..., object])

MAX_BYTES: int
MAX_DIMENSIONS: int
MAX_PROCESSES_PER_HOST: int

def load_error_types(errors: ModuleType, /) -> None: ...

@final
class Group:
    @staticmethod
    def solo(world_rank: int, /) -> Group: ...
    @staticmethod
    def over(
        rank: int,
        world_ranks: Sequence[int],
        all_gather: Callable[[bytes, float, Callable[[], bool]], list[bytes]],
        /,
    ) -> Group: ...
    rank: int
    size: int
    world_ranks: list[int]
    rounds: int
    closed: bool
    poisoned: bool
    lost_a_peer: bool
    def gather(self, name: str, payload: bytes, timeout: float, /) -> list[bytes]: ...
    def check_not_poisoned(self) -> None: ...
    def poison(self, cause: BaseException, /) -> None: ...
    def refuse(self, name: str, error: Exception, timeout: float, /) -> NoReturn: ...
    def leave(self, why: Exception, /) -> None: ...
    def close(self) -> None: ...

@final
class Stats:
    active_allocations: int
    pending_allocations: int
    active_bytes: int
    peak_active_bytes: int
    pending_bytes: int
    cached_bytes: int
    internal_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    heap_bytes: int

@final
class Snapshot:
    id: int
    state: Literal["active", "pending", "cached"]
    nbytes: int
    address: int
    leases: int
    pool: int
    holders: list[int]
    #: The line of each asynchronous call whose Work pins it.
    works: list[str]
    #: The line of each call that a living CUDA graph has captured it in.
    graphs: list[str]
    was_lent: bool
    #: The process ids of the forked children that keep it pending; 0 for one that has not run yet.
    children: list[int]
    only_children: bool
    site: str
    dtype: str
    shape: list[int]
    phase: str
    stack: str
    persistent: bool

@final
class HeapOptions:
    def __init__(self, limit: int, timeout: float, collective: bool, /) -> None: ...
    limit: int
    timeout: float
    collective: bool

@final
class Heap:
    def __init__(self, name: str, dlpack_type: int, dlpack_index: int, /) -> None: ...
    device: str
    options: HeapOptions | None
    def close(self, together: bool, /) -> None: ...
    def bound_elsewhere(self, world: Group, /) -> bool: ...
    def collect(self, world: Group, timeout: float, /) -> None: ...
    def retire_rendezvous(self, group: Group | None, /) -> None: ...
    def leave_world(self) -> None: ...
    def active_allocations(self) -> int: ...
    def stats(self) -> Stats: ...
    def snapshot(self) -> list[Snapshot]: ...
    def released_at(self, address: int, /) -> str | None: ...
    def reset_peaks(self) -> None: ...

@final
class MemPool:
    def __init__(self, heap: Heap, /) -> None: ...
    id: int
    def empty_cache(self) -> None: ...

def report_exit(status: int, /) -> None: ...
def set_default_timeout(source: Callable[[], float], /) -> None: ...
def locate(address: int, /) -> Snapshot | None: ...
def set_library_paths(libraries: Sequence[bytes], exceptions: Sequence[bytes], /) -> None: ...
def find_site() -> str | None: ...
def signal_pad_size() -> int: ...
def give_site(site: bytes, /) -> None: ...
def load_torch_state(
    dispatch_modes: object,
    a_mode_traces: object,
    is_jit_tracing: object,
    in_a_mode: tuple[dict[str, object], str],
    profiling: tuple[dict[str, object], str],
    dual_level: tuple[dict[str, object], str],
    increment_version: object,
    groups: tuple[dict[str, object], str],
    default_group: str,
    /,
) -> None: ...
def resolve_group(group: object, /) -> Group: ...
def set_group_resolver(
    resolve: Callable[[Any], Group], known: Callable[[Any], Group | None], /
) -> None: ...
def remember_world(process_group_id: int, group: Group | None, /) -> None: ...
def is_plain(*operands: object) -> bool: ...
def set_observed(observed: bool, /) -> None: ...
def unless_watched(native: _F, watched: Callable[..., object], /) -> _F: ...
def bump_version(tensor: torch.Tensor, /) -> None: ...
def set_signal_pad_size(size: int, /) -> None: ...
def enter_pool(pool: MemPool, /) -> None: ...
def leave_pool(pool: MemPool, /) -> None: ...
def set_persistent(persistent: bool, /) -> bool: ...

@final
class Peer:
    id: int
    dead: bool

@final
class Endpoint:
    id: int
    descriptors: list[int]
    def notice_deaths(self) -> None: ...
    def check_old_views(self, heap: Heap, left_out: Sequence[int], /) -> None: ...
    def revoke(self, heap: Heap, excluded: Sequence[int], staying: Sequence[int], /) -> None: ...
    def reset_ticket_lock(self) -> None: ...
    def note_finalize(self) -> None: ...
    def note_exit(self) -> None: ...
    def attach(self, id: int, heap_fd: int, liveness_pipe_fd: int, /) -> Peer: ...
    def open_heap(self, heap: Heap, options: HeapOptions, machine_bytes: int, /) -> None: ...
    def join(
        self,
        rank: int,
        world_ranks: Sequence[int],
        peers: Sequence[Peer | None],
        exchange_fd: int,
        index: int,
        charged_heap: Heap,
        /,
    ) -> Group: ...

@final
class SharedFile:
    @staticmethod
    def workspace(ranks: int, exchanges: int, /) -> SharedFile: ...
    fd: int

def load_torch_api(capsule: object, tensor_type: type, /) -> None: ...
def register_dtype(
    dtype: torch.dtype, name: str, itemsize: int, code: int, lanes: int, exact: bool, /
) -> None: ...
def allocate(
    heap: Heap, shape: Sequence[int], dtype: torch.dtype, world: Group | None, /
) -> torch.Tensor: ...
def accelerate_empty(
    general: _F,
    cpu: torch.device,
    default_dtype: Callable[[], torch.dtype],
    function_modes: Callable[[], int],
    legacy_default_device: Callable[[], str] | None,
    /,
) -> _F: ...
def set_local_cpu_heap(heap: Heap | None, /) -> None: ...

@final
class Handle:
    id: int
    rank: int
    world_size: int
    buffer_size: int
    pad_size: int
    offset: int
    site: str
    device: str
    is_valid: bool
    buffers: list[int]
    pads: list[int]
    buffers_on_device: int
    pads_on_device: int
    multicast: int
    def to_rank(self, value: object, name: str, /) -> int: ...
    def view(
        self, of_pad: bool, rank: int, shape: Sequence[int], dtype: torch.dtype, offset: int, /
    ) -> torch.Tensor: ...

def rendezvous(storage: int, offset: int, group: Group, /) -> Handle | None: ...
def handles_at(storage: int, /) -> list[Handle]: ...

@final
class Offer:
    def __init__(self, address: int, /) -> None: ...
    key: list[int]

@final
class Loan:
    def __init__(
        self, endpoint: Endpoint, owner: Peer, key: list[int], offset: int, nbytes: int, /
    ) -> None: ...

@final
class PassedOn:
    def __init__(self, address: int, nbytes: int, /) -> None: ...
    fd: int
    offset: int

@final
class PassedLoan:
    def __init__(self, fd: int, offset: int, nbytes: int, /) -> None: ...

def is_in_a_cpu_heap(address: int, /) -> bool: ...
