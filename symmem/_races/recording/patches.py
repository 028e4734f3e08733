"""Wraps functions of other libraries while a check is open, and only then."""

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

from ..._base import compat

_INHERITED = object()
#: CPython's ``Py_TPFLAGS_IMMUTABLETYPE``.
_IS_IMMUTABLE = 1 << 8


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
        _put(owner, name, method)

    def undo(self) -> None:
        """A wrapper that has since been put around ours stays, and ours passes its calls on."""
        while self._replaced:
            (owner, name), (usual, ours) = self._replaced.popitem()
            if vars(owner).get(name) is ours:
                _put(owner, name, usual)


def _put(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IS_IMMUTABLE:
        _put_in_native_class(owner, name, value)
    elif value is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _put_in_native_class(owner: type, name: str, value: object) -> None:
    """Edits the class's dictionary as an extension would. That reaches no slot, as of ``__call__``.

    The caller keeps the old value alive, since the interpreter's caches only borrow it.
    """
    (members,) = gc.get_referents(vars(owner))
    if value is _INHERITED:
        del members[name]
    else:
        members[name] = value
    ctypes.pythonapi["PyType_Modified"](ctypes.py_object(owner))
