"""Wraps functions of other libraries while a check is open, and only then."""

import functools
from collections.abc import Callable
from typing import Any

from ..._base import compat

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        #: For each wrapped method: what its owner had before, and what we put there.
        self._replaced: dict[tuple[object, str], tuple[object, object]] = {}

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` is given the usual method first. A method is wrapped only once."""
        if (owner, name) in self._replaced:
            return
        usual = getattr(owner, name)

        @functools.wraps(usual)
        def method(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if (owner, name) not in self._replaced:
                return usual(*arguments, **keywords)
            return wrapper(usual, *arguments, **keywords)

        compat.hide_from_compiler(method)
        self._replaced[owner, name] = vars(owner).get(name, _INHERITED), method
        setattr(owner, name, method)

    def undo(self) -> None:
        """A wrapper that has since been put around ours stays, and ours passes its calls on."""
        while self._replaced:
            (owner, name), (usual, ours) = self._replaced.popitem()
            if vars(owner).get(name) is not ours:
                continue
            if usual is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, usual)
