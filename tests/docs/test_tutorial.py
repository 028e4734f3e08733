"""Follows docs/tutorial.md: writes its files, makes its changes, and runs its commands."""

import os
import re
import shlex
import shutil
import sys

import pytest

from tests.cli.test_emulate import emulate, python
from tests.support import ROOT
from tests.support.ranks import torchrun

pytest_plugins = ["pytester"]

FOR_GPUS = ROOT / "examples/test_all_reduce.py"


def blocks_of(page):
    return re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / page).read_text())


def for_any_rank(text):
    """Both ranks have the same fault, and a report names whichever it comes to first."""
    return re.sub(r"(by|of) rank \d", r"\1 a rank", text)


def output_of(pytester, command):
    program, *arguments = shlex.split(command)
    if program == "torchrun":
        return torchrun(int(arguments[-2]), arguments[-1])
    if program == "symmem":
        if not (pytester.path / FOR_GPUS.name).exists():
            shutil.copy(FOR_GPUS, pytester.path)
        at = arguments.index("--")
        status, output = emulate(*arguments[1:at], *python("-m", *arguments[at + 1 :]))
        assert status == ("RaceError" in output), output
        return output
    return pytester.runpytest(*arguments).stdout.str()


def change(folder, diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"
    )
    (path,) = [each for each in folder.glob("*.py") if old in each.read_text()]
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_the_tutorial(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, [ROOT, *sys.path])))
    commands = 0
    for kind, text in blocks_of("docs/tutorial.md"):
        if kind == "python":  # Its first line names the file that it is added to.
            path = pytester.path / text.split()[1]
            path.write_text(f"{path.read_text()}\n{text}" if path.exists() else text)
        elif kind == "diff":
            change(pytester.path, text)
        else:
            command, *shown = for_any_rank(text).removeprefix("$ ").splitlines()
            output = for_any_rank(output_of(pytester, command).replace(f"{pytester.path}/", ""))
            assert [line for line in shown if line not in output] == [], output
            commands += 1
    assert commands == 7


def test_the_readme_quotes_the_tutorial():
    (quoted,) = [each for each in blocks_of("README.md") if each[0] == "console"]
    assert quoted in blocks_of("docs/tutorial.md")
    assert not re.search(r"\bsymmem\b", FOR_GPUS.read_text())
