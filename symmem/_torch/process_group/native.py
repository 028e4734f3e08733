"""Loads the c10d backend that is compiled for the installed torch, if every rank can."""

import contextlib
import functools
import importlib.util
import warnings
from types import ModuleType
from typing import Any

from ..._base import _C
from ..._base.errors import BackendUnavailableError
from .. import build
from . import lazy_views
from .communicator import Communicator
from .connection import SET_UP


def backend_over(communicator: Communicator) -> Any | None:
    """Collective. ``None`` on all ranks, with a warning, if any of them cannot have it."""
    group, timeout = communicator.group(), communicator.native.timeout
    if any(group.gather(SET_UP, b"!" * _must_build(), timeout)):
        timeout += build.LONGEST_SECONDS
    module = _load()
    own = module.encode(errors="replace") if isinstance(module, str) else b""
    # A round's record is small, and a compiler's complaints are not.
    problems = group.gather(SET_UP, own[:300], timeout)
    if isinstance(module, str):
        _warn(module)
    elif any(problems):
        rank = next(rank for rank, problem in enumerate(problems) if problem)
        _warn(f"on rank {rank}, {problems[rank].decode(errors='replace')}")
    else:
        lazy_views.register()
        return module.create(communicator)
    return None


def _must_build() -> bool:
    with contextlib.suppress(BackendUnavailableError):
        return not (_load.cache_info().currsize or build.is_cached(build.BACKEND))
    return False


@functools.cache
def _load() -> ModuleType | str:
    """The module, or why there is none."""
    try:
        spec = importlib.util.spec_from_file_location(
            "symmem_backend", build.library(build.BACKEND)
        )
        assert spec is not None
        assert spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except BackendUnavailableError as error:
        return str(error)
    except ImportError as error:
        return (
            f"cannot load it: {error}. If it was built for another system, run `symmem "
            "build-bridge --force`; if its folder is mounted noexec, set SYMMEM_CACHE_DIR"
        )
    if not module.attach(_C.engine.TABLE):
        return "symmem._C is older or newer than its sources; reinstall"
    return module


_warned: list[str] = []


def _warn(why: str) -> None:
    if not _warned:
        _warned.append(why)
        warnings.warn(
            'the "symmem" backend runs through its Python adapter, which is slower and which '
            f"tracing and the profiler do not see. Its native form is missing: {why}",
            RuntimeWarning,
            stacklevel=1,
        )
