"""The base of the tools that are both a context manager and a decorator."""

import abc
import copy
import functools
import inspect
from collections.abc import Callable, Generator
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from .._base.errors import SymmemError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Scope(abc.ABC, Generic[T]):
    """Unlike ``contextlib``'s decorators, a scope never touches the body's exception, and it spans
    the run of a generator or a coroutine rather than its creation.
    """

    _is_open = False

    @abc.abstractmethod
    def open(self) -> T:
        """Assigns all the state of one run; a decorator runs it on a shallow copy."""

    @abc.abstractmethod
    def close(self, error: BaseException | None) -> None: ...

    def __enter__(self) -> T:
        if self._is_open:
            raise SymmemError("this context is open already; make another to nest them")
        result = self.open()
        self._is_open = True
        return result

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        self._is_open = False
        self.close(error)

    def __call__(self, function: F) -> F:
        if not callable(function):
            raise TypeError(f"cannot decorate {type(function).__name__}: it is not callable")
        if inspect.isasyncgenfunction(function):
            raise TypeError("cannot decorate an async generator; use a with statement inside it")
        template = copy.copy(self)
        template._is_open = False

        # The result has a name, so that a leak report can point to it.
        def decorated(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with copy.copy(template):
                return_value = function(*args, **kwargs)
            return return_value  # noqa: RET504

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with copy.copy(template):
                return_value = yield from function(*args, **kwargs)
            return return_value

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(template):
                return_value = await function(*args, **kwargs)
            return return_value  # noqa: RET504

        wrapper: Callable[..., Any] = decorated
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        return cast(F, functools.wraps(function)(wrapper))
