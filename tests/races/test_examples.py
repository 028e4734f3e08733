"""Every example passes the check, and fails it without any one of its barriers and waits."""

import gc
import re

import pytest

from symmem.testing import run_ranks
from tests.races import programs
from tests.races.support import report_of
from tests.support import ROOT

#: The lines that order ranks, apart from the last barrier before an exit.
ORDERS = re.compile(
    r"^( *)(?:(.*rendezvous\(\w+\))\.barrier|\w*h\w*\.barrier|meet|ops\.wait_until)\(.*", re.M
)


def reports_of(runs, world, **options):
    def main(rank):
        found = {}
        for key, arguments in runs.items():
            found[key] = report_of(programs.run, *arguments)
            gc.collect()
        return found

    return run_ranks(main, world, timeout=300, **options)[0]


def test_none_is_left_out():
    names = {path.stem for path in (ROOT / "examples").glob("*.py")}
    others = {programs.ALONE, programs.FOR_GPUS, programs.UNCHECKED}
    assert names == {*programs.SCRIPTS, *programs.MEASURED, *others}


@pytest.mark.slow
def test_every_example_passes():
    runs = {name: [name] for name in (*programs.MEASURED, *programs.SCRIPTS)}
    assert reports_of(runs, 2, strict=True, backend="symmem") == dict.fromkeys(runs)
    assert reports_of({"": [programs.ALONE]}, 1, backend=None) == {"": None}


@pytest.mark.slow
def test_each_barrier_and_wait_is_missed(tmp_path):
    runs = {}
    for name in programs.SCRIPTS:
        source = (ROOT / "examples" / f"{name}.py").read_text()
        for found in ORDERS.finditer(source):
            line = source.count("\n", 0, found.start()) + 1
            without = (
                source[: found.start()] + found[1] + (found[2] or "pass") + source[found.end() :]
            )
            # The data may now be wrong. A rank that stopped for that would hang the others.
            without = re.sub(r"assert torch\.equal|torch\.testing\.assert_close", "print", without)
            (path := tmp_path / f"{name}_{line}.py").write_text(without)
            runs[f"{name}.py:{line}"] = name, str(path)
    assert len(runs) == 10
    found = reports_of(runs, 3, strict=True)
    assert [line for line, report in found.items() if report is None] == []
