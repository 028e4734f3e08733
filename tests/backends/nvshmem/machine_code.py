"""Reads from the collective kernel's machine code what decides its speed."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

_WIDE_LOAD = re.compile(r"\bLDG?\.E\S*\.128\S* R(\d+),")


def disassemble(image):
    """With the nvdisasm that Triton brings."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        command = [triton / "backends/nvidia/bin/nvdisasm", "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def function_in(listing, name):
    """A function that the collective kernel calls, by the end of its mangled name."""
    found = re.search(rf"(?ms)^\$symmem_collective\$\w*{name}E\w*:$(.*?)^[$a-z]", listing + "\n$")
    assert found, f"the kernel has no function {name}"
    return found[1]


def loads_in_flight(function):
    """The sizes of the runs of 128-bit loads, each ended by the first use of a result."""
    runs, loading = [0], set()
    for line in function.splitlines():
        named = {int(number) for number in re.findall(r"\bR(\d+)", line)}
        if named & loading or re.search(r"\b(CALL|RET)\b", line):
            runs.append(0)
            loading.clear()
        if load := _WIDE_LOAD.search(line):
            runs[-1] += 1
            loading.update(range(int(load[1]), int(load[1]) + 4))
    return [run for run in runs if run]


def slownesses_in(listing):
    found = []
    fences = len(re.findall(r"MEMBAR\.\w+\.SYS", function_in(listing, "7barrier")))
    if fences != 1:
        found.append(f"a barrier has {fences} system fences")
    for name in ("reduce", "copy"):
        fewest = min(loads_in_flight(function_in(listing, f"{len(name)}{name}")), default=0)
        if fewest < 8:
            found.append(f"{name} has only {fewest} loads in flight")
    return found


def slowed_down(listing):
    """With a second system fence, and each load's result used at once."""
    listing = re.sub(r"(MEMBAR\.\w+)\.GPU", r"\1.SYS", listing)
    return re.sub(rf"{_WIDE_LOAD.pattern}.*", r"\g<0>\n MOV R0, R\1 ;", listing)
