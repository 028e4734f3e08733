"""What cannot be emulated says so. So does any function of ``torch.cuda`` not named here."""

import contextlib
import importlib.machinery
import re
import sys
from typing import Any

import torch

from .._base import compat as base
from .._base import imports
from . import compat, patches
from .patches import Function

#: torch's own code for these is right, since it only calls what emulation has replaced.
_KEPT = re.compile(
    r"device|device_of|stream|StreamContext|init|is_initialized|is_(bf16|tf32)_supported"
    r"|get_device_(name|capability)|cudaStatus|.*Error|.*Storage"
    r"|[gs]et_rng_state(_all)?|(manual_)?seed(_all)?|initial_seed"
    r"|(reset_)?(max_)?memory_(allocated|reserved|cached)|memory_stats"
)
_CUDA_LIBRARY = re.compile(r"lib(cuda|cudart|c10_cuda|torch_cuda)\.so")
_CUDA_SOURCES = (".cu", ".cuh")


def _refuse_the_rest(package: Any, kept: re.Pattern[str]) -> None:
    for name in package.__all__:
        usual = getattr(package, name)
        is_torchs = str(getattr(usual, "__module__", "")).startswith(package.__name__)
        if is_torchs and callable(usual) and not (kept.fullmatch(name) or name.endswith("Tensor")):
            what = f"{package.__name__}.{name}"
            patches.export(package, **{name: patches.refusal(what, usual)})


def _profile(usual: Function, profile: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("use_cuda") or kwargs.get("use_device") == "cuda":
        raise patches.cannot("a profile of GPU time", "ask for ProfilerActivity.CPU alone")
    usual(profile, *args, **kwargs)


def _activities(usual: Function, profile: Any, *args: Any, **kwargs: Any) -> None:
    asked = list(kwargs.get("activities") or [torch.profiler.ProfilerActivity.CUDA])
    if torch.profiler.ProfilerActivity.CUDA in asked:
        raise patches.cannot("a profile of GPU time", "ask for ProfilerActivity.CPU alone")
    usual(profile, *args, **kwargs | {"activities": asked})


def _build_extension(usual: Function, *args: Any, **kwargs: Any) -> Any:
    given = patches.by_name(usual, args, kwargs)
    sources = given.get("sources", [])
    files = [sources] if isinstance(sources, str) else sources
    has_cuda = any(str(each).endswith(_CUDA_SOURCES) for each in files)
    if has_cuda or given.get("cuda_sources") or given.get("with_cuda"):
        raise patches.cannot(f"the compiled CUDA extension {given['name']}")
    return usual(*args, **kwargs)


def _patch_extensions() -> None:
    for name in ("load", "load_inline"):
        patches.wrap(sys.modules["torch.utils.cpp_extension"], name, _build_extension)


def _load_extension(usual: Function, loader: object, spec: Any) -> Any:
    """The error stays an ``ImportError``, so that a program can do without the extension."""
    try:
        return usual(loader, spec)
    except ImportError as error:
        if not _CUDA_LIBRARY.search(str(error)):
            raise
        why = patches.cannot(f"the compiled CUDA extension {spec.name}")
        raise ImportError(f"{why} ({error})", name=error.name, path=error.path) from None


def _load_library(usual: Function, ops: object, path: str) -> None:
    try:
        usual(ops, path)
    except OSError as error:
        if not _CUDA_LIBRARY.search(str(cause := error.__cause__ or error)):
            raise
        why = patches.cannot(f"the compiled CUDA extension {path}")
        raise OSError(f"{why} ({cause})") from None


def _install_annotations() -> None:
    """NVTX's ranges are notes for a profiler, and do nothing without one on a GPU either."""
    quiet: dict[str, Function] = {
        name: lambda *_args, **_kwargs: 0 for name in torch.cuda.nvtx.__all__
    }
    quiet["range"] = contextlib.contextmanager(lambda *_args, **_kwargs: (yield))
    patches.export(torch.cuda.nvtx, **quiet)


def install() -> None:
    _refuse_the_rest(torch.cuda, _KEPT)
    _refuse_the_rest(torch.accelerator, re.compile(rf"{_KEPT.pattern}|device_count|is_available"))
    patches.export(
        torch.accelerator, get_device_capability=patches.refusal("the accelerator's capability")
    )
    for module in ("nccl", "profiler"):
        _refuse_the_rest(base.look_up(f"torch.cuda.{module}"), re.compile(""))
    compat.replace("compile_kernel", patches.refusal("a kernel that is written in CUDA"))
    _install_annotations()
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile)
    patches.wrap(torch.profiler.profile, "__init__", _activities)
    imports.after_import("torch.utils.cpp_extension", _patch_extensions)
    patches.wrap(importlib.machinery.ExtensionFileLoader, "create_module", _load_extension)
    patches.wrap(type(torch.ops), "load_library", _load_library)
