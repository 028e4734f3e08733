"""One call of ``tl.inline_asm_elementwise``: its constraints, and which lane gets which element."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from .. import bases, compat
from ..compat import Method, Value
from ..launch import current
from ..numbers.formats import bits_of
from ..regions import invalid
from . import threads, uneven
from .datatypes import TYPES, Bits, join, split
from .lanes import Lanes
from .snippet import Snippet

Index = NDArray[np.intp]

_CALL = "the inline PTX"
#: The width of the register that each of LLVM's constraints asks for. "n" and "i" are constants.
_WIDTHS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64, "n": 64, "i": 64}


@dataclass(frozen=True)
class _Constraint:
    slot: int
    #: The bits that fit in the register.
    mask: np.uint64
    #: LLVM writes a constant into the text, as a signed number.
    is_constant: bool


@functools.lru_cache(maxsize=1024)
def _prepared(text: str, constraints: str) -> tuple[Snippet, list[_Constraint], list[_Constraint]]:
    """The snippet, its outputs and its inputs."""
    outputs: list[_Constraint] = []
    inputs: list[_Constraint] = []
    given = [each.strip() for each in constraints.split(",")]
    operands = [each for each in given if each and not each.startswith("~")]
    for slot, each in enumerate(operands):
        if each.isdigit() and int(each) < len(outputs):  # The input shares that output's register.
            inputs.append(outputs[int(each)])
        elif width := _WIDTHS.get(each.lstrip("=&")):
            side = outputs if each.startswith("=") else inputs
            side.append(_Constraint(slot, np.uint64((1 << width) - 1), each in ("n", "i")))
        else:
            raise invalid(_CALL, f"has the constraint {each!r}, which symmem does not know")
    tied = {slot: int(each) for slot, each in enumerate(operands) if each.isdigit()}
    return Snippet(text, [tied.get(slot, slot) for slot in range(len(operands))]), outputs, inputs


def _in_a_register(dtype: tl.dtype, pack: int) -> int:
    """Triton packs elements of less than 32 bits into registers of up to 32."""
    return min(max(32 // compat.width_of(dtype), 1), pack)


def _assigned(
    constraints: Sequence[_Constraint], dtypes: Sequence[tl.dtype], pack: int, side: str
) -> list[Sequence[_Constraint]]:
    """The registers of each argument, or of each result."""
    counts = [pack // _in_a_register(each, pack) for each in dtypes]
    if sum(counts) != len(constraints):
        raise invalid(
            _CALL,
            f"has constraints for {len(constraints)} {side}, but with pack={pack} it has "
            f"{sum(counts)}",
        )
    remaining = iter(constraints)
    return [[next(remaining) for _ in range(count)] for count in counts]


def _deal(
    snippet: Snippet, shape: Sequence[int], size: int, pack: int
) -> tuple[Index, Index | None]:
    """The ``pack`` elements of each lane, and its thread if that can matter.

    Every thread runs the snippet, even if others hold the same element. That shows only in an
    atomic or through the thread's number, and otherwise one lane stands for them all.
    """
    counts_threads = snippet.reads_the_thread or snippet.has_atomics
    if threads.has_known_layout(shape) and (pack == 1 or not shape):
        if counts_threads or threads.only() is not None:
            running = np.flatnonzero(threads.active())
            return np.repeat(running[:, None] % size, pack, axis=1), running
        return np.repeat(np.arange(size)[:, None], pack, axis=1), None
    if threads.only() is not None:
        threads.refuse_layout(_CALL, "is in a branch that only some threads take", shape)
    if snippet.reads_the_thread:
        threads.refuse_layout(_CALL, "reads the number of its thread", shape)
    if snippet.has_atomics and size < threads.count() * pack:
        threads.refuse_layout(_CALL, "repeats its atomic in each thread with that element", shape)
    elements = np.arange(math.ceil(size / pack) * pack).reshape(-1, pack)
    return np.minimum(elements, size - 1), None


def _pass_in(lanes: Lanes, registers: Sequence[_Constraint], value: Value, elements: Index) -> None:
    data, known = bits_of(value.data), None
    if value.dtype.is_ptr():
        memory = current(_CALL).memory
        data, known = memory.to_real(data), memory.starts_of(data)
    elif data.itemsize == 8 and value.dtype.is_int():
        known = np.broadcast_to(bases.of(value), data.shape)
    bits = data.take(elements, mode="wrap").astype(np.uint64)
    words = join(bits.reshape(lanes.count, len(registers), -1), compat.width_of(value.dtype))
    for index, register in enumerate(registers):
        word = words[:, index]
        if register.is_constant and (signed := TYPES.get(f"s{compat.width_of(value.dtype)}")):
            word = signed.extended(word)
        lanes.registers[register.slot] = word & register.mask
        if known is not None:
            lanes.bases[register.slot] = known.take(elements[:, index], mode="wrap")


def _pass_out(
    lanes: Lanes,
    registers: Sequence[_Constraint],
    dtype: tl.dtype,
    pack: int,
    gather: Callable[[Bits], Bits],
) -> Value:
    """``gather`` takes a row of elements for each lane, and returns the result's array."""
    words = np.array([lanes.registers[each.slot] & each.mask for each in registers]).T
    width, kept_as = compat.width_of(dtype), compat.numpy_type(dtype)
    if width < 64:
        fields = split(words, width, _in_a_register(dtype, pack)).reshape(lanes.count, -1)
        return Value(gather(fields).astype(f"u{kept_as.itemsize}").view(kept_as), dtype)
    data, known = gather(words), gather(lanes.bases[[each.slot for each in registers]].T)
    data, known = np.broadcast_arrays(data, np.where(known, known, bases.own(data)))
    if dtype.is_ptr():
        return Value(current(_CALL).memory.from_integers(data, known), dtype)
    value = Value(data.copy().view(kept_as), dtype)
    return bases.attach(value, known) if dtype.is_int() else value


def _differ(lanes: Lanes, registers: Sequence[_Constraint], elements: Index) -> bool:
    """Whether two lanes with the same element have different results. ``pack`` is 1."""
    words = lanes.registers[registers[0].slot] & registers[0].mask
    one_of_each = np.zeros(elements.max() + 1, np.uint64)
    one_of_each[elements[:, 0]] = words
    return bool((one_of_each[elements[:, 0]] != words).any())


@dataclass(frozen=True)
class _Results:
    values: list[Value]

    def get_result(self, index: int) -> Value:
        return self.values[index]


def run(
    usual: Method,
    text: str,
    constraints: str,
    arguments: Sequence[Value],
    types: Sequence[tl.dtype],
    is_pure: bool,
    pack: int,
) -> _Results:
    """Takes the place of the builder's ``create_inline_asm``."""
    snippet, outputs, inputs = _prepared(text, constraints)
    if pack < 1 or not types:
        raise invalid(_CALL, "needs a dtype, and a pack of at least 1")
    if is_pure and snippet.writes:
        raise invalid(
            _CALL, "writes memory, but is_pure=True lets the compiler drop it; pass is_pure=False"
        )
    dtypes, shape = [each.scalar for each in types], compat.shape_of(types[0])
    ins = _assigned(inputs, [each.dtype for each in arguments], pack, "inputs")
    outs = _assigned(outputs, dtypes, pack, "outputs")
    # A per-thread scalar is like a block with an element for each thread.
    size = max((each.data.size for each in arguments), default=1)
    elements, running = _deal(snippet, shape, size, pack)
    takes_uneven = uneven.is_among(arguments)
    if takes_uneven and snippet.writes and threads.active()[math.prod(shape) :].any():
        raise invalid(
            _CALL,
            "writes memory with a value from an earlier snippet, which gave different results to "
            "the threads that hold one element. Only the first thread's is kept; run them in one "
            "thread for each element, or make them one snippet",
        )
    lanes = Lanes(snippet.slots, len(elements), running)
    for registers, argument in zip(ins, arguments, strict=True):
        _pass_in(lanes, registers, argument, elements)
    snippet.run(lanes)

    def gather(rows: Bits) -> Bits:
        if not shape:
            return threads.scalar_of(rows[:, 0], elements[:, 0] if running is None else running)
        # Of the threads that hold an element, the first one's result counts, as in a store.
        data = np.zeros(size, np.uint64)
        data[elements.ravel()[::-1]] = rows.ravel()[::-1]
        return data.reshape(shape)

    values = [_pass_out(lanes, *each, pack, gather) for each in zip(outs, dtypes, strict=True)]
    for value, registers in zip(values, outs, strict=True):
        if takes_uneven or (shape and running is not None and _differ(lanes, registers, elements)):
            uneven.mark(value)
    return _Results(values)
