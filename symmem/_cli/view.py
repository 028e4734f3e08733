"""Turn saved traces into one self-contained HTML page.

The page shows memory over time for each rank, the phases, and the allocations by site, with
idle and unreleased buffers marked. symmem.record() makes traces, and Trace.save() writes them.
"""

import argparse
import os

from .._base.errors import InvalidArgumentError
from .._diagnostics import page, trace_file


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs="+", metavar="TRACE", help="a file from Trace.save()")
    parser.add_argument(
        "-o", "--output", default="report.html", help="the page to write (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    output = os.path.expanduser(arguments.output)
    sections = []
    for path in dict.fromkeys(arguments.traces):
        sections.append(page.Section.of(os.path.basename(path), trace_file.read(path)))
        if os.path.exists(output) and os.path.samefile(os.path.expanduser(path), output):
            raise InvalidArgumentError(f"the page would overwrite the trace {path}; change -o")
    trace_file.write_whole(output, [page.render(sections)])
    print(f"Wrote {arguments.output}")
    return 0
