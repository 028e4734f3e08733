# The journals in which the diagnostics record each buffer's life.
from collections.abc import Sequence
from typing import final

from . import Heap

@final
class Moment:
    nanoseconds: int
    step: int

@final
class Lifetime:
    id: int
    nbytes: int
    device: str
    born: Moment
    used: Moment
    released: Moment | None
    site: str
    dtype: str
    shape: list[int]
    phase: str
    stack: str
    persistent: bool
    use_site: str | None
    use_operation: str | None

@final
class Summary:
    now: Moment
    peak: Moment
    peak_active: int
    peak_reserved: int
    dropped: int
    def lives(self) -> list[Lifetime]: ...
    def levels(self) -> list[tuple[int, int, int, int]]: ...

@final
class Watch:
    def __init__(self, capacity: int, /) -> None: ...
    def seed(self, heap: Heap, /) -> None: ...
    def step(self, used: Sequence[int], operation: str, /) -> None: ...
    def begin(
        self, id: int, nbytes: int, dtype: str, shape: Sequence[int], device: str, /
    ) -> None: ...
    def resize(self, id: int, nbytes: int, /) -> None: ...
    def end(self, id: int, /) -> None: ...
    def close(self) -> None: ...
    def summary(self) -> Summary: ...

def find_view(heap: Heap, address: int, /) -> tuple[int, int, bool] | None: ...
def set_phase(phase: str, /) -> None: ...
def want_stacks(wanted: bool, /) -> None: ...
