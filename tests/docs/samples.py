"""Finds a page's Python samples and runs them. docs/architecture.md states the conventions."""

import os
import re
import runpy
import traceback
from dataclasses import dataclass
from itertools import zip_longest

from symmem._emulate import activate
from symmem.testing import run_ranks

from .pages import blocks_of, lines_not_in


@dataclass(frozen=True)
class Sample:
    place: str
    code: str
    #: What the page shows as its output, which may be nothing.
    shown: str


def samples_of(page):
    blocks = blocks_of(page)
    for block, after in zip_longest(blocks, blocks[1:]):
        if block.language == "python" and not block.text.startswith("# Fragment: "):
            has_output = after and after.follows_a_block and after.language == "text"
            yield Sample(f"{page.name}:{block.line}", block.text, after.text if has_output else "")


def check(sample, pytester):
    """Fails unless the sample runs to its end, or raises the error that the page shows."""
    named = re.match(r"# (\w+\.py)\b", sample.code)
    path = pytester.path / (named[1] if named else "sample.py")
    path.write_text(sample.code)
    if re.search(r"(?m)^def test_", sample.code):
        result = pytester.runpytest(path)
        all_passed = result.ret == 0 and set(result.parseoutcomes()) - {"warnings"} == {"passed"}
        assert all_passed, f"the test at {sample.place} failed"
        return
    ranks = 2 if "init_process_group" in sample.code else 1
    errors = run_ranks(_run_as_script, ranks, path, backend=None, timeout=240)
    log = path.with_suffix(".log").read_text()
    shows_error = re.match(r"[\w.]+Error: ", sample.shown) is not None
    output = log + "".join(errors)
    assert [bool(error) for error in errors] == [shows_error] * ranks, f"{sample.place}\n{output}"
    missing = lines_not_in(output, sample.shown, pytester.path)
    assert not missing, f"{sample.place} did not give {missing}\n{output}"


def _run_as_script(rank, path):
    """Returns the traceback of the script's error, or an empty string."""
    log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ["TRITON_INTERPRET"] = "1"
    if '"cuda"' in path.read_text():
        activate(gpus=2, multicast=False)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except Exception:
        return traceback.format_exc()
    return ""
