"""The kernel's own figures, so that freeing is confirmed from outside symmem."""

import contextlib
import ctypes
import os
import re
import struct
import types
from pathlib import Path

MIB = 1 << 20


def descriptors():
    """What each of this process's descriptors refers to, by path."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[path] = os.readlink(path)
    return found


def heap_pages():
    """Bytes of real memory in all the heaps that this process has open, its peers' included.

    Unlike the machine's Shmem figure, this does not move when other tests run alongside.
    """
    heaps = [path.stat() for path, target in descriptors().items() if "symmem-heap" in target]
    return sum({heap.st_ino: heap.st_blocks * 512 for heap in heaps}.values())


def mappings():
    """How many of symmem's files this process has mapped."""
    return Path("/proc/self/maps").read_text().count("memfd:symmem")


def resident(label):
    """Bytes of real memory that this process has touched in its mappings of the files so named."""
    smaps = Path("/proc/self/smaps").read_text()
    return 1024 * sum(map(int, re.findall(rf"(?s)memfd:{label}.*?\nRss: +(\d+)", smaps)))


def address_space():
    """What counts against ``ulimit -v``."""
    return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")


def _status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def private_bytes():
    return _status_bytes("RssAnon")


def virtual_bytes():
    return _status_bytes("VmSize")


def thread_names():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # It has just ended.
            names.append(path.read_text().strip())
    return names


@contextlib.contextmanager
def peak_growth():
    """Its `nbytes` becomes the most by which this process's resident memory grew."""

    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # Or a new buffer could lie in pages that malloc has kept.
    Path("/proc/self/clear_refs").write_text("5")
    grown, before = types.SimpleNamespace(), peak()
    yield grown
    grown.nbytes = peak() - before


def forbid_reading_other_processes():
    """Makes process_vm_readv fail in this process from now on, as a container's filter can."""
    number = {"x86_64": 310, "aarch64": 270}[os.uname().machine]
    # Load the call's number; if it is that one, return EPERM; otherwise allow the call.
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0  # PR_SET_NO_NEW_PRIVS
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    assert libc.prctl(22, ctypes.c_ulong(2), described) == 0  # PR_SET_SECCOMP, a filter
