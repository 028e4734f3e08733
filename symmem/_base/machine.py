"""What the kernel says about this machine."""

import contextlib
import os
from pathlib import Path


def host_identity() -> str:
    """Returns a string that is equal for two processes exactly if they can share memory.

    That takes one running kernel, and one network namespace for the socket that carries the
    descriptors. Host names and ``LOCAL_WORLD_SIZE`` say neither.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def usable_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), process: Path = Path("/proc/self")
) -> int:
    """The machine's memory, or the tightest limit of the process's control groups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memberships: list[str] = []
    with contextlib.suppress(OSError):
        memberships = (process / "cgroup").read_text().splitlines()
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            root, file = cgroups, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = cgroups / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int((root / level / file).read_text()))
    return min(limits)


def available_memory() -> int:
    """The kernel's estimate of what this machine can give without swapping, in bytes."""
    return _memory_info("MemAvailable")


def shared_memory_in_use() -> int:
    """The kernel's own count of shared memory on this machine, in bytes."""
    return _memory_info("Shmem")


def _memory_info(name: str) -> int:
    for line in Path("/proc/meminfo").read_text().splitlines():
        if line.startswith(f"{name}:"):
            return int(line.split()[1]) * 1024
    raise OSError(f"/proc/meminfo has no {name} line")
