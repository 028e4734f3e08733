"""Puts a chain of references into the words of the code that made them."""

import collections
import contextlib
import dataclasses
import functools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from . import frames, references
from .references import ObjectKind

#: These end a path that stops at something which holds many buffers.
ITEMS, GRAPH = "[*]", ", with its autograd graph"

_MOST_HOPS = 9
#: Of a longer chain, only this many references at each end are looked at.
_REFERENCES_AT_AN_END = 60
_LONG_EXPRESSION = re.compile(r"(.{40,60}?)(?=[.\[]).{20,}([.\[].{30,})", re.DOTALL)
_MODULE_TABLES = ("._modules", "._buffers", "._parameters")
_COMPUTED_ATTRIBUTES = ("args", "__cause__", "__context__", "__defaults__", "__kwdefaults__")
_FRAMES = {
    types.GeneratorType: "gi_frame",
    types.CoroutineType: "cr_frame",
    types.AsyncGeneratorType: "ag_frame",
}


@dataclasses.dataclass
class Hop:
    """One line of a path. Attributes and items are added to its expression, if it has one."""

    before: str
    expression: str = ""
    after: str = ""
    #: How many references it stands for.
    length: int = 0

    def __str__(self) -> str:
        parts = _LONG_EXPRESSION.fullmatch(self.expression)
        expression = " ... ".join(parts.groups()) if parts else self.expression
        return self.before + expression + self.after


def local(frame: types.FrameType, name: str = "") -> Hop:
    code = frame.f_code
    return Hop("local ", name, f" of {code.co_name}() at {code.co_filename}:{frame.f_lineno}")


def global_in(variables: dict[str, Any]) -> Hop:
    name = variables.get("__name__")
    return Hop("global ", "", f" of module {name}" if type(name) is str else "")


def noun(thing: Any) -> str:
    """Names an object without ``repr``, which could be slow, fail or communicate."""
    if type(thing) is functools.partial:
        return noun(thing.func)
    if type(thing) is types.MethodType:
        return noun(thing.__func__)
    if type(thing) is types.FunctionType:
        code = thing.__code__
        return f"{thing.__qualname__} ({code.co_filename}:{code.co_firstlineno})"
    if type(thing) is types.FrameType:
        return f"a finished call of {thing.f_code.co_name}()"
    if issubclass(type(thing), type):
        return f"class {thing.__qualname__}"
    name = type(thing).__qualname__
    return f"{'an' if name[:1] in tuple('AEIOUaeiou') else 'a'} {name}"


def names_of(value: object, variables: dict[Any, Any]) -> list[str]:
    return [key for key, each in dict.copy(variables).items() if each is value and type(key) is str]


def is_namespace(held: object, holder: object) -> bool:
    """Whether ``held`` is the table of the attributes of ``holder``."""
    return type(held) is dict and (issubclass(type(holder), type) or held is _attributes_of(holder))


def spell(first: Hop, chain: Sequence[object], *, with_hooks: bool, ending: str = "") -> list[str]:
    """Returns a path's lines. ``first`` names ``chain[0]``, and each object refers to the next."""
    hops = [first]
    at = 0
    while at + 1 < len(chain):
        skipped = len(chain) - _REFERENCES_AT_AN_END - at
        if at >= _REFERENCES_AT_AN_END and skipped > 1:
            at += skipped
            in_graph = references.kind_of(type(chain[at])) is ObjectKind.NODE
            if not (in_graph and hops[-1].before.startswith(references.NEXT_NODE)):
                hops.append(_gap(skipped))
        step, length = _step(chain[at : at + 5], hops[-1], with_hooks)
        at += length
        _extend(hops, step)
        hops[-1].length += length

    last = hops[-1]
    if ending == GRAPH:
        last.after += GRAPH
    elif ending and (table := next(filter(last.expression.endswith, _MODULE_TABLES), None)):
        last.expression = f"{last.expression.removesuffix(table)}.*"
    else:
        _extend(hops, ending)
    if (excess := len(hops) - _MOST_HOPS) > 0:
        middle = slice(_MOST_HOPS // 2, _MOST_HOPS // 2 + excess + 1)
        hops[middle] = [_gap(sum(hop.length for hop in hops[middle]))]
    return [str(hop) for hop in hops]


def _gap(length: int) -> Hop:
    return Hop(f"({length:,} more references)", length=length)


def _extend(hops: list[Hop], step: Hop | str) -> None:
    if isinstance(step, str):
        if hops[-1].expression:
            hops[-1].expression += step
        elif step:
            hops.append(Hop("its ", step))
    elif step.before == "global ":
        hops[:] = [step]  # The nearest name is the one that the user knows.
    elif all(each.before.startswith(references.NEXT_NODE) for each in (step, hops[-1])):
        hops[-1].before = step.before
    else:
        hops.append(step)


def _step(chain: Sequence[Any], previous: Hop, with_hooks: bool) -> tuple[Hop | str, int]:
    """Names the first few references, and says how many. A string extends an expression."""
    holder, held = chain[:2]
    cls, beyond = type(holder), chain[2:4]
    kind = references.kind_of(cls)
    if kind in references.HAVE_HOOKS and beyond and references.is_hook_table(held):
        return Hop(f"autograd hook {noun(beyond[0])}"), 2
    for name, each in references.hidden(holder, kind, with_hooks=with_hooks):
        if each is held:
            return name if name.startswith(".") else Hop(name), 1
    if cls is types.FunctionType and beyond and (step := _through_function(chain, previous)):
        return step
    if cls is types.FrameType or any(cls is each for each in _FRAMES):
        return _through_frame(chain)
    if cls is types.TracebackType:
        return "", 1
    if type(held) is types.TracebackType and issubclass(cls, BaseException):
        return Hop(f"the traceback of {noun(holder)}"), 1

    if beyond and is_namespace(held, holder) and (names := names_of(beyond[0], held)):
        return _attribute(holder, names[0], chain[2:], 2)
    if names := names_of(held, _attributes_of(holder)) or names_of(held, dict(_members_of(holder))):
        return _attribute(holder, names[0], chain[1:], 1)
    return _item(holder, held) or Hop(noun(held)), 1


def _attribute(holder: object, name: str, rest: Sequence[Any], length: int) -> tuple[str, int]:
    in_table = issubclass(type(holder), torch.nn.Module) and f".{name}" in _MODULE_TABLES
    if in_table and len(rest) > 1 and (names := names_of(rest[1], rest[0])):
        return f".{names[0]}", length + 1
    return f".{name}", length


def _through_function(chain: Sequence[Any], previous: Hop) -> tuple[Hop, int] | None:
    function, held, inner = chain[:3]
    if held is function.__globals__ and (names := names_of(inner, held)):
        return dataclasses.replace(global_in(held), expression=names[0]), 2
    if held is not function.__closure__:
        return None
    name = function.__code__.co_freevars[[id(cell) for cell in held].index(id(inner))]
    if previous.before.endswith(noun(function)):
        return Hop("its closure variable ", name), 3
    return Hop("closure variable ", name, f" of {noun(function)}"), 3


def _through_frame(chain: Sequence[Any]) -> tuple[Hop | str, int]:
    holder, held = chain[:2]
    frame = holder if type(holder) is types.FrameType else getattr(holder, _FRAMES[type(holder)])
    if frame is None or type(held) is types.FrameType:
        return "", 1
    variables = frames.variables_of(frame)
    # The variable may be behind a cell, or in the copy that locals() makes.
    for length, value in enumerate(chain[1:3], 1):
        if names := names_of(value, variables):
            return local(frame, names[0]), length
    return Hop(f"{noun(held)} in {frame.f_code.co_name}()"), 1


def _attributes_of(holder: object) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        if type(attributes := object.__getattribute__(holder, "__dict__")) is dict:
            return attributes
    return {}


def _members_of(holder: object) -> Iterator[tuple[str, object]]:
    for cls in type(holder).__mro__:
        for name, descriptor in vars(cls).copy().items():
            if type(descriptor) is types.MemberDescriptorType or (
                type(descriptor) is types.GetSetDescriptorType and name in _COMPUTED_ATTRIBUTES
            ):
                with contextlib.suppress(Exception):
                    yield name, descriptor.__get__(holder)


def _item(holder: Any, held: object) -> Hop | str:
    cls = type(holder)
    if issubclass(cls, dict):
        for key, value in list(dict.items(holder)):
            if value is held:
                return f"[{_literal(key)}]"
            if key is held:
                return Hop("one of its keys")
    for sequence in (list, tuple, collections.deque):
        if issubclass(cls, sequence):
            for index, value in enumerate(list(sequence.__iter__(holder))):
                if value is held:
                    return f"[{index}]"
    return Hop("one of its members") if issubclass(cls, set | frozenset) else ""


def _literal(key: Any, depth: int = 2) -> str:
    if type(key) is tuple and depth:
        return f"({', '.join(_literal(each, depth - 1) for each in key[:4])})"
    if any(type(key) is plain for plain in (str, int, float, bool, torch.dtype, torch.device)):
        text = repr(key)
        return text if len(text) <= 60 else f"{text[:57]}..."
    return f"<{type(key).__name__}>"
