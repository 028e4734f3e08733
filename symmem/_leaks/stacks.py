"""capture_stacks(): full stacks in reports, for code that allocates through one helper."""

from .._base import _C
from .scope import Scope


class _Stacks(Scope[None]):
    def open(self) -> None:
        _C.diagnostics.want_stacks(True)

    def close(self, error: BaseException | None) -> None:
        _C.diagnostics.want_stacks(False)


def capture_stacks() -> Scope[None]:
    """Context manager and decorator: meanwhile, every thread's allocations note their callers.

    Reports then show them, and ``AllocationRecord.stack`` has them.
    """
    return _Stacks()
