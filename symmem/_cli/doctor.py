"""Shows versions, which back ends can run here, and why the others cannot.

It starts neither back end and talks to no other process.
"""

import argparse
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator

import torch

from .. import __version__
from .._backends.nvshmem import kernel, libraries, options
from .._base import _C, cuda, machine
from .._base.settings import Settings
from .._base.units import count_of, format_bytes
from .._runtime.context import context
from .._torch import build

_VARIABLES = ("SYMMEM_", "NVSHMEM_", "CUDA_VISIBLE_DEVICES")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require",
        type=lambda text: text.strip().lower(),
        choices=["cpu", "cuda"],
        default="cpu",
        help="exit with status 1 unless this device's back end can run (default: cpu)",
    )


def run(arguments: argparse.Namespace) -> int:
    def show(label: str, text: str) -> None:
        print(f"{label:<12}{text}")

    show("symmem", f"{__version__} in {os.path.dirname(os.path.dirname(__file__))}")
    show("Python", f"{sys.version.split()[0]} on Linux {os.uname().release} {os.uname().machine}")
    built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    show("torch", f"{torch.__version__}, built {built}")
    for name, text in sorted(os.environ.items()):
        if name.startswith(_VARIABLES):
            show("setting", f"{name}={text!r}")

    usable = {}
    for device, backend, checks in [("cpu", "HOST", _host()), ("cuda", "NVSHMEM", _nvshmem())]:
        findings = [(label, *_attempt(check)) for label, check in checks]
        usable[device] = all(passed for _, passed, _ in findings)
        print(f'\n{backend} (device="{device}"): {"can" if usable[device] else "cannot"} run')
        for finding in findings:
            _show_finding(*finding)
    print('\nCompiled for this torch: the bridge, for install(), and the "symmem" backend')
    for library in (build.BRIDGE, build.BACKEND):
        _show_finding(library.name, *_attempt(functools.partial(build.status, library)))
    return 0 if usable[arguments.require] else 1


_Probes = Iterator[tuple[str, Callable[[], str]]]


def _show_finding(label: str, passed: bool, text: str) -> None:
    print(f"  {'ok' if passed else 'NO':<4}{label:<10}{text}")


def _attempt(check: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, check()
    except Exception as error:  # Whatever is broken, the report must go on.
        return False, str(error) or type(error).__name__


def _host() -> _Probes:
    def memory() -> str:
        context.peer_monitor.endpoint()
        return f"{format_bytes(machine.usable_memory())} usable, shared through memfd"

    def settings() -> str:
        Settings().or_environment()
        return "valid"

    yield "memory", memory
    yield "settings", settings


def _nvshmem() -> _Probes:
    def gpus() -> list[_C.nvshmem.DeviceFacts]:
        return [_C.nvshmem.DeviceFacts(index) for index in range(cuda.device_count())]

    def in_torch() -> str:
        if why := cuda.problem():
            raise RuntimeError(why)
        return f"sees {count_of(cuda.device_count(), 'GPU')}"

    def driver() -> str:
        version = _C.nvshmem.driver_version()
        cards = (f"{gpu.name} (sm_{gpu.capability}, {format_bytes(gpu.memory)})" for gpu in gpus())
        return "; ".join([f"CUDA {version // 1000}.{version % 1000 // 10}", *cards])

    def library() -> str:
        loaded = libraries.load_nvshmem()
        major = libraries.built_for(loaded.found.path)
        return (
            f"{loaded.version}{f' for CUDA {major}' if major else ''} "
            f"at {loaded.found.path} ({loaded.found.origin})"
        )

    def compiler() -> str:
        found = libraries.find_nvrtc()
        capabilities = [] if cuda.problem() else sorted({gpu.capability for gpu in gpus()})
        for capability in capabilities:
            kernel.cached_image(found.path, capability)
        compiled = "".join(f"; compiled the kernel for sm_{each}" for each in capabilities)
        return f"{found.path} ({found.origin}){compiled}"

    def footprint() -> str:
        release, cards = libraries.load_nvshmem().native.version, gpus()
        with options.applied(options.defaults(release)):
            chosen = options.Options.from_environment(
                release, heap_can_grow=all(gpu.heap_can_grow for gpu in cards)
            )
        own, workspace = chosen.own_bytes(len(cards)), _C.nvshmem.WORKSPACE_BYTES
        steps = math.ceil((own + workspace) / chosen.granule)
        heap = chosen.fixed or f"An idle rank's is {format_bytes(steps * chosen.granule)}"
        return (
            f"NVSHMEM keeps up to {format_bytes(own)} for itself and its {chosen.teams} teams, and "
            f"symmem {format_bytes(workspace)}. {heap}"
        )

    yield "torch", in_torch
    yield "driver", driver
    yield "library", library
    if cuda.cuda_major():
        yield "NVRTC", compiler
    if not libraries.problem():
        yield "heap", footprint
