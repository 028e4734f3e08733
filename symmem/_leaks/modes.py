"""The base of the dispatch modes through which the diagnostics see torch's operations."""

from typing import Any

from .._base import compat, mode_stack

#: If torch drops this class, symmem can still be imported, and only `push` raises.
_Base: Any = compat.or_else("TorchDispatchMode", object)


class ObservingMode(_Base):  # type: ignore[misc]
    """torch keeps a stack of modes for each thread, and carries it into backward."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would fall back to eager code while we watch.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo. `push` calls hide_from_compiler instead.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        if types and self.defers_to(types):
            return NotImplemented  # A DTensor or the like comes back as the tensors inside it.
        compat.resolve_lazy_values()
        return self.observe(func, args, kwargs or {})

    def defers_to(self, subclasses: tuple[type, ...]) -> bool:
        """Whether operands of these classes should handle an operator before this mode does."""
        return any(hasattr(kind, "__tensor_flatten__") for kind in subclasses)

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the operator, and returns its result."""
        raise NotImplementedError

    def push(self, *, lowest: bool = False) -> None:
        enter = compat.TorchDispatchMode.__enter__
        compat.hide_from_compiler(ObservingMode.__torch_dispatch__)
        others = range(compat.count_dispatch_modes() if lowest else 0)
        above = [compat.pop_dispatch_mode(None) for _ in others]
        enter(self)
        for mode in reversed(above):
            compat.push_dispatch_mode(mode)

    def withdraw(self) -> None:
        """Takes this mode off the stack, wherever it is, and leaves the others as they are. It may
        be gone already, since autograd discards a mode that a hook has pushed.
        """
        above = []
        if mode_stack.has(self):
            while (top := compat.pop_dispatch_mode(None)) is not self:
                above.append(top)
        compat.push_dispatch_mode(self)
        self.__exit__(None, None, None)
        for mode in reversed(above):
            compat.push_dispatch_mode(mode)
