"""Compiles csrc/torch against the installed torch, once, into a cache that many ranks share.

A library appears in the cache by an atomic rename and ends in its own checksum, so it is whole or
it is not used. The lock only saves work: builds that overlap in spite of it do no harm.

A build that fails leaves its error in the lock file. Processes that were running by then are taken
for the same job, and raise that error instead of compiling again, unless their compiler is another.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from .._base.cache import cache_folder
from .._base.errors import BackendUnavailableError
from .._runtime.context import Service, context

_TORCH = Path(torch.__file__).parent
_C10D = _TORCH / "include/torch/csrc/distributed/c10d"
_FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-shared", "-s", "-w"]
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LINES_OF_COMPILER_OUTPUT = 30
_COLUMNS_OF_COMPILER_OUTPUT = 400
_BYTES_FOR_A_FAILURE = 16 << 10

#: The folders of csrc/ that the libraries are made from.
SOURCE_FOLDERS = ("capi", "torch")

#: How long to wait for another process's build, which may be stopped, before starting one's own.
PATIENCE_SECONDS = 300.0

#: How long others allow a process that is getting a library.
LONGEST_SECONDS = 2 * PATIENCE_SECONDS


@dataclass(frozen=True)
class BuildTarget:
    name: str
    #: The file to compile, in csrc/torch.
    source: str
    #: The header of torch's whose classes it derives from.
    header: Path
    links: tuple[str, ...]


BRIDGE = BuildTarget("bridge", "allocator.cpp", _C10D / "symm_mem/SymmetricMemory.hpp", ())
BACKEND = BuildTarget("backend", "backend.cpp", _C10D / "Backend.hpp", ("-ltorch_python",))


class BuildTimers(Service):
    """The timers of this process, such as ``run_ranks``' deadline, that must not count a build."""

    def __init__(self) -> None:
        #: Each is called with True when a build starts, and with False when it ends.
        self.listeners: list[Callable[[bool], None]] = []

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        with contextlib.ExitStack() as restart:
            for listener in self.listeners:
                listener(True)
                restart.callback(listener, False)
            yield


def is_cached(wanted: BuildTarget) -> bool:
    return _is_whole(cache_folder() / _file_name(wanted))


def status(wanted: BuildTarget) -> str:
    """Says where the library will come from, or raises what is missing. It compiles nothing."""
    if is_cached(wanted):
        return f"cached in {cache_folder()}"
    include_folders()
    return f"{shlex.join(_compiler(wanted))} will compile it at its first use"


def cannot_load(wanted: BuildTarget, error: Exception) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"cannot load the {wanted.name}: {error}. If it was built for another system, run `symmem "
        "build-bridge --force`; if its folder is mounted noexec, set SYMMEM_CACHE_DIR"
    )


def library(wanted: BuildTarget, cache: Path | None = None, *, force: bool = False) -> Path:
    """Returns the library for this torch, and compiles it unless the cache has it."""
    path = (cache or cache_folder()).absolute() / _file_name(wanted)
    if not force and _is_whole(path):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with context.service(BuildTimers).stopped(), _build_lock(path) as lock:
            if force:
                _build(wanted, path)
            elif not _is_whole(path):
                _build_once(wanted, path, lock)
    except OSError as error:
        raise BackendUnavailableError(
            f"cannot write the {wanted.name} to its cache, {path.parent}: "
            f"{error.strerror or error}. Set SYMMEM_CACHE_DIR to a writable folder, or to one that "
            "`symmem build-bridge` has filled"
        ) from None
    return path


def sources() -> Path:
    """Finds csrc/, which a wheel has in this package, and an editable install in the checkout."""
    package = Path(__file__).resolve().parent
    for folder in (package / "csrc", package.parents[1] / "csrc"):
        if (folder / "torch/allocator.cpp").is_file():
            return folder
    raise BackendUnavailableError(f"symmem's C++ sources are missing from {package}; reinstall")


def _file_name(wanted: BuildTarget) -> str:
    """Hashes the library's inputs, but no path or compiler, so that a cache can be shipped."""
    if not wanted.header.is_file():
        raise BackendUnavailableError(
            f"the {wanted.name} needs torch's C++ headers, but {wanted.header} is missing"
        )
    # symmem emulate gives a build for the CPU a version of CUDA.
    cuda = torch.version.cuda if torch.backends.cuda.is_built() else None
    build = (torch.version.git_version, cuda, torch.version.hip, _flags())
    digest = hashlib.sha256(repr((build, sysconfig.get_config_var("SOABI"))).encode())
    ours = [file for name in SOURCE_FOLDERS for file in (sources() / name).rglob("*.[ch]*")]
    for file in [wanted.header, *sorted(ours)]:
        digest.update(file.read_bytes())
    version = re.sub(r"[^\w.+]", "_", torch.__version__)
    return f"{wanted.name}-torch{version}-{digest.hexdigest()[:16]}.so"


def _flags() -> list[str]:
    return [*_FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]


def _is_whole(path: Path) -> bool:
    """Checks a library against its checksum, since loading a truncated one would end in SIGBUS."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"symmem: {message}\n", end="", file=sys.stderr, flush=True)


def _scratch_prefix(path: Path) -> str:
    # A file system may keep each host's locks to that host, so hosts leave each other's work alone.
    return f"{path.stem}.{hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]}."


@contextlib.contextmanager
def _build_lock(path: Path) -> Iterator[BinaryIO]:
    """Locks a build. The kernel drops a killed process's lock, and the next holder clears up."""
    descriptor = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
    with open(descriptor, "r+b", buffering=0) as lock:
        if _acquire(lock.fileno()):
            for abandoned in path.parent.glob(f"{_scratch_prefix(path)}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield lock


def _acquire(lock: int) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        except OSError:  # This file system has no locks.
            return False
        else:
            return True


def _compiler(wanted: BuildTarget) -> list[str]:
    advice = (
        "Install g++ or set CXX, or run `symmem build-bridge` where there is a compiler and bring "
        f"its cache. The rest of symmem works without the {wanted.name}"
    )
    if chosen := os.environ.get("CXX", "").strip():
        with contextlib.suppress(ValueError):
            command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
            if shutil.which(command[0]):
                return command
        raise BackendUnavailableError(
            f"the {wanted.name} needs a C++20 compiler, but CXX is {chosen!r}, which is not a "
            f"program. {advice}"
        )
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    raise BackendUnavailableError(
        f"the {wanted.name} needs a C++20 compiler, but none of c++, g++ and clang++ is on PATH. "
        f"{advice}"
    )


def include_folders() -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise BackendUnavailableError(
            f"compiling needs Python's headers, but {python} has no Python.h. Install them "
            "(python3-dev or python3-devel), or bring a cache from `symmem build-bridge`"
        )
    return [_TORCH / "include", python, Path(sysconfig.get_path("platinclude"))]


def _build_once(wanted: BuildTarget, path: Path, lock: BinaryIO) -> None:
    """Builds, unless this job has already failed to with the same compiler."""
    compiler = [_with_version(word) for word in _compiler(wanted)]
    with contextlib.suppress(ValueError):  # The file is blank unless the last build failed.
        failed_at, failed_compiler, message = json.loads(lock.read())
        if failed_at > context.started_at and failed_compiler == compiler:
            raise BackendUnavailableError(message)
    # The room for an error is taken now, since the build may fail by filling the disk.
    os.pwrite(lock.fileno(), b" " * max(_BYTES_FOR_A_FAILURE, lock.tell()), 0)
    try:
        _build(wanted, path)
    except BackendUnavailableError as error:
        with contextlib.suppress(OSError):
            os.pwrite(lock.fileno(), json.dumps([time.time(), compiler, str(error)]).encode(), 0)
        raise


def _with_version(word: str) -> str:
    """Adds to a command's word the size and time of any program or file that it names."""
    with contextlib.suppress(OSError):
        file = os.stat(shutil.which(word) or word)
        return f"{word} {file.st_size} {file.st_ctime_ns}"
    return word


def _build(wanted: BuildTarget, path: Path) -> None:
    command = [
        *_compiler(wanted),
        *_flags(),
        *(f"-isystem{folder}" for folder in include_folders()),
        f"-iquote{sources()}",
        str(sources() / "torch" / wanted.source),
        # The library needs no run path, since torch has loaded these before it is loaded.
        *(f"-L{_TORCH / 'lib'}", *wanted.links, "-ltorch_cpu", "-lc10"),
    ]
    scratch = Path(tempfile.mkdtemp(prefix=_scratch_prefix(path), dir=path.parent))
    try:
        _say(f"compiling the {wanted.name} for torch {torch.__version__}, once, into {path.parent}")
        output = scratch / path.name
        command += ["-o", str(output)]
        if failure := _failure_of(command, scratch):
            raise BackendUnavailableError(
                f"the {wanted.name} did not compile against torch {torch.__version__}:\n"
                f"$ {shlex.join(command)}\n{failure}\n"
                "It needs a C++20 compiler, which CXX can name, and room in SYMMEM_CACHE_DIR. "
                "Once that is mended, run `symmem build-bridge` or start the job again"
            )
        if not output.is_file():
            raise BackendUnavailableError(f"{shlex.join(command)} succeeded, but wrote no library")
        with output.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())  # The loader ignores what follows.
            file.flush()
            os.fsync(file.fileno())
        output.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _failure_of(command: list[str], scratch: Path) -> str:
    """Runs the compiler, and returns the start of its output if it fails, or else nothing."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "TMPDIR": str(scratch)},
            errors="replace",
        )
    except OSError as error:
        raise BackendUnavailableError(f"cannot run the compiler {command[0]}: {error}") from None
    if done.returncode == 0:
        return ""
    first = done.stdout.splitlines()[:_LINES_OF_COMPILER_OUTPUT]
    lines = [line[:_COLUMNS_OF_COMPILER_OUTPUT] for line in first]
    return "\n".join([*lines, f"(exit status {done.returncode})"])
