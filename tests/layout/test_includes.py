"""Each folder of csrc/ includes only the layers below it."""

import re

import pytest

from tests.support import ROOT

#: From the top. Folders on one line may not include each other.
LAYERS = [
    {"bindings"},
    {"engine"},
    {"capi"},
    {"collectives", "p2p", "signals"},
    {"host", "nvshmem"},
    {"core"},
]
ALLOWED = {
    folder: {folder}.union(*LAYERS[depth + 1 :])
    for depth, line in enumerate(LAYERS)
    for folder in line
}
# These two are compiled on the user's machine, apart from the rest.
ALLOWED |= {"torch": {"torch", "capi"}, "capi": {"capi"}}

#: The folders that may include each kind of outside header.
OUTSIDE = {
    r"(torch|ATen|c10)/": {"torch"},
    r"pybind11/|Python\.h|frameobject\.h": {"bindings", "torch"},
    r"(cuda|nvshmem|nvrtc)\w*\.h": set(),
}


def violations(csrc):
    found = []
    for path in sorted(each for each in csrc.rglob("*") if each.is_file()):
        folder = path.relative_to(csrc).parts[0]
        if folder not in ALLOWED:
            found.append(f"{folder} is in no layer")
            continue
        for bracket, header in re.findall(
            r'(?m)^\s*#\s*include\s*(["<])(.+?)[">]', path.read_text()
        ):
            if bracket == '"' or (csrc / header).is_file():
                allowed = header.partition("/")[0] in ALLOWED[folder] and ".." not in header
            else:
                allowed = all(folder in OUTSIDE[kind] for kind in OUTSIDE if re.match(kind, header))
            if not allowed:
                found.append(f"{folder} includes {header}")
    return found


def test_includes_point_downward():
    assert violations(ROOT / "csrc") == []


@pytest.mark.parametrize(
    ("folder", "header"),
    [
        ("core", '"host/os.hpp"'),
        ("core", '"core/../host/os.hpp"'),
        ("host", "<nvshmem/abi.hpp>"),
        ("p2p", '"collectives/context.hpp"'),
        ("collectives", '"capi/collectives.hpp"'),
        ("torch", '"core/heap.hpp"'),
        ("signals", "<pybind11/pybind11.h>"),
        ("bindings", "<ATen/ATen.h>"),
        ("nvshmem", "<cuda.h>"),
        ("stray", "<vector>"),
    ],
)
def test_a_planted_include_is_caught(tmp_path, folder, header):
    for name, text in {"nvshmem/abi.hpp": "", f"{folder}/a.cpp": f"#include {header}"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (found,) = violations(tmp_path)
    assert found.startswith(folder)
