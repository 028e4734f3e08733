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

from .pages import PAGES, TUTORIAL, blocks_of, lines_not_in

pytest_plugins = ["pytester"]

FOR_GPUS = ROOT / "examples/test_all_reduce.py"


def output_of(pytester, command, fails):
    program, *arguments = shlex.split(command)
    if program == "torchrun":
        return torchrun(int(arguments[-2]), arguments[-1])
    if program == "symmem":
        if not (pytester.path / FOR_GPUS.name).exists():
            shutil.copy(FOR_GPUS, pytester.path)
        at = arguments.index("--")
        status, output = emulate(*arguments[1:at], *python("-m", *arguments[at + 1 :]))
        assert status == fails, output
        return output
    assert program == "pytest"
    result = pytester.runpytest(*arguments)
    assert result.ret == fails
    return result.stdout.str()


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
    for block in blocks_of(TUTORIAL):
        kind, text = block.language, block.text
        if kind == "python":  # Its first line names the file that it is added to.
            path = pytester.path / text.split()[1]
            path.write_text(f"{path.read_text()}\n{text}" if path.exists() else text)
        elif kind == "diff":
            change(pytester.path, text)
        else:
            command, _, shown = text.removeprefix("$ ").partition("\n")
            output = output_of(pytester, command, fails="Error: " in shown)
            assert lines_not_in(output, shown, pytester.path) == [], output
            commands += 1
    assert commands == 7


def test_other_pages_show_only_the_tutorials_sessions():
    """Only those are run, so any other command with its output would go unchecked."""
    shown = {each.text for page in PAGES for each in blocks_of(page) if each.language == "console"}
    assert shown <= {each.text for each in blocks_of(TUTORIAL)}


def test_the_example_for_gpus_knows_nothing_of_symmem():
    assert not re.search(r"\bsymmem\b", FOR_GPUS.read_text())
