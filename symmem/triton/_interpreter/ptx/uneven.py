"""Marks the *uneven* values: blocks whose copies differ between the threads that hold an element.

A snippet such as an unguarded ``atom.add`` makes one. A block keeps only the first thread's copy,
which is all that Triton's own stores use. But every thread runs a later snippet with its own.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import triton.language as tl

from ..compat import Method, Value

_ATTRIBUTE = "symmem.uneven"


def _values_in(things: Iterable[Any]) -> Iterator[Value]:
    for each in things:
        if type(each) is Value:
            yield each
        elif type(each) is tl.tensor:
            yield from _values_in([each.handle])
        elif isinstance(each, tuple | list):
            yield from _values_in(each)


def is_among(things: Iterable[Any]) -> bool:
    return any(_ATTRIBUTE in each.attr for each in _values_in(things))


def mark(result: Any) -> None:
    for each in _values_in([result]):
        each.attr[_ATTRIBUTE] = True


def passing_on(usual: Method, *arguments: Any, **options: Any) -> Any:
    """What is computed from an uneven value is uneven."""
    result = usual(*arguments, **options)
    if is_among(arguments):
        mark(result)
    return result
