"""The race check. What it needs is imported only when one is opened."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._base.errors import SymmemError
from .._leaks.scope import Scope
from .._runtime.context import Service, context

if TYPE_CHECKING:
    from .._races.session import RaceSession

_TOO_EARLY = (
    "the race check began before init_process_group, so it has checked nothing; open "
    "assert_no_races once the process group exists"
)


class RaceError(AssertionError):
    """Two ranks, programs or streams touched the same bytes, with nothing to order them."""

    __module__ = "symmem.testing"


class _RaceState(Service):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.session: RaceSession | None = None

    def disown(self) -> None:
        if self.session:
            self.session.disown()


def ignored_sites() -> list[str] | None:
    """The sites that the open checks ignore, or ``None`` if no check is open."""
    session = context.service(_RaceState).session
    return None if session is None else session.ignored_sites


class RaceCheck(Scope[None]):
    def __init__(self, *, ignore: Iterable[str] = ()) -> None:
        from .._races.ignoring import checked_sites

        self._ignore = checked_sites(ignore)
        #: Once the check has closed, the pair of sites of each race that ``ignore`` passed over.
        self.ignored: list[tuple[str, str]] = []

    def open(self) -> None:
        from .._races.session import RaceSession

        self._checks = checks = context.service(_RaceState)
        with checks.lock:
            self._session = checks.session = checks.session or RaceSession()
            self.ignored = []
            self._session.enter(self._ignore, self.ignored)

    def close(self, error: BaseException | None) -> None:
        __tracebackhide__ = True
        checks, session = self._checks, self._session
        if checks is not context.service(_RaceState):
            return  # This is a forked child.
        too_early = session.world_has_grown
        with checks.lock:
            try:
                # A rank whose body has raised does not wait: its peers may be waiting for it.
                races = session.leave(waits=error is None and not too_early)
            finally:
                checks.session = None if session.is_over else session
        if error is not None:
            return
        if races:
            raise RaceError(races)
        if too_early:
            raise SymmemError(_TOO_EARLY)


def assert_no_races(*, ignore: Iterable[str] = ()) -> Scope[None]:
    """Context manager and decorator, collective over the world. Its start and end order all ranks.

    Raises ``RaceError`` on every rank if two ranks touched the same bytes of symmetric CPU memory,
    at least one writing and not both atomically, with nothing to order them. The verdict does not
    depend on which was first this time. Raises ``SymmemError`` if there were accesses that it
    cannot see, as to CUDA tensors. If the body raises, that exception passes unchanged.

    A race is passed over if either access is at a site in ``ignore``, such as ``"file.py"`` or
    ``"file.py:12"``, which is matched with the end of the path.
    """
    return RaceCheck(ignore=ignore)
