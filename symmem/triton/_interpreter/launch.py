"""One launch of a kernel under the interpreter.

Triton's own launch would not do. It runs programs strictly one after another. It ends by copying
every argument onto itself, which could undo a peer's write. And it leaves the arguments in a
reference cycle, which keeps them allocated.
"""

import copy
import ctypes
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._base import arguments
from ..._base.errors import InvalidArgumentError, PeerTimeoutError, SymmemError
from ..._runtime.context import Service, context
from ..._runtime.observers import KernelChecker
from . import compat, spinning
from .checking import checked
from .compat import Addresses
from .memory import ByteRange, Memory, Region, here
from .numbers import scalars
from .programs import Programs
from .spinning import Progress


@dataclass(frozen=True)
class Get:
    """A ``get_nbi`` that has not been delivered. It keeps neither side alive."""

    dest: ByteRange
    source: ByteRange
    site: str

    def deliver(self) -> None:
        held = (self.dest.region.hold(), self.source.region.hold())
        if all(each is not None for each in held):
            ctypes.memmove(self.dest.address, self.source.address, self.dest.nbytes)


@dataclass
class Interpreter(Service):
    """The interpreter's state is the process's, so one kernel runs at a time."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    running: "RunningKernel | None" = None
    #: The undelivered gets. As in NVSHMEM, a later kernel's ``quiet`` completes them too.
    gets: list[Get] = field(default_factory=list)


def current(call: str) -> "RunningKernel":
    if running := context.service(Interpreter).running:
        running.programs.check_not_abandoned()
        return running
    raise SymmemError(
        f"{call} at {here()} can be called only in a kernel that has @requires_nvshmem above its "
        "@triton.jit"
    )


class RunningKernel:
    """The memory and the programs of one launch, whose ``compat.Accesses`` this is."""

    def __init__(self, grid: tuple[int, ...], timeout: float, gets: list[Get]) -> None:
        self.memory = Memory()
        self.programs = Programs(grid, timeout)
        self.timeout = timeout
        self.gets = gets
        programs = self.programs
        checkers = (each.kernel(lambda: programs.program) for each in context.observers)
        self.checker = next(filter(None, checkers), KernelChecker())

    def to_real(self, pointers: Addresses) -> Addresses:
        return self.memory.to_real(pointers)

    def perform(
        self,
        operation: compat.MemoryOp,
        pointers: Addresses,
        mask: NDArray[np.bool_] | None,
        run: Callable[[Addresses], NDArray[Any] | None],
    ) -> None:
        self.programs.check_not_abandoned()
        used = pointers if mask is None else pointers[np.broadcast_to(mask, pointers.shape)]
        region = self.memory.check_access(operation.verb, used, operation.itemsize)
        real = self.memory.to_real(pointers)
        if self.checker.is_on:
            with checked(self.checker, self.memory, operation, used):
                read = run(real)
        else:
            read = run(real)
        values = None if read is None else read.tobytes()
        polls = operation.order is not None
        self._note(operation.verb, region, pointers.tobytes(), values, polls=polls)

    def note_call(self, call: str, where: ByteRange, read: int | None = None) -> None:
        """Tells the spin detector of an NVSHMEM call: a write, or a wait that has read a value."""
        values = None if read is None else str(read).encode()
        self._note(call, where.region, str(where.address).encode(), values, polls=True)

    def _note(
        self, verb: str, region: Region | None, addresses: bytes, read: bytes | None, *, polls: bool
    ) -> None:
        progress = spinning.history().note(addresses, read, polls=polls)
        if progress is Progress.NEW:
            self.programs.progress += 1
        elif progress is not Progress.REPEATED:
            what = f"{verb} at {here()} was still reading the same value"
            what += f" from {region.name}" if region else ""
            handle = region.handle if region and polls else None
            self.programs.give_way(lambda: what, handle, idle=progress is Progress.STILL_SPINS)


def _with_pointers(pointer_to: Callable[[torch.Tensor, str], int], name: str, argument: Any) -> Any:
    """Converts an argument to what the kernel sees, with pointers in place of tensors."""
    if isinstance(argument, tuple):
        return compat.tuple_like(
            argument, [_with_pointers(pointer_to, name, each) for each in argument]
        )
    if isinstance(argument, TensorDescriptor):
        argument = copy.copy(argument)
        argument.base = _with_pointers(pointer_to, name, argument.base)
    value = compat.to_kernel_value(argument)
    tensor = argument.base if isinstance(argument, triton.TensorWrapper) else argument
    if not isinstance(tensor, torch.Tensor):
        return value
    return compat.tensor_of(np.array([pointer_to(tensor, name)], np.uint64), value.type)


def _checked_grid(grid: object) -> tuple[int, ...]:
    if not isinstance(grid, Sequence) or not 1 <= len(grid) <= 3:
        raise InvalidArgumentError(f"grid is {grid!r}; expected a tuple of 1 to 3 sizes")
    return (*(arguments.extent(size, "a size of the grid") for size in grid), 1, 1)[:3]


def _interrupt_collective() -> None:
    context.groups.resolve(None).poison(PeerTimeoutError("a kernel failed during a collective"))


def _unwrapped(error: Exception) -> BaseException:
    """symmem's errors keep their class. Any other becomes Triton's, as in its own launch."""
    cause: BaseException = error
    while isinstance(cause, compat.InterpreterError) and cause.__cause__:
        cause = cause.__cause__
    if isinstance(cause, SymmemError):
        return cause
    wrapped = compat.InterpreterError(repr(cause))
    wrapped.__cause__ = cause
    return wrapped


def launch(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, *, bounded: bool = True
) -> None:
    """Runs a kernel. Unless ``bounded``, its pointers have no tags, and may leave their tensors."""
    function, constexprs = compat.function_of(kernel)
    kwargs = {
        name: value
        for name, value in kwargs.items()
        if name in kernel.arg_names or not compat.is_launch_option(name)
    }
    args, kwargs = scalars.annotate(function, args, kwargs)
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    sizes = _checked_grid(grid(dict(bound.arguments)) if callable(grid) else grid)
    state, timeout = context.service(Interpreter), context.heaps.timeout()
    if not state.lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
        raise PeerTimeoutError(
            f"another thread's kernel did not end within {timeout:g} s (timeout); under "
            "TRITON_INTERPRET a process runs one kernel at a time"
        )
    running = RunningKernel(sizes, timeout, state.gets)
    earlier = {id(each): each for each in state.gets}
    try:
        state.running = running
        pointer_to = running.memory.pointer_to if bounded else lambda tensor, _: tensor.data_ptr()
        values = {
            name: each if name in constexprs else _with_pointers(pointer_to, name, each)
            for name, each in bound.arguments.items()
        }
        _run(running, sizes, lambda: spinning.run(function, values, function is not kernel.fn))
        late = [each for each in state.gets if id(each) not in earlier]
    except BaseException:
        state.gets.clear()
        raise
    finally:
        running.checker.end()
        running.memory.close()
        state.running = None
        state.gets[:] = [each for each in state.gets if each.dest.region.hold() is not None]
        state.lock.release()
    for site in dict.fromkeys(each.site for each in late):
        warn_at(
            site, "the kernel ended before this get_nbi had its quiet(), so no data has arrived"
        )


def _run(running: RunningKernel, grid: tuple[int, ...], program: Callable[[], None]) -> None:
    failures: list[BaseException] = []
    with compat.interpreting(grid, running):
        try:
            running.programs.run(program, _interrupt_collective)
        except Exception as error:
            failures.append(_unwrapped(error))
    if failures:
        raise failures.pop()  # No variable may hold it, or it would be in a cycle with this frame.


def warn_at(site: str, message: str) -> None:
    file, _, line = site.rpartition(":")
    warnings.warn_explicit(
        message, UserWarning, file or "symmem", int(line) if line.isdigit() else 0, registry=_warned
    )


_warned: dict[Any, Any] = {}
