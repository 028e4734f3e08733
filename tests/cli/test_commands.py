import re
import subprocess
import sys
from pathlib import Path

import pytest

from symmem._cli import demo, main
from tests.support import ROOT
from tests.support.ranks import torchrun


@pytest.mark.parametrize("world", [1, 3])
def test_the_ring_example_under_torchrun(world):
    lines = torchrun(world, ROOT / "examples/ring.py").splitlines()
    assert sorted(lines) == [
        f"rank {rank} read {(rank + 1) % world * 1024}" for rank in range(world)
    ]


def test_the_demo_measures_and_names_its_planted_line(capfd):
    assert main(["demo", "--ranks", "3", "--size", "8 MiB"]) == 0
    output = capfd.readouterr().out
    assert "reads 2 in rank 1's tensor" in output
    assert "all_reduce gives 6" in output
    assert re.findall(r"active (\d)   cached (\d)", output) == [
        tuple(figures) for figures in ["10", "00", "10", "08", "10", "08", "00"]
    ]
    line = int(re.search(r"allocated at .*demo\.py:(\d+)", output)[1])
    assert "_cache.append" in Path(demo.__file__).read_text().splitlines()[line - 1]
    lines = re.search(r"a barrier after .*demo\.py:(\d+) and before .*demo\.py:(\d+)", output)
    source = Path(demo.__file__).read_text().splitlines()
    assert [source[int(each) - 1].strip() for each in lines.groups()] == [
        "peers.sum()",
        "tensor.fill_(step)",
    ]
    assert output.endswith("With that barrier, the check passes.\n")


def test_mistakes_on_the_command_line_are_one_line_errors(capsys):
    assert main(["demo", "--ranks", "0"]) == main(["demo", "--size", "big"]) == 1
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [
        "--ranks",
        "--size",
    ]


def test_python_dash_m():
    output = subprocess.check_output([sys.executable, "-m", "symmem"], text=True)
    assert "demo" in output
