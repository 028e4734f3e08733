"""What the layers below the race checker ask of it, while one is open."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, TypeAlias

from torch import Tensor

Copy: TypeAlias = Literal["put", "signalled put", "get", "deferred get"]


class Checker(Protocol):
    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Calls the function, and notes what it touches and orders."""

    def kernel(self, program: Callable[[], Hashable]) -> "KernelChecker":
        """At a launch. ``program`` says which of the kernel's programs is running."""


class KernelChecker:
    """Hears what an interpreted kernel does. This one, for when no check is open, ignores it.

    Addresses are real ones. ``name`` is the function that the kernel called.
    """

    is_on = False

    def access(
        self, name: str, stores: bool, starts: Sequence[int], lengths: Sequence[int]
    ) -> None:
        """For runs of bytes in ascending order, all in one allocation or in none."""

    def atomic(
        self, name: str, words: Sequence[Sequence[int]], size: int, stores: bool, order: str
    ) -> AbstractContextManager[None]:
        """Around it. ``words`` has the ascending addresses in each allocation. ``order`` is
        ``"relaxed"``, ``"acquire"``, ``"release"`` or ``"acquire_release"``.
        """
        return contextlib.nullcontext()

    def signal(self, name: str, flag: int, *, adds: bool) -> AbstractContextManager[None]:
        """Around it."""
        return contextlib.nullcontext()

    def waited(self, name: str, word: int, size: int, condition: tuple[str, int, bool]) -> None:
        """``condition`` is a comparison's symbol, a number, and whether the word is signed."""

    def copy(self, name: str, kind: Copy, dest: int, source: int, nbytes: int) -> None: ...

    def fence(self) -> None: ...

    def quiet(self) -> None: ...

    def collective(
        self, name: str, dest: Tensor | None, source: Tensor | None, root: int
    ) -> AbstractContextManager[None]:
        """Around it. A barrier has no operands."""
        return contextlib.nullcontext()

    def end(self) -> None: ...
