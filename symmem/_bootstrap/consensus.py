"""Makes a failure on one rank raise on all ranks, in the Python parts of a collective call."""

from collections.abc import Callable
from typing import NoReturn

from .._base import _C
from .._base.errors import SymmemError
from . import descriptors

Step = Callable[[], bytes | None]


def refuse(group: _C.Group, name: str, error: Exception, timeout: float) -> NoReturn:
    """Takes this rank's place in the collective ``name``, so that all ranks raise."""
    try:
        group.refuse(name, error, timeout)
    except (SymmemError, TypeError) as agreed:
        raise agreed.with_traceback(None) from None


def gather(group: _C.Group, name: str, step: Step, timeout: float) -> list[bytes]:
    """Runs ``step`` and returns every rank's result; if it fails anywhere, all ranks raise."""
    try:
        payload = step()
    except OSError as error:
        refuse(group, name, descriptors.unavailable(error), timeout)
    except (SymmemError, TypeError) as error:
        refuse(group, name, error, timeout)
    return group.gather(name, payload or b"", timeout)
