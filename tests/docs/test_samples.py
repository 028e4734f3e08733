"""Every complete Python sample in the manual runs, and gives the output that is shown."""

import pytest

from .pages import PAGES, TUTORIAL, blocks_of
from .samples import check, samples_of

pytest_plugins = ["pytester"]


def marks_of(sample):
    if "torch.compile" in sample.code:
        return [pytest.mark.slow, pytest.mark.with_dynamo]
    # Dynamo imports Triton, which a kernel's sample must do only once TRITON_INTERPRET is set.
    return [] if "import triton" in sample.code else [pytest.mark.with_dynamo]


SAMPLES = [
    pytest.param(each, id=each.place, marks=marks_of(each))
    for page in PAGES
    if page != TUTORIAL  # Its blocks build on each other, so test_tutorial.py runs them.
    for each in samples_of(page)
]

ON_RANKS = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample(sample, pytester):
    check(sample, pytester)


def test_no_block_escapes_by_its_language():
    """A sample that is marked `py`, or not marked at all, would never be run."""
    languages = {block.language for page in PAGES for block in blocks_of(page)}
    assert languages <= {"python", "text", "console", "sh", "diff", "dockerfile"}


@pytest.mark.parametrize(
    "block",
    ['```python title="a.py"\nx\n```\n', "~~~python\nx\n~~~\n", "> ```python\n> x\n> ```\n"],
    ids=["titled", "tildes", "quoted"],
)
def test_no_block_escapes_by_its_fence(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(block)
    with pytest.raises(AssertionError, match="odd fence"):
        blocks_of(page)


@pytest.mark.parametrize(
    ("code", "shown", "complaint"),
    [
        ("import symmem\nsymmem.emty(1)", "", "no attribute 'emty'"),
        (f"{ON_RANKS}assert dist.get_rank() == 0", "", "AssertionError"),
        ("def test_it():\n    assert False", "", "the test at page.md:6 failed"),
        ("import pytest\ndef test_it():\n    pytest.skip()", "", "the test at page.md:6 failed"),
        ("print('one')", "two", r"did not give \['two'\]"),
        ("print('LeakError: 1')", "LeakError: 1", "page.md:6"),
    ],
    ids=["misspelt", "on_one_rank", "failing_test", "skipped", "other_output", "error_not_raised"],
)
def test_a_planted_fault_is_caught(code, shown, complaint, pytester):
    page = pytester.path / "page.md"
    fragment = "```python\n# Fragment: it has no model.\nmodel.train()\n```\n"
    output = f"\n```text\n{shown}\n```\n" if shown else ""
    page.write_text(f"{fragment}\n```python\n{code}\n```\n{output}")
    (sample,) = samples_of(page)
    with pytest.raises(AssertionError, match=complaint):
        check(sample, pytester)
