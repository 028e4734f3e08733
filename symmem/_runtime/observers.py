"""What watches symmem's calls: the race check, and the journals that follow the uses of tensors."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

Copy: TypeAlias = Literal["put", "signalled put", "get", "deferred get"]
#: PTX's names for strong accesses. "ld" only loads and "st" only stores. The rest update the word:
#: "red" returns nothing, "cas" and "exch" put in a given value, and "atom" is any other atomic.
Instruction: TypeAlias = Literal["ld", "st", "red", "atom", "cas", "exch"]
#: What a read waits for: a comparison such as ">=", a number, and whether the word is signed.
Condition: TypeAlias = tuple[str, int, bool]
COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ANY_VALUE: Condition = ">=", 0, False
#: This ends the comparison of a read that does not wait, but relies on the answer that it gets.
EITHER_WAY = "?"
#: The name of a wait, and which attempt of it this is. Any attempt could have been the first.
Attempt: TypeAlias = tuple[Hashable, int]
#: The starts and the lengths of runs of bytes, which ascend, and are in one allocation or in none.
Runs: TypeAlias = tuple[Sequence[int], Sequence[int]]


class Strong(NamedTuple):
    """How a kernel makes an atomic or a volatile access."""

    instruction: Instruction
    #: "relaxed", "acquire", "release" or "acquire_release".
    order: str
    #: "cta", "cluster", "gpu" or "sys".
    scope: str
    #: Whether the kernel would repeat it until the word is right.
    polls: bool
    #: All that the kernel needs of the value that it reads, if that is known.
    needs: Condition | None
    #: The attempt of which it is a part, if it is in a loop.
    attempt: Attempt | None


class Observer:
    """Is told of the calls that torch's dispatcher does not see. By default it ignores them all."""

    def call(self, run: Callable[[], Any], function: object, arguments: tuple[Any, ...]) -> Any:
        """Makes a native call by calling ``run``. The ``arguments`` have not been checked yet."""
        __tracebackhide__ = True
        return run()

    def note_use(self, *used: Tensor | int) -> None:
        """Is called after each operation, with its operands. An integer is an allocation's id."""

    def kernel(self, program: Callable[[], Hashable]) -> "KernelChecker | None":
        """Is called at a kernel's launch. ``program`` says which of its programs is running."""
        return None

    def record_event(self, event: int) -> None:
        """The thread's stream records an event. ``streams`` explains this and the next."""

    def wait_event(self, event: int) -> None: ...

    def stream_write(self, name: str, word: int, size: int) -> AbstractContextManager[None]:
        """The thread's stream writes the word inside this context, after its earlier work."""
        return contextlib.nullcontext()

    def stream_waited(self, name: str, word: int, size: int, condition: Condition) -> None:
        """The thread's stream has waited for a word, as in ``KernelChecker.waited``."""


class KernelChecker:
    """Is told what an interpreted kernel does. The base class, used outside a check, ignores it.

    Addresses are real ones. ``name`` is the function that the kernel called.
    """

    is_on = False

    def access(
        self, name: str, stores: bool, runs: Sequence[Runs], how: Strong | None
    ) -> AbstractContextManager[None]:
        """The kernel loads or stores data inside this context. If it does so with a strong access,
        that orders nothing.
        """
        return contextlib.nullcontext()

    def atomic(
        self, name: str, words: Sequence[Sequence[int]], size: int, how: Strong
    ) -> AbstractContextManager[None]:
        """The kernel makes the operation inside this context. ``words`` has the ascending addresses
        in each allocation.
        """
        return contextlib.nullcontext()

    def signal(self, name: str, flag: int, *, adds: bool) -> AbstractContextManager[None]:
        """The kernel sends the signal inside this context."""
        return contextlib.nullcontext()

    def waited(self, name: str, word: int, size: int, condition: Condition) -> None: ...

    def copy(
        self, name: str, kind: Copy, dest: int, source: int, nbytes: int
    ) -> AbstractContextManager[None]:
        """The kernel makes the copy inside this context, or only starts it if it is deferred."""
        return contextlib.nullcontext()

    def memory_fence(self, name: str, order: str, scope: str) -> None:
        """PTX's ``fence`` or ``membar``. ``order`` is an atomic's, or ``"sc"``."""

    def fence(self) -> None:
        """NVSHMEM's ``fence``."""

    def quiet(self) -> None: ...

    def collective(
        self, name: str, dest: Tensor | None, source: Tensor | None, root: int
    ) -> AbstractContextManager[None]:
        """The kernel makes the call inside this context. A barrier has no operands."""
        return contextlib.nullcontext()

    def end(self) -> None: ...
