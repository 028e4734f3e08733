"""Turn saved traces into one self-contained HTML page.

The page shows memory over time for each rank, the phases, the holders of unreleased memory, and
the allocations by site, yours first. symmem.record() makes traces, and Trace.save() writes them.
"""

import argparse
import collections
import dataclasses
import os
import sys
from collections.abc import Iterator

from .._base.errors import InvalidArgumentError
from .._traces import page, trace_file


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces", nargs="+", metavar="TRACE", help="a file from Trace.save(), or a folder of them"
    )
    parser.add_argument(
        "-o", "--output", default="report.html", help="the page to write (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    output = os.path.expanduser(arguments.output)
    if os.path.isdir(output) or output.endswith(os.sep):
        raise InvalidArgumentError(f"-o is {arguments.output}, a folder; name the page's file")
    sections, paths = {}, {}
    for given in arguments.traces:
        for path, contents in _traces_at(given):
            file = os.path.realpath(os.path.expanduser(path))
            if os.path.exists(output) and os.path.samefile(file, output):
                raise InvalidArgumentError(f"the page would overwrite the trace {path}; change -o")
            sections[file] = page.Section.of(os.path.basename(path), contents)
            paths[file] = path
    names = collections.Counter(each.name for each in sections.values())
    told_apart = (
        dataclasses.replace(each, name=paths[file]) if names[each.name] > 1 else each
        for file, each in sections.items()
    )
    trace_file.write_whole(output, [page.render(told_apart)])
    print(f"Wrote {arguments.output}")
    return 0


def _traces_at(given: str) -> Iterator[tuple[str, trace_file.Contents]]:
    """A folder may hold other files too, but a trace in it that is damaged is an error."""
    if not os.path.isdir(folder := os.path.expanduser(given)):
        yield given, trace_file.read(given)
        return
    found = False
    for name in sorted(os.listdir(folder)):
        is_json = name.lower().endswith((".json", ".json.gz")) and not name.startswith(".")
        if is_json and not os.path.isdir(os.path.join(folder, name)):
            path = os.path.join(given, name)
            try:
                yield path, trace_file.read(path)
                found = True
            except trace_file.NotATraceError:
                print(f"Skipped {path}, which is not a symmem trace", file=sys.stderr)
    if not found:
        raise InvalidArgumentError(
            f"the folder {given} has no symmem trace named *.json or *.json.gz; "
            "folders inside it are not searched"
        )
