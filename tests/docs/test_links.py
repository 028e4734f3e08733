"""The manual's links lead somewhere, and it names every public name."""

import re

import pytest

from tests.support import ROOT

from .pages import FENCE, PAGES

SOURCES = ("csrc", "symmem", "_symmem_launch", "_symmem_pytest", "benchmarks", "examples")


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def leads_somewhere(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", prose_of(page))
    return [link for link in links if not leads_somewhere(link, page)]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links(page):
    assert broken_links(page) == []


def test_planted_links_are_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `x`: a task\n```python\n# comment\n```\n"
        "[a](#the-x-a-task) [b](page.md#the-x-a-task) [c](gone.md) [d](#comment)"
    )
    assert broken_links(page) == ["gone.md", "#comment"]


def test_the_pages_that_sources_name_exist():
    files = [ROOT / "Makefile", ROOT / "CHANGELOG.md"]
    files += [path for folder in SOURCES for path in (ROOT / folder).rglob("*.*")]
    files = [path for path in files if path.suffix in ("", ".md", ".py", ".hpp", ".cpp")]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_has_every_public_name():
    surface = (ROOT / "tests/api/surface.txt").read_text()
    names = re.findall(r"(?m)^(?:class )?symmem[\w.]*\.(\w+)", surface)
    options = re.findall(r"--[\w-]+", surface)
    documented = set(re.findall(r"--[\w-]+|\w+", (ROOT / "docs/api.md").read_text()))
    assert {*names, *options} - documented == set()
