"""Tells what a kernel needs a strong read to see, so that the race check credits it with no more.

A loop that waits until a counter is 3 may happen to see 4, and an atomic whose result is dropped
may happen to come last. Neither is order that the kernel has earned. Only the source shows that
nothing else depends on the value, so ``comparisons`` marks the reads of which that is true. Any
other read needs what it saw.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import triton.language as tl

from ..._runtime.observers import ANY_VALUE, COMPARISONS, EITHER_WAY, Condition
from . import callees, compat

OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_SNIPPET = "inline_asm_elementwise"


class _Need(NamedTuple):
    """A ``Condition``'s comparison. With no symbol, any value does."""

    symbol: str = ""
    number: int = 0
    #: The number's type, unless it is a constant.
    dtype: Any = None
    #: It holds only if the value is a boolean, since ``~``, ``&`` or ``|`` was applied to it.
    is_of_a_boolean: bool = False
    #: The types to which the value is cast first, in turn.
    casts: tuple[Any, ...] = ()


#: Code relies on a test whether it holds or not.
_OF_A_BRANCH = _Need("==" + EITHER_WAY)


class _ThreadState(threading.local):
    #: What the read that this thread is making needs, if that is known.
    condition: Condition | None = None
    #: The name of the function that is about to begin, and what is needed of its result.
    of_call: tuple[str, _Need | None] = "", None
    #: What is needed of the running snippet's result, and that result's width.
    of_snippet: tuple[Condition | None, int] = None, 0


thread = _ThreadState()


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    """Sets that attribute of ``thread`` meanwhile."""
    outer = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, outer)


def _constant(value: Any) -> Any:
    if isinstance(value, tl.tensor) and (numbers := compat.array_of(value)).size == 1:
        return numbers.item()
    return value.value if isinstance(value, tl.constexpr) else value


# As the kernel runs, these turn the need of an expression into that of its operand. ``None`` is a
# need that is not known.


def _of_result(function: str) -> _Need | None:
    """A function takes this as it begins, so that a recursive call does not inherit it."""
    (called, need), thread.of_call = thread.of_call, ("", None)
    return need if called == function else None


def _of_a_loop(*variables: Callable[[], Any]) -> _Need:
    """A body whose ``variables`` are all numbers reaches no memory, so it relies on no read."""
    for each in variables:
        with contextlib.suppress(NameError):
            if not _is_a_number(each()):
                return _OF_A_BRANCH
    return _Need("==")


def _is_a_number(value: Any) -> bool:
    if isinstance(value, tl.tensor):
        return not value.dtype.is_ptr()
    return isinstance(value, tl.constexpr | int | float | str | None)


def _either_way(need: _Need | None) -> _Need | None:
    if not need or not need.symbol:
        return need
    return need._replace(symbol=need.symbol.removesuffix(EITHER_WAY) + EITHER_WAY)


def _compared(need: _Need | None, symbol: str, bound: Any) -> _Need | None:
    if need and not need.symbol:
        return need
    if not isinstance(number := _constant(bound), int):
        return None
    dtype = bound.dtype if isinstance(bound, tl.tensor) else None
    if need and (holds := COMPARISONS.get(need.symbol)):
        if_false, if_true = holds(0, need.number), holds(1, need.number)
        if if_false != if_true:
            return _Need(symbol if if_true else OPPOSITES[symbol], number, dtype)
    return _Need(symbol + EITHER_WAY, number, dtype)


def _of_a_boolean(need: _Need | None) -> _Need | None:
    return need and need._replace(is_of_a_boolean=True)


def _before_cast(need: _Need | None, dtype: Any) -> _Need | None:
    return need and need._replace(casts=(_constant(dtype), *need.casts))


def _of_an_extreme(need: _Need | None) -> _Need | None:
    return need if need and not need.symbol.startswith(("==", "!=")) else None


def _condition(dtype: Any, need: _Need) -> Condition | None:
    """Returns ``None`` unless the whole of a word of an integer type is compared."""
    if not need.symbol:
        return ANY_VALUE
    kinds = dtype, *need.casts
    if need.is_of_a_boolean or not all(isinstance(k, tl.dtype) and k.is_int() for k in kinds):
        return None
    if any(each.int_bitwidth < dtype.int_bitwidth for each in kinds):
        return None
    # Triton compares in the wider of the two types, and in the unsigned one if they are as wide.
    both = kinds[-1], need.dtype or kinds[-1]
    common = max(both, key=lambda each: (each.int_bitwidth, each.is_int_unsigned()))
    if not common.get_int_min_value() <= need.number <= common.get_int_max_value():
        return None
    kinds = *kinds, common
    at = max(at for at, each in enumerate(kinds) if each.int_bitwidth == dtype.int_bitwidth)
    word, *wider = {each.int_bitwidth: each for each in kinds[at:]}.values()
    if word.is_int_unsigned() or all(each.is_int_signed() for each in wider):
        return need.symbol, need.number, word.is_int_signed()
    # A negative word has become a huge number, as it would at its own width.
    is_small = common.is_int_unsigned() and need.number <= word.get_int_max_value()
    return (need.symbol, need.number, False) if is_small else None


def _needing(function: Any, name: str, find_need: Callable[[], _Need | None]) -> Any:
    """Wraps a kernel's function, or one of ``tl``'s reads, which may be imported or a method."""
    name = function.__name__ if tl.core.is_builtin(function) else name
    is_helper, need = compat.is_interpreted(function), None
    if is_helper or _reads(name):
        # A comparison in a branch that will not be taken may have a number that does not exist.
        with contextlib.suppress(Exception):
            need = find_need()
    if need is None or (not is_helper and name == "load" and not need.symbol):
        return function
    owner = getattr(function, "__self__", None)
    is_method = isinstance(owner, tl.tensor)
    if not (is_helper or is_method or callees.resolve(function) is getattr(tl, name, None)):
        return function

    def state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, object]:
        if is_helper:
            return "of_call", (function.__name__, need)
        if name == _SNIPPET:
            dtype = _constant(args[3] if args[3:] else kwargs.get("dtype"))
            return "of_snippet", (_condition(dtype, need), getattr(dtype, "primitive_bitwidth", 0))
        pointer = owner if is_method else args[0] if args else kwargs.get("pointer")
        element = getattr(getattr(pointer, "dtype", None), "element_ty", None)
        return "condition", _condition(element, need)

    def read(*args: Any, **kwargs: Any) -> Any:
        with setting(*state(args, kwargs)):
            return callees.resolve(function)(*args, **kwargs)

    return read


def _reads(name: str) -> bool:
    return name in ("load", _SNIPPET) or name.startswith("atomic_")


#: A rewritten kernel calls these by name.
GLOBALS = {
    "symmem_need": _Need,
    "symmem_needing": _needing,
    "symmem_of_result": _of_result,
    "symmem_of_a_branch": _OF_A_BRANCH,
    "symmem_of_a_loop": _of_a_loop,
    "symmem_either_way": _either_way,
    "symmem_compared": _compared,
    "symmem_of_a_boolean": _of_a_boolean,
    "symmem_before_cast": _before_cast,
    "symmem_of_an_extreme": _of_an_extreme,
}
