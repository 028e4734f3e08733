"""The base of the dispatch modes through which the diagnostics see torch's operations."""

from .._base import compat


class Observing(compat.TorchDispatchMode):
    """torch keeps a stack of modes for each thread, and carries it into backward."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would fall back to eager code while we watch.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo. `push` calls hide_from_compiler instead.

    def push(self, *, lowest: bool = False) -> None:  # type: ignore[override]
        compat.hide_from_compiler(type(self).__torch_dispatch__)
        others = range(compat.count_dispatch_modes() if lowest else 0)
        above = [compat.pop_dispatch_mode(None) for _ in others]
        self.__enter__()  # type: ignore[no-untyped-call]
        for mode in reversed(above):
            compat.push_dispatch_mode(mode)

    def withdraw(self) -> None:
        """Leaves other modes as they are, wherever this one is on the stack, if at all: autograd
        discards a mode that a hook has pushed.
        """
        above = []
        if any(each is self for each in compat.dispatch_modes()):
            while (top := compat.pop_dispatch_mode(None)) is not self:
                above.append(top)
        compat.push_dispatch_mode(self)
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        for mode in reversed(above):
            compat.push_dispatch_mode(mode)
