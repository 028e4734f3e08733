"""Loads the c10d backend, which is compiled for the installed torch."""

import contextlib
import functools
import importlib.util
from types import ModuleType

from ..._base import _C
from ..._base.errors import BackendUnavailableError
from ..._bootstrap.bootstrap import SET_UP
from .. import build
from .communicator import Communicator

#: A round's record is small, so a compiler's output takes several.
_BYTES_PER_ROUND = 300


def load_on_all_ranks(communicator: Communicator) -> ModuleType:
    return load_together(communicator.group(), communicator.native.timeout)


def load_together(group: _C.Group, timeout: float) -> ModuleType:
    """Collective. If one rank cannot build or load the backend, all ranks raise its error."""
    if any(group.gather(SET_UP, b"!" * _must_build(), timeout)):
        timeout += build.LONGEST_SECONDS
    own = ""
    try:
        module = load()
    except BackendUnavailableError as error:
        own = str(error)
    for rank, problem in enumerate(_gather_text(group, own, timeout)):
        if problem:
            raise BackendUnavailableError(own or f"on rank {rank}, {problem}")
    return module


def _gather_text(group: _C.Group, text: str, timeout: float) -> list[str]:
    unsent, received = text.encode(errors="replace"), [b""] * group.size
    while any(pieces := group.gather(SET_UP, unsent[:_BYTES_PER_ROUND], timeout)):
        received = [start + piece for start, piece in zip(received, pieces, strict=True)]
        unsent = unsent[_BYTES_PER_ROUND:]
    return [each.decode() for each in received]


def _must_build() -> bool:
    with contextlib.suppress(BackendUnavailableError):
        return not (load.cache_info().currsize or build.is_cached(build.BACKEND))
    return False


@functools.cache
def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location("symmem_backend", build.library(build.BACKEND))
    assert spec is not None
    assert spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise build.cannot_load(build.BACKEND, error) from None
    if not module.attach(_C.engine.TABLE, _C.engine.GPU_TABLE):
        raise BackendUnavailableError("symmem._C is older or newer than its sources; reinstall")
    return module
