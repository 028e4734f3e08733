"""Loads the c10d backend that is compiled for the installed torch, if every rank can."""

import contextlib
import importlib.util
import warnings
from types import ModuleType
from typing import Any

from ..._base import _C
from ..._base.errors import BackendUnavailableError
from ..._bootstrap.bootstrap import SET_UP
from .. import build
from . import lazy_views
from .communicator import NAME, Communicator
from .gpu import GpuGroup, Recipe

_loaded: dict[build.Library, ModuleType | str] = {}


def backend_over(communicator: Communicator) -> Any | None:
    """Collective. ``None`` on all ranks, with a warning, if any of them cannot have it."""
    module = _load_together(communicator, build.BACKEND)
    if isinstance(module, str):
        _warn(module)
        return None
    lazy_views.register()
    return module.create(communicator)


def gpu_backend_over(
    communicator: Communicator, options: Any, nccl_options: object, *, serves_cpu: bool
) -> Any:
    """Collective. It has no adapter to fall back on."""
    modules = []
    for library in (build.BACKEND, build.GPU_BACKEND):
        if isinstance(module := _load_together(communicator, library), str):
            raise BackendUnavailableError(
                f'"cuda:{NAME}" needs the native backend, and "cuda:nccl" does not: {module}'
            )
        modules.append(module)
    lazy_views.register()
    recipe = Recipe(modules[0].create, serves_cpu, nccl_options)
    return modules[1].create(GpuGroup(communicator, options.store, options.group_id, recipe))


def _load_together(communicator: Communicator, library: build.Library) -> ModuleType | str:
    """The module; or on all ranks, why one of them has none."""
    group, timeout = communicator.group(), communicator.native.timeout
    if any(group.gather(SET_UP, b"!" * _must_build(library), timeout)):
        timeout += build.LONGEST_SECONDS
    if library not in _loaded:
        _loaded[library] = _load(library)
    module = _loaded[library]
    own = module.encode(errors="replace") if isinstance(module, str) else b""
    # A round's record is small, and a compiler's complaints are not.
    problems = group.gather(SET_UP, own[:300], timeout)
    if own or not any(problems):
        return module
    rank = next(rank for rank, problem in enumerate(problems) if problem)
    return f"on rank {rank}, {problems[rank].decode(errors='replace')}"


def _must_build(library: build.Library) -> bool:
    with contextlib.suppress(BackendUnavailableError):
        return not (library in _loaded or build.is_cached(library))
    return False


def _load(library: build.Library) -> ModuleType | str:
    """The module, or why there is none."""
    try:
        spec = importlib.util.spec_from_file_location(
            f"symmem_{library.name}", build.library(library)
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
    more = [_C.engine.GPU_TABLE] if library is build.GPU_BACKEND else []
    if not module.attach(_C.engine.TABLE, *more):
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
