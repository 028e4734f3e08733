"""The ways in which emulation replaces torch's functions. No replacement is ever undone."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

from .._base.errors import BackendUnavailableError
from .._base.extension import PACKAGE

Function = Callable[..., Any]

#: These functions of symmem's pass a tensor's device on, so they see it as the program does.
AS_THE_PROGRAM: set[CodeType] = set()

_OURS = (f"{PACKAGE}_emulate", f"{PACKAGE}_cli")


def cannot(what: str, instead: str = "") -> BackendUnavailableError:
    advice = f"; {instead}" if instead else ""
    return BackendUnavailableError(f"symmem emulate cannot emulate {what}{advice}")


def refusal(what: str, usual: object = None) -> Any:
    """Makes a function that raises. If ``usual`` is a class, so is the result."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise cannot(what)

    return type(usual.__name__, (), {"__new__": refuse}) if isinstance(usual, type) else refuse


def caller_is_symmem() -> bool:
    """Whether symmem's own code called this function's caller. That code sees the real devices."""
    frame: Any = inspect.currentframe()
    # A frame that held itself would keep its callers' variables until the next collection.
    if (frame := frame.f_back.f_back) is None:
        return False
    file = frame.f_code.co_filename
    is_ours = file.startswith(PACKAGE) and not file.startswith(_OURS)
    return is_ours and frame.f_code not in AS_THE_PROGRAM


def by_name(function: Function, args: Any, kwargs: Any) -> dict[str, Any]:
    """Gives a call's arguments their parameters' names."""
    return dict(inspect.signature(function).bind(*args, **kwargs).arguments)


def wrap(owner: object, name: str, wrapper: Function, *, for_symmem: bool = False) -> Function:
    """``wrapper`` is given the usual function first. Unless asked, symmem's calls go past it."""
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not for_symmem and caller_is_symmem():
            return usual(*args, **kwargs)
        return wrapper(usual, *args, **kwargs)

    if inspect.ismodule(owner):  # pickle finds a function by these two.
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(replacement) if is_static else replacement)
    return replacement


def twin(function: Function) -> Function:
    """The same function for a second name of torch's. Dynamo's tables refuse to list one twice."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def export(package: Any, **replacements: object) -> None:
    """Replaces names in a package, and in each of its modules that has imported them."""
    prefix = f"{package.__name__}."
    modules = [package, *(each for name, each in sys.modules.items() if name.startswith(prefix))]
    for name, replacement in replacements.items():
        usual = getattr(package, name, replacement)
        for module in modules:
            if module is package or vars(module).get(name, module) is usual:
                setattr(module, name, replacement)


def stand_in(usual: type, make: Function) -> type:
    """Makes a class that passes for a native one, whose constructor cannot be replaced."""
    usual_meta: Any = type(usual)

    class StandIn(usual_meta):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, usual) if cls is made else cls in type(value).__mro__

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, usual) if cls is made else cls in kind.__mro__

        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is made and other is usual)

        def __hash__(cls) -> int:
            return hash(usual)

        def __getattr__(cls, name: str) -> Any:
            return getattr(usual, name)

    made: Any = None
    bases = (usual,) if usual.__flags__ & _CAN_BE_SUBCLASSED else ()
    made = StandIn(usual.__name__, bases, {"__module__": "torch", "__doc__": usual.__doc__})
    return made  # type: ignore[no-any-return]


#: CPython's ``Py_TPFLAGS_BASETYPE``.
_CAN_BE_SUBCLASSED = 1 << 10
