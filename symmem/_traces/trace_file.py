"""The file that ``Trace.save`` writes, as docs/trace-format.md describes it.

Every later release must read every version, so a field is never removed or given a new meaning.
Times are microseconds from the start of the recording.
"""

import contextlib
import dataclasses
import functools
import gzip
import json
import os
import types
import typing
import uuid
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from .._base.errors import InvalidArgumentError
from .._base.units import format_bytes

FORMAT = "symmem-trace"
VERSION = 1

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Header:
    rank: int
    track: str
    start_unix_us: int
    duration: float
    peak_bytes: int
    peak_at: float
    peak_reserved_bytes: int
    dropped_buffers: int
    error: str | None


@dataclasses.dataclass(frozen=True)
class Level:
    at: float
    symmetric: int
    ordinary: int
    reserved: int


@dataclasses.dataclass(frozen=True)
class Phase:
    name: str
    thread: int
    start: float
    end: float
    peak_bytes: int | None
    error: str | None


@dataclasses.dataclass(frozen=True)
class Buffer:
    id: int
    start: float
    end: float
    nbytes: int
    dtype: str
    shape: list[int]
    device: str
    site: str
    stack: list[str]
    phase: str | None
    persistent: bool
    released: bool
    last_use: str | None
    last_operation: str | None
    idle_from: float | None
    idle_steps: int
    #: Traces from earlier releases lack this field.
    holder: str | None = None


@dataclasses.dataclass(frozen=True)
class Contents:
    header: Header
    levels: list[Level]
    phases: list[Phase]
    buffers: list[Buffer]


def write(contents: Contents, path: str) -> None:
    header = {"format": FORMAT, "version": VERSION, **vars(contents.header)}

    def pieces() -> Iterator[str]:
        yield f'{{"otherData": {json.dumps(header)},\n"displayTimeUnit": "ms",\n"traceEvents": ['
        for index, event in enumerate(_events(contents)):
            event = {"pid": contents.header.rank, "tid": 0, **event}
            yield f"{',' if index else ''}\n{json.dumps(event, separators=(',', ':'))}"
        yield "\n]}\n"

    write_whole(path, pieces())


def write_whole(path: str, pieces: Iterable[str]) -> None:
    """Makes the folder if need be. A failure leaves an earlier file as it was."""
    path = os.path.expanduser(path)
    opener: Any = gzip.open if path.endswith(".gz") else open
    in_place = os.path.exists(path) and not os.path.isfile(path)  # Such as a pipe.
    target = path if in_place else os.path.realpath(path)
    draft = path if in_place else f"{target}.{uuid.uuid4().hex[:8]}.part"
    try:
        if not in_place:
            os.makedirs(os.path.dirname(target), exist_ok=True)
        with opener(draft, "wt", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(pieces)
        if not in_place:
            os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        if not in_place:
            with contextlib.suppress(OSError):
                os.unlink(draft)


def _events(contents: Contents) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {contents.header.rank}"}}
    for level in contents.levels:
        sizes = {name: size for name, size in vars(level).items() if name != "at"}
        yield {"ph": "C", "cat": "level", "name": "bytes", "ts": level.at, "args": sizes}
    for phase in contents.phases:
        yield {
            "ph": "X", "cat": "phase", "name": phase.name, "tid": phase.thread,
            "ts": phase.start, "dur": round(phase.end - phase.start, 3),
            "args": {"peak_bytes": phase.peak_bytes, "error": phase.error},
        }  # fmt: skip
    for number, buffer in enumerate(contents.buffers, 1):
        name = f"{format_bytes(buffer.nbytes)} from {os.path.basename(buffer.site)}"
        both = {"cat": "buffer", "name": name, "id2": {"local": hex(number)}}
        facts = {key: value for key, value in vars(buffer).items() if key not in ("start", "end")}
        yield {"ph": "b", **both, "ts": buffer.start, "args": facts}
        yield {"ph": "e", **both, "ts": buffer.end}


class NotATraceError(InvalidArgumentError):
    """The file is some other program's, rather than a damaged trace."""


def read(path: str) -> Contents:
    """Raises ``InvalidArgumentError`` for a file that is cut short, damaged, foreign or newer."""
    document = _load(path)
    header = document.get("otherData") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise NotATraceError(f"{path} is not a symmem trace; Trace.save() writes those")
    version = header.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InvalidArgumentError(
            f"{path} has trace format {version}, and this symmem reads up to {VERSION}; "
            "upgrade symmem"
        )
    try:
        if version != VERSION:
            raise ValueError(f"its version is {version!r:.40}")
        return _parse(header, document["traceEvents"])
    except KeyError as error:
        raise InvalidArgumentError(f"{path} is damaged: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InvalidArgumentError(f"{path} is damaged: {error}") from None


def _load(path: str) -> Any:
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        return json.loads(data, parse_float=_number)  # It knows UTF-16 and byte-order marks.
    except (EOFError, OSError, zlib.error) as error:
        raise InvalidArgumentError(f"{path} is cut short or damaged: {error}") from None
    except (ValueError, RecursionError) as error:
        if not data.strip():
            raise InvalidArgumentError(f"{path} is empty") from None
        if FORMAT.encode() in data[:1000]:
            raise InvalidArgumentError(f"{path} is cut short or damaged: {error}") from None
        raise NotATraceError(f"{path} is not a symmem trace: it is not JSON ({error})") from None


def _number(text: str) -> float:
    """Reads a whole number as an int, since other tools write 1 as 1.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _parse(header: dict[str, Any], events: list[dict[str, Any]]) -> Contents:
    contents = Contents(_checked(Header, header), [], [], [])
    if not isinstance(events, list):
        raise ValueError("traceEvents is not a list")
    edges: dict[str, dict[str, dict[str, Any]]] = {"b": {}, "e": {}}
    for event in events:
        kind = event.get("cat"), event.get("ph")
        if kind == ("level", "C"):
            contents.levels.append(_checked(Level, event["args"] | {"at": event["ts"]}))
        elif kind == ("phase", "X"):
            times = {"start": event["ts"], "end": event["ts"] + event["dur"]}
            names = {"name": event["name"], "thread": event["tid"]}
            contents.phases.append(_checked(Phase, event["args"] | times | names))
        elif kind in (("buffer", "b"), ("buffer", "e")):
            edges[event["ph"]][event["id2"]["local"]] = event
        elif event["ph"] != "M":
            raise ValueError(f"it has an event of the unknown kind {kind!r:.60}")
    if edges["b"].keys() != edges["e"].keys():
        raise ValueError("a buffer lacks its beginning or its end")
    for key, event in edges["b"].items():
        times = {"start": event["ts"], "end": edges["e"][key]["ts"]}
        contents.buffers.append(_checked(Buffer, event["args"] | times))
    contents.levels.sort(key=lambda level: level.at)
    return contents


def _checked(kind: type[T], values: dict[str, Any]) -> T:
    """Builds a dataclass, checking types. Unknown keys are ignored, and defaults may be missing."""
    fields = _fields_of(kind)  # type: ignore[arg-type]
    values = {name: getattr(kind, name) for name in fields if hasattr(kind, name)} | values
    for name, expected in fields.items():
        if not _fits(values[name], expected, signed=name == "id"):
            raise ValueError(f"a {kind.__name__.lower()}'s {name} is {values[name]!r:.40}")
    return kind(**{name: values[name] for name in fields})


_fields_of = functools.cache(typing.get_type_hints)


def _fits(value: Any, expected: Any, signed: bool = False) -> bool:
    if expected is int or expected is float:
        return type(value) in (int, expected) and bool((-(2**63) if signed else 0) <= value < 2**63)
    if isinstance(expected, types.UnionType):
        return any(_fits(value, each) for each in expected.__args__)
    if isinstance(expected, types.GenericAlias):
        return type(value) is list and all(_fits(each, expected.__args__[0]) for each in value)
    return type(value) is expected
