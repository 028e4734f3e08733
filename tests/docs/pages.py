"""The manual's pages, and the fenced blocks in them."""

import re
from dataclasses import dataclass

from tests.support import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    #: Whether only blank lines lie between it and the block before.
    follows_a_block: bool


def blocks_of(page):
    text = page.read_text()
    blocks, end = [], 0
    for fence in FENCE.finditer(text):
        line = text.count("\n", 0, fence.start()) + 1
        adjacent = bool(blocks) and text[end : fence.start()].isspace()
        blocks.append(Block(fence[1], fence[2], line, adjacent))
        end = fence.end()
    # A fence in another form, such as one with a title or in a quotation, would never be run.
    assert len(re.findall(r"`{3,}|~{3,}", text)) == 2 * len(blocks), f"{page} has an odd fence"
    return blocks


def for_any_rank(text):
    """Both ranks have the same fault, and a report names whichever it comes to first."""
    return re.sub(r"(by|of) rank \d", r"\1 a rank", text)


def lines_not_in(output, shown, folder):
    """The lines that the manual shows, but that a run in `folder` did not give."""
    output = for_any_rank(output.replace(f"{folder}/", ""))
    return [line for line in for_any_rank(shown).splitlines() if line not in output]
