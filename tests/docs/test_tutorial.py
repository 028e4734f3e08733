"""Follows docs/tutorial.md: writes its files, makes its changes, and runs its commands."""

import re
import shlex

import pytest

from tests.support import ROOT
from tests.support.ranks import torchrun

pytest_plugins = ["pytester"]


def output_of(pytester, command):
    program, *arguments = shlex.split(command)
    if program == "torchrun":
        return torchrun(int(arguments[-2]), arguments[-1])
    return pytester.runpytest(*arguments).stdout.str()


def change(folder, diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"
    )
    (path,) = [each for each in folder.glob("*.py") if old in each.read_text()]
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_the_tutorial(pytester):
    commands = 0
    for kind, text in re.findall(
        r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()
    ):
        if kind == "python":  # Its first line names the file that it is added to.
            path = pytester.path / text.split()[1]
            path.write_text(f"{path.read_text()}\n{text}" if path.exists() else text)
        elif kind == "diff":
            change(pytester.path, text)
        else:
            command, *shown = text.removeprefix("$ ").splitlines()
            output = output_of(pytester, command).replace(f"{pytester.path}/", "")
            assert [line for line in shown if line not in output] == [], output
            commands += 1
    assert commands == 5
