"""Finds NVSHMEM's host library and NVRTC, and checks that they suit the installed torch."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..._base import _C, cuda
from ..._base.errors import BackendUnavailableError

NVSHMEM = "libnvshmem_host.so.3"
DEVICE_LIBRARY = "libnvshmem_device.bc"
OLDEST_NVSHMEM = (3, 4, 5)

_NETWORK_DRIVERS = ("libibverbs.so.1", "libmlx5.so.1", "libgdrapi.so.2")
_COMPILER_STAMP = b"Cuda compilation tools, release "


@dataclass(frozen=True)
class LibraryFile:
    path: Path
    #: Which of the places that are searched had it.
    origin: str


@dataclass(frozen=True)
class Nvshmem:
    found: LibraryFile
    native: _C.nvshmem.Library

    @property
    def version(self) -> str:
        return ".".join(map(str, self.native.version))


class _SymbolInfo(ctypes.Structure):
    """``Dl_info``, which ``dladdr`` fills in."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def file_of(name: str, symbol: str, mode: int) -> Path | None:
    """The file that the dynamic loader gives for a library's bare name, found by a symbol in it."""
    try:
        function = ctypes.CDLL(name, mode)[symbol]
    except (OSError, AttributeError):
        return None
    info = _SymbolInfo()
    found = ctypes.CDLL(None).dladdr(function, ctypes.byref(info))
    return Path(os.fsdecode(info.file)) if found else None


def _symbol_in(name: str) -> str:
    return "nvshmem_my_pe" if name == NVSHMEM else "nvrtcCreateProgram"


def already_loaded(name: str) -> Path | None:
    return file_of(name, _symbol_in(name), os.RTLD_NOLOAD)


def from_system(name: str) -> Path | None:
    return file_of(name, _symbol_in(name), os.RTLD_LOCAL)


def _candidates(
    name: str, wheel_folders: list[str], home: str
) -> Iterator[tuple[Path | None, str]]:
    # Another path to the same library would be a second instance, with a heap of its own.
    yield already_loaded(name), "already loaded by torch or another library"
    for entry in sys.path:
        for folder in wheel_folders:
            yield Path(entry, "nvidia", folder, "lib", name), "an installed wheel"
    if root := os.environ.get(home, "").strip():
        for folder in ("lib", "lib64"):
            yield Path(os.path.expanduser(root), folder, name), home
    yield from_system(name), "the system"


def _search(name: str, wheel_folders: list[str], home: str) -> LibraryFile | None:
    for path, origin in _candidates(name, wheel_folders, home):
        if path and os.path.isfile(path):
            return LibraryFile(Path(os.path.abspath(path)), origin)
    return None


def find_nvshmem() -> LibraryFile:
    if found := _search(NVSHMEM, ["nvshmem"], "NVSHMEM_HOME"):
        return found
    raise BackendUnavailableError(
        f"{NVSHMEM} is not loaded, in a wheel, under NVSHMEM_HOME or on the system; "
        f"pip install nvidia-nvshmem-cu{cuda.cuda_major() or 13} provides it"
    )


def find_device_library() -> Path:
    """Finds NVSHMEM's device functions, as LLVM bitcode, by default beside the host library."""
    chosen = os.environ.get("NVSHMEM_LIB_DIR", "").strip()  # torch's own kernels read it too.
    folder = Path(os.path.expanduser(chosen)) if chosen else find_nvshmem().path.parent
    if (path := folder.absolute() / DEVICE_LIBRARY).is_file():
        return path
    raise BackendUnavailableError(
        f"{path} does not exist; set NVSHMEM_LIB_DIR to the folder that has {DEVICE_LIBRARY}"
    )


def find_nvrtc() -> LibraryFile:
    major = cuda.cuda_major()
    name = f"libnvrtc.so.{major}"
    if found := _search(name, [f"cu{major}", "cuda_nvrtc"], "CUDA_HOME"):
        return found
    wheel = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    raise BackendUnavailableError(
        f"{name}, which compiles symmem's kernels, is not loaded, in a wheel, under CUDA_HOME or "
        f"on the system; pip install {wheel} provides it"
    )


@functools.cache
def built_for(path: Path) -> int | None:
    """Finds the major version of CUDA that compiled a library, which has no call that tells it."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            at = data.find(_COMPILER_STAMP)
            stamp = b"" if at < 0 else data[at : at + 64]
    except (OSError, ValueError):
        return None
    release = re.search(rb"release (\d+)\.", stamp)
    return int(release[1]) if release else None


def load_nvshmem() -> Nvshmem:
    """Opens the library, without starting NVSHMEM."""
    found = find_nvshmem()
    wanted, actual = cuda.cuda_major(), built_for(found.path)
    if wanted and actual and wanted != actual:
        raise BackendUnavailableError(
            f"{found.path} ({found.origin}) is for CUDA {actual}, but torch is for CUDA {wanted}. "
            "NVSHMEM's two wheels overwrite each other; to mend that, run: "
            f"pip uninstall -y nvidia-nvshmem-cu{actual} && "
            f"pip install --force-reinstall --no-deps nvidia-nvshmem-cu{wanted}"
        )
    library = Nvshmem(found, _C.nvshmem.Library(os.fsencode(found.path)))
    if library.native.version < OLDEST_NVSHMEM:
        raise BackendUnavailableError(
            f"{found.path} is NVSHMEM {library.version}, but symmem needs "
            f"{'.'.join(map(str, OLDEST_NVSHMEM))} or later"
        )
    return library


def keep_network_drivers() -> None:
    """Keeps the network drivers that NVSHMEM has loaded until the process is gone.

    Releases after 3.5.1 unload them in an exit handler. Only a collective finalize stops the proxy
    thread, so in a program that simply exits, that thread would still be calling them.
    """
    for name in _NETWORK_DRIVERS:
        with contextlib.suppress(OSError):  # It is not loaded.
            ctypes.CDLL(name, os.RTLD_NOLOAD | os.RTLD_NODELETE)


def problem() -> str | None:
    """Says why the back end cannot run here. It starts nothing and never communicates."""
    if why := cuda.problem():
        return why
    try:
        _C.nvshmem.driver_version()
        load_nvshmem()
        find_nvrtc()
    except BackendUnavailableError as error:
        return str(error)
    return None
