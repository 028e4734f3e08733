"""One launch of a kernel under the interpreter.

Triton's own launch would not do. It runs programs strictly one after another. It ends by copying
every argument onto itself, which could undo a peer's write. And it leaves the arguments in a
reference cycle, which keeps them allocated.

Every kernel on CPU tensors is launched here, since only running it shows for sure whether it
reaches symmetric memory. Until it does, it has no bounds and no deadline.
"""

import copy
import ctypes
import inspect
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._base import arguments
from ..._base.compat import hide_from_compiler
from ..._base.errors import InvalidArgumentError, PeerTimeoutError, SymmemError
from ..._runtime.context import Service, context
from ..._runtime.observers import KernelChecker
from .. import _rules
from . import bases, compat, spinning
from .checking import checked
from .compat import Addresses, Value
from .memory import Memory
from .numbers import scalars
from .programs import Programs
from .regions import ByteRange, Region, here, record_mappings
from .spinning import Progress

#: An error lists this many of the words that a block was reading.
_WORDS_LISTED = 8

#: A region and an offset in it, if the address is in a known one.
Place = tuple[Region, int] | None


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

    def end(self) -> None:
        """Ends a launch that has taken the lock, however far it got."""
        running, self.running = self.running, None
        try:
            if running:
                running.checker.end()
                running.memory.close()
            self.gets[:] = [each for each in self.gets if each.dest.region.hold() is not None]
        finally:
            self.lock.release()


def current(call: str) -> "RunningKernel":
    if running := context.service(Interpreter).running:
        running.programs.check_not_abandoned()
        return running
    raise SymmemError(f"{call} at {here()} can be interpreted only in a kernel on CPU tensors")


def with_nvshmem(call: str) -> "RunningKernel":
    """As on a GPU, only a decorated kernel has NVSHMEM to call."""
    if not (running := context.service(Interpreter).running) or not running.has_nvshmem:
        raise SymmemError(
            f"{call} at {here()} can be called only in a kernel that has @requires_nvshmem above "
            "its @triton.jit"
        )
    return current(call)


class RunningKernel:
    """The memory and the programs of one launch, whose ``compat.Accesses`` this is."""

    def __init__(
        self,
        grid: tuple[int, ...],
        timeout: float,
        gets: list[Get],
        *,
        has_nvshmem: bool,
        num_warps: int,
        num_ctas: int,
    ) -> None:
        self.grid, self.num_warps, self.num_ctas = grid, num_warps, num_ctas
        #: For a program in a branch that only some of its threads take, this says which.
        self.active_threads: dict[tuple[int, ...], NDArray[np.bool_] | None] = {}
        self.has_nvshmem = has_nvshmem
        memory = self.memory = Memory(is_guarded=has_nvshmem)
        self.programs = Programs(grid, lambda: timeout if memory.is_guarded else math.inf)
        self.timeout = timeout
        self.gets = gets
        programs = self.programs
        checkers = (each.kernel(lambda: programs.program) for each in context.observers)
        self.checker = next(filter(None, checkers), KernelChecker())

    def to_integers(self, pointers: Value, dtype: tl.dtype) -> Value:
        real = self.memory.to_real(pointers.data).view(dtype.name)
        return bases.attach(Value(real, dtype), self.memory.starts_of(pointers.data))

    def to_pointers(self, integers: Value, dtype: tl.dtype) -> Value:
        element = dtype.element_ty
        pointers = self.memory.from_integers(
            integers.data.astype(np.uint64),
            bases.of(integers),
            may_be_an_array=element.is_int64() or element.is_uint64(),
        )
        return Value(pointers, dtype)

    def perform(
        self,
        operation: compat.MemoryOp,
        pointers: Addresses,
        mask: NDArray[np.bool_] | None,
        run: Callable[[Addresses], NDArray[Any] | None],
    ) -> None:
        self.programs.check_not_abandoned()
        used = pointers if mask is None else pointers[np.broadcast_to(mask, pointers.shape)]
        used = self.memory.check_access(operation.verb, used, operation.itemsize)
        real = self.memory.to_real(pointers)
        if self.checker.is_on:
            threads = self.active_threads.get(self.programs.program)
            with checked(self.checker, self.memory, operation, used, threads):
                read = run(real)
        else:
            read = run(real)
        polls = operation.order is not None
        if not (polls or self.memory.is_guarded):
            self.programs.progress += 1
            return
        values = None if read is None else read.tobytes()
        # Reads of one block under two masks differ, but to alternate between them is no progress.
        place = pointers.tobytes() + (b"" if mask is None else mask.tobytes())
        if spins := self._spins(place, values, polls=polls):
            assert read is not None
            if mask is not None and read.shape == pointers.shape:
                read = read[np.broadcast_to(mask, pointers.shape)]
            places = [self.memory.region_at(each) for each in used[:_WORDS_LISTED].tolist()]
            self._give_way(operation.verb, read.ravel(), places, spins, polls=polls)

    def note_call(self, call: str, where: ByteRange, read: int | None = None) -> None:
        """Tells the spin detector of an NVSHMEM call: a write, or a wait that has read a value."""
        values = None if read is None else str(read).encode()
        if spins := self._spins(str(where.address).encode(), values, polls=True):
            place = where.region, where.offset
            self._give_way(call, np.array([read]), [place], spins, polls=True)

    def _spins(self, addresses: bytes, read: bytes | None, *, polls: bool) -> Progress | None:
        progress = spinning.history().note(addresses, read, polls=polls)
        if progress is Progress.NEW:
            self.programs.progress += 1
        return None if progress in (Progress.NEW, Progress.REPEATED) else progress

    def _give_way(
        self, verb: str, read: NDArray[Any], places: list[Place], spins: Progress, *, polls: bool
    ) -> None:
        site, (wanted, will_end) = here(), spinning.history().innermost_loop

        def describe() -> str:
            words = [
                f"{value} from byte {place[1]} of {place[0].full_name}" if place else str(value)
                for value, place in zip(read.tolist(), places, strict=False)
            ]
            words += ["..."] * (read.size > len(words))
            return (
                f"{verb} at {site}, {wanted()}, was still reading the same value "
                f"({'; '.join(words)})"
            )

        handles = (place[0].sharing for place in places if place and polls)
        handle = next(filter(None, handles), None)
        is_shared = read.size > len(places) and self.memory.is_guarded
        is_shared |= any(
            place[0].is_symmetric if place else self.memory.is_guarded for place in places
        )
        idle = spins is Progress.STILL_SPINS
        self.programs.give_way(describe, handle, idle=idle, is_shared=is_shared, will_end=will_end)


def _with_pointers(memory: Memory, name: str, argument: Any) -> Any:
    """Converts an argument to what the kernel sees, with pointers in place of tensors."""
    if isinstance(argument, tuple):
        return compat.tuple_like(
            argument, [_with_pointers(memory, name, each) for each in argument]
        )
    if isinstance(argument, TensorDescriptor):
        argument = copy.copy(argument)
        argument.base = _with_pointers(memory, name, argument.base)
    elif isinstance(argument, int):
        memory.note_integer(argument)
    value = compat.to_kernel_value(argument)
    tensor = argument.base if isinstance(argument, triton.TensorWrapper) else argument
    if not isinstance(tensor, torch.Tensor):
        return value
    return compat.tensor_of(np.array([memory.pointer_to(tensor, name)], np.uint64), value.type)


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
    if isinstance(cause, SymmemError) or triton.knobs.compilation.front_end_debugging:
        return cause
    wrapped = compat.InterpreterError(repr(cause))
    wrapped.__cause__ = cause
    return wrapped


def launch(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, *, has_nvshmem: bool
) -> None:
    function, constexprs = compat.function_of(kernel)
    num_warps = arguments.extent(kwargs.get("num_warps") or compat.DEFAULT_WARPS, "num_warps")
    num_ctas = arguments.extent(kwargs.get("num_ctas") or 1, "num_ctas")
    kwargs = {
        name: value
        for name, value in kwargs.items()
        if name in kernel.arg_names or (has_nvshmem and not compat.is_launch_option(name))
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
    try:
        record_mappings()
        state.running = RunningKernel(
            sizes,
            timeout,
            state.gets,
            has_nvshmem=has_nvshmem,
            num_warps=num_warps,
            num_ctas=num_ctas,
        )
        memory, earlier = state.running.memory, {id(each): each for each in state.gets}
        values = {
            name: each if name in constexprs else _with_pointers(memory, name, each)
            for name, each in bound.arguments.items()
        }
        _run(
            state.running, sizes, lambda: spinning.run(function, values, function is not kernel.fn)
        )
        late = [each for each in state.gets if id(each) not in earlier]
    except BaseException:
        state.gets.clear()
        raise
    finally:
        state.end()
    if memory.is_guarded:
        context.note_use(*_rules.tensors_in(bound.arguments.values()))
    for site in dict.fromkeys(each.site for each in late):
        warn_at(
            site, "the kernel ended before this get_nbi had its quiet(), so no data has arrived"
        )


hide_from_compiler(launch)


def _run(running: RunningKernel, grid: tuple[int, ...], program: Callable[[], None]) -> None:
    failures: list[BaseException] = []
    with compat.interpreting(grid, running.num_warps, running):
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
