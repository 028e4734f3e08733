"""The kernel's own figures, so that freeing is confirmed from outside symmem."""

import contextlib
import os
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
