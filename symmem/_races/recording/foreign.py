"""Fails the check when the program gives ``ctypes`` an address in symmetric memory.

Nothing says what is then read or written, or when. The exception is an operand of a custom
operator, whose schema does say so.
"""

import contextlib
import ctypes
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from ..._api.tensors import storage_address
from ..._base import _C
from ..._base.extension import PACKAGE
from .patches import Patches
from .unseen import Unseen

#: These modules stand between the program and a foreign function.
_BETWEEN = __name__, Patches.__module__, "ctypes"
#: Each library, and each prototype, has a subclass of this for its functions.
_FUNCTION: Any = type(ctypes.memmove).__base__
_POINTER: Any = ctypes.POINTER(ctypes.c_char).__base__
_WORDS = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int64
#: ``from_address`` is a method of these classes' classes.
_DATA = ctypes.c_int, ctypes.Array, ctypes.Structure, ctypes.Union, _POINTER


class _Operator(threading.local):
    #: The operands of the custom operator that the thread is inside, and the addresses of theirs
    #: that it has given to ``ctypes``.
    inside: tuple[list[Tensor], list[int]] = [], []


class ForeignCode:
    def __init__(self, unseen: Unseen, patches: Patches) -> None:
        self._unseen, self._patches, self._operator = unseen, patches, _Operator()

    def open(self) -> None:
        for kind in _DATA:
            self._patches.wrap(type(kind), "from_address", self._call)
        self._watch_functions()
        self._patches.wrap(ctypes.CDLL, "__init__", self._after_new_functions)
        self._patches.wrap(ctypes, "CFUNCTYPE", self._after_new_functions)

    @contextlib.contextmanager
    def declaring(self, operands: Iterable[Tensor]) -> Iterator[list[int]]:
        """Allows addresses in these tensors meanwhile, and collects those that are used."""
        outer, used = self._operator.inside, list[int]()
        self._operator.inside = list(operands), used
        try:
            yield used
        finally:
            self._operator.inside = outer

    def note(self, address: int) -> None:
        if not (0 < address < 1 << 64 and _C.is_in_a_cpu_heap(address)):
            return
        caller = _caller_of_ctypes()
        if caller.f_code.co_filename.startswith(PACKAGE):
            return  # symmem logs its own accesses.
        operands, used = self._operator.inside
        if any(_has(each, address) for each in operands):
            used.append(address)
        else:
            self._unseen.note(
                f"ctypes was given symmetric memory, at {caller.f_code.co_filename}:"
                f"{caller.f_lineno}; use a view of the tensor, or a custom operator"
            )

    def _watch_functions(self) -> None:
        for kind in _FUNCTION.__subclasses__():
            self._patches.wrap(kind, "__call__", self._call)

    def _after_new_functions(self, usual: Callable[..., Any], *args: Any, **named: Any) -> Any:
        result = usual(*args, **named)
        self._watch_functions()
        return result

    def _call(self, usual: Callable[..., Any], *args: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        for each in args:
            if isinstance(each, int):
                self.note(each)
            elif isinstance(each, (*_WORDS, _POINTER)):
                self.note(int.from_bytes(bytes(each), sys.byteorder))
            elif isinstance(each, ctypes.Array):
                self.note(ctypes.addressof(each))
        return usual(*args, **named)


def _has(tensor: Tensor, address: int) -> bool:
    start = storage_address(tensor)
    return bool(start) and 0 <= address - start < tensor.untyped_storage().nbytes()


def _caller_of_ctypes() -> FrameType:
    frame = inspect.currentframe()
    assert frame
    while frame.f_back and frame.f_globals.get("__name__") in _BETWEEN:
        frame = frame.f_back
    return frame
