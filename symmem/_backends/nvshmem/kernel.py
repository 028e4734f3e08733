"""Compiles the kernels with NVRTC, which comes with torch, so that nvcc is never needed."""

import contextlib
import ctypes
import functools
import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path

from ..._base import _C
from ..._base.cache import cache_folder
from ..._base.errors import BackendUnavailableError

# The kernels use memory ordering and __nanosleep, which came with Volta.
_OLDEST_CAPABILITY = 70
# Fusing a multiplication with an addition would give other bits than the CPU's.
_OPTIONS = ("--std=c++17", "-default-device", "--fmad=false")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached_image(nvrtc: Path, capability: int) -> bytes:
    """Returns ``image`` through a cache on disk. A cache that cannot be used only costs time."""
    compiler = nvrtc.stat()
    inputs = (_C.nvshmem.kernel_sources(), _OPTIONS, compiler.st_size, compiler.st_mtime)
    name = f"kernels-sm_{capability}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError, BackendUnavailableError):
        content = (cache_folder() / name).read_bytes()
        checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    code = image(nvrtc, capability)
    with contextlib.suppress(OSError, BackendUnavailableError):
        _write_atomically(cache_folder() / name, hashlib.sha256(code).digest() + code)
    return code


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@functools.cache
def image(nvrtc: Path, capability: int) -> bytes:
    """Compiles machine code or, for a GPU newer than NVRTC, PTX for the driver to finish."""
    compiler = _Compiler(nvrtc)
    known = [each for each in compiler.capabilities() if _OLDEST_CAPABILITY <= each <= capability]
    if not known:
        raise BackendUnavailableError(
            f"the GPU (sm_{capability}) is too old for symmem's kernels, or for {nvrtc.name}"
        )
    if capability in known:
        return compiler.compile(f"sm_{capability}", "CUBIN")
    return compiler.compile(f"compute_{max(known)}", "PTX")


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


class _Compiler:
    def __init__(self, path: Path) -> None:
        # NVRTC opens its builtins by a bare name, which the loader may not find inside a wheel.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(builtins))
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BackendUnavailableError(f"cannot load {error}") from None

    def _call(self, name: str, *arguments: object) -> None:
        if result := self._library[f"nvrtc{name}"](*arguments):
            raise BackendUnavailableError(f"nvrtc{name} failed with error {result}")

    def capabilities(self) -> list[int]:
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        capabilities = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", capabilities)
        return list(capabilities)

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def compile(self, architecture: str, product: str) -> bytes:
        names, texts = zip(*_C.nvshmem.kernel_sources(), strict=True)
        text = "".join(f'#include "{name}"\n' for name in names if name.endswith(".cu"))
        options = [f"--gpu-architecture={architecture}", *_OPTIONS]
        program = ctypes.c_void_p()
        self._call(
            "CreateProgram",
            *(ctypes.byref(program), text.encode(), b"symmem.cu"),
            *(len(names), _strings(texts), _strings(names)),
        )
        try:
            self._call("CompileProgram", program, len(options), _strings(options))
            return self._read(program, product)
        except BackendUnavailableError as error:
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BackendUnavailableError(
                f"cannot compile symmem's kernels for {architecture}: {error}\n{log}"
            ) from None
        finally:
            self._call("DestroyProgram", ctypes.byref(program))
