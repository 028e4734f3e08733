"""Which of a script's globals serve its top level as local variables serve a function."""

import collections
import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType


class ScriptVariables:
    """The variables that the running script's top level has yet to assign when this is made."""

    def __init__(self) -> None:
        self._globals = vars(sys.modules["__main__"])
        self._names: set[str] = set()
        self._used_by_functions: set[str] = set()
        frame = inspect.currentframe()
        while frame and (
            frame.f_globals is not self._globals or frame.f_code.co_name != "<module>"
        ):
            frame = frame.f_back
        if frame:
            # A name that any function declares global is never assigned by this instruction.
            self._names = _operands(frame.f_code, "STORE_NAME") - self._globals.keys()
            for function in _functions_in(frame.f_code):
                self._used_by_functions |= _operands(function, "LOAD_GLOBAL")

    def drop(self) -> None:
        """Ends their scope. A container that functions use is a cache or a history, so it stays."""
        for name in self._names:
            is_container = isinstance(
                self._globals.get(name), list | dict | set | collections.deque
            )
            if not (is_container and name in self._used_by_functions):
                self._globals.pop(name, None)


def _operands(code: CodeType, instruction: str) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == instruction}


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if not inner.co_name.startswith("<"):  # A comprehension is part of the top level.
                yield inner
            yield from _functions_in(inner)
