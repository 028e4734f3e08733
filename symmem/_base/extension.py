"""Loads ``symmem._C`` and hands it what it needs from Python. C++ imports no module."""

import contextlib
import copy
import importlib.machinery
import multiprocessing
import os
import sys

import torch

from .. import _C
from . import compat, errors

__all__ = ["PACKAGE", "_C"]

#: The folder of symmem's own code, with a trailing slash.
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Where the extension has not been built, Python imports _C/, its type stubs, as an empty package.
if getattr(_C, "__file__", None) is None:
    raise ImportError(
        f"symmem was imported from {PACKAGE}, where its extension, symmem._C, has not been built "
        f"for Python {sys.version_info.major}.{sys.version_info.minor}. If that is a clone, Python "
        "has found it before any installed copy: run from another folder, or build it in place "
        "with `pip install -e .`",
        name="symmem._C",
    )

_C.load_error_types(errors)
_C.load_torch_api(compat.dlpack_exchange_api, torch.Tensor)
# Each stand-in says that torch may be watching, which sends a call down the path through Python.
_C.load_torch_state(
    compat.or_else("count_dispatch_modes", lambda: 1),
    compat.a_mode_traces,
    compat.or_else("is_jit_tracing", lambda: True),
    compat.variable("any_dispatch_mode_is_on", True),
    compat.variable("profiler_is_on", True),
    compat.variable("dual_level", 0),
    compat.or_else("increment_version", lambda tensors: compat.increment_version(tensors)),
    compat.variable("process_groups", None),
    compat.DEFAULT_GROUP,
)
_libraries = [PACKAGE, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__]
# A deep copy's or a DataLoader batch's line is the one that asked for it.
_libraries += [copy.__file__, os.path.dirname(multiprocessing.__file__) + os.sep]
if _deprecating := sys.modules.get("typing_extensions"):  # It wraps some of torch's functions.
    _libraries.append(_deprecating.__file__ or PACKAGE)
if (_triton := importlib.machinery.PathFinder.find_spec("triton")) and _triton.origin:
    _libraries.append(os.path.dirname(_triton.origin) + os.sep)
_C.set_library_paths(
    [os.fsencode(path) for path in _libraries],
    [os.fsencode(f"{PACKAGE}_cli{os.sep}demo.py")],  # The demo's lines count as the user's.
)
