"""The instructions that touch only registers. Each function here decodes a statement to a step."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from ..bases import is_scalable, masked, with_bits
from ..halves import joined
from ..numbers.elementwise import extreme_of
from ..numbers.formats import Array, to_integers
from .datatypes import (
    INTEGERS,
    NUMBERS,
    PREDICATE,
    TYPES,
    U32,
    Bits,
    DataType,
    join,
    split,
    take_type,
)
from .lanes import Chosen, Lanes, Step, reader, writer
from .syntax import Register, Statement, Vector

Function = Callable[..., Any]


def _computed(
    statement: Statement, function: Function, result: DataType, sources: Sequence[DataType]
) -> Step:
    """A step that applies the function to the values of the operands after the first."""
    dest, *operands = statement.expect(1 + len(sources))
    write = writer(statement, dest)
    reads = [(reader(statement, *each), each[1]) for each in zip(operands, sources, strict=True)]

    def step(lanes: Lanes, chosen: Chosen) -> None:
        values = [kind.values(read(lanes, chosen)) for read, kind in reads]
        write(lanes, chosen, result.bits(function(*values)))

    return step


def _keeping_bases(statement: Statement, kind: DataType, step: Step, choose: Function) -> Step:
    """Gives a 64-bit result the base that ``choose`` makes of it and the operands' bases. A vector
    has its base in its lowest part.
    """
    dest, *operands = (at.items[0] if isinstance(at, Vector) else at for at in statement.operands)
    if kind.width != 64 or not isinstance(dest, Register):
        return step

    def with_bases(lanes: Lanes, chosen: Chosen) -> None:
        bases = [lanes.bases_of(each, chosen) for each in operands]
        step(lanes, chosen)
        lanes.bases[dest.slot][chosen] = choose(lanes.registers[dest.slot][chosen], *bases)

    return with_bases


def _scaling_bases(statement: Statement, kind: DataType, step: Step, scale: Function) -> Step:
    """Applies ``scale`` to an address's base as to the address. A third operand is added."""
    dest, *operands = statement.operands
    if kind.width != 64 or not isinstance(dest, Register):
        return step
    reads = [reader(statement, each, kind) for each in operands[:2]]

    def with_bases(lanes: Lanes, chosen: Chosen) -> None:
        bases = [lanes.bases_of(each, chosen) for each in operands]
        are_addresses = [is_scalable(each) for each in bases[:2]]
        values = [read(lanes, chosen) for read in reads]
        scaled = scale(*map(np.where, are_addresses, bases, values))
        step(lanes, chosen)
        known = np.where(are_addresses[0] ^ are_addresses[1], scaled, np.uint64(0))
        lanes.bases[dest.slot][chosen] = sum(bases[2:], known)

    return with_bases


def _move(statement: Statement) -> Step:
    if statement.opcode == "cvta":  # A global address is the same as its generic one.
        statement.take("to")
        statement.require("global")
    dest, source = statement.expect(2)
    if statement.take("b128"):
        return _move_halves(statement)
    kind = take_type(statement, *TYPES)
    if isinstance(source, Vector):
        part = _part_of(statement, kind, source)
        write, reads = writer(statement, dest), [reader(statement, s, part) for s in source.items]

        def pack(lanes: Lanes, chosen: Chosen) -> None:
            fields = np.stack([read(lanes, chosen) for read in reads], axis=-1)
            write(lanes, chosen, join(part.extended(fields), part.width))

        return _keeping_bases(statement, kind, pack, joined)
    read = reader(statement, source, kind)
    if isinstance(dest, Vector):
        part, writes = _part_of(statement, kind, dest), [writer(statement, d) for d in dest.items]

        def unpack(lanes: Lanes, chosen: Chosen) -> None:
            fields = split(read(lanes, chosen), part.width, len(writes))
            for write, field in zip(writes, fields.T, strict=True):
                write(lanes, chosen, field)

        return _keeping_bases(statement, kind, unpack, lambda _, bases: bases)
    write = writer(statement, dest)

    def copy(lanes: Lanes, chosen: Chosen) -> None:
        write(lanes, chosen, kind.extended(read(lanes, chosen)))

    return _keeping_bases(statement, kind, copy, lambda _, bases: bases)


def _part_of(statement: Statement, kind: DataType, vector: Vector) -> DataType:
    if part := TYPES.get(f"b{kind.width / len(vector.items):g}"):
        return part
    raise statement.error(f"cannot divide {kind.width} bits into {len(vector.items)} parts")


def _move_halves(statement: Statement) -> Step:
    match statement.operands:
        case [Vector((_, _) as dests), Vector((_, _) as sources)]:
            writes = [writer(statement, each) for each in dests]
            reads = [reader(statement, each, TYPES["b64"]) for each in sources]
        case _:
            raise statement.unsupported("128 bits in other parts than two of 64")

    def step(lanes: Lanes, chosen: Chosen) -> None:
        for write, half in zip(writes, [read(lanes, chosen) for read in reads], strict=True):
            write(lanes, chosen, half)

    return step


def _extreme(function: np.ufunc, left: Array, right: Array) -> Array:
    is_float = left.dtype.kind == "f"
    return extreme_of(function, left, right) if is_float else np.asarray(function(left, right))


def _divide(left: Array, right: Array) -> Array:
    return np.asarray((left - np.fmod(left, right)) // right)


#: These take two operands of the result's type, which may be a float.
BINARY: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": functools.partial(_extreme, np.fmin),
    "max": functools.partial(_extreme, np.fmax),
}
LOGIC: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_BASES: dict[str, Function] = {
    "add": lambda _, left, right: left + right,
    "sub": lambda _, left, right: left - right,
    "and": masked,
    "or": with_bits,
    "xor": with_bits,
}


def _uniform(function: Function, count: int, types: Sequence[str], statement: Statement) -> Step:
    """Decodes an instruction whose operands and result all have one type."""
    kind = take_type(statement, *types)
    if kind.format is not None:
        statement.take("rn")
    step = _computed(statement, function, kind, [kind] * count)
    if statement.opcode == "div":
        return _scaling_bases(statement, kind, step, operator.floordiv)
    bases = _BASES.get(statement.opcode)
    return _keeping_bases(statement, kind, step, bases) if bases else step


def _multiply(statement: Statement) -> Step:
    adds = statement.opcode == "mad"
    kind = take_type(statement, *(INTEGERS if adds else NUMBERS))
    if kind.format is not None:
        statement.take("rn")
        return _computed(statement, operator.mul, kind, [kind, kind])
    half = statement.require("lo", "hi", *["wide"] * (kind.width < 64))
    result = TYPES[f"{kind.name[0]}{2 * kind.width}"] if half == "wide" else kind

    def product(left: Array, right: Array, addend: Array | None = None) -> Array:
        if half == "hi":  # Python's integers have room for all 128 bits.
            bits = (left.astype(object) * right.astype(object) >> kind.width) % 2**64
        else:
            bits = left * right
        return np.asarray(bits.astype(np.uint64) + (0 if addend is None else result.bits(addend)))

    step = _computed(statement, product, result, [kind, kind, *[result] * adds])
    if half == "lo":
        return _scaling_bases(statement, kind, step, operator.mul)
    return _keeping_bases(statement, result, step, lambda *bases: bases[-1]) if adds else step


def _shift(statement: Statement) -> Step:
    """As in PTX, NumPy shifts every bit out if the amount is too large."""
    kind = take_type(statement, *INTEGERS)
    shift = operator.lshift if statement.opcode == "shl" else operator.rshift
    step = _computed(statement, lambda x, by: shift(x, by.astype(x.dtype)), kind, [kind, U32])
    return _scaling_bases(statement, kind, step, shift)


def _field_mask(start: Bits, length: Bits) -> Bits:
    one, byte = np.uint64(1), np.uint64(0xFF)
    return ((one << (length & byte)) - one) << (start & byte)


def _extract(statement: Statement) -> Step:
    kind = take_type(statement, "u32", "u64", "s32", "s64")

    def extract(source: Array, start: Bits, length: Bits) -> Array:
        shifted = source >> (start & np.uint64(0xFF)).astype(source.dtype)
        spare = (64 - np.minimum(length & np.uint64(0xFF), 64)).astype(source.dtype)
        return np.asarray(shifted << spare >> spare)

    return _computed(statement, extract, kind, [kind, U32, U32])


def _insert(statement: Statement) -> Step:
    kind = take_type(statement, "b32", "b64")

    def insert(field: Bits, into: Bits, start: Bits, length: Bits) -> Bits:
        mask = _field_mask(start, length)
        return into & ~mask | field << (start & np.uint64(0xFF)) & mask

    return _computed(statement, insert, kind, [kind, kind, U32, U32])


def _count(function: Callable[[int, int], int], statement: Statement) -> Step:
    kind = take_type(statement, "b32", "b64")
    return _computed(
        statement, lambda x: np.array([function(n, kind.width) for n in x.tolist()]), U32, [kind]
    )


def _permute(low: Bits, high: Bits, selectors: Bits) -> Bits:
    """``prmt``. Each selector picks one of the eight bytes, or with its top bit that one's sign."""
    picks = split(selectors, 4, 4)
    picked = (high << np.uint64(32) | low)[:, None] >> (picks & 7) * 8 & 0xFF
    return join(np.where(picks & 8, (picked >> 7) * 0xFF, picked), 8)


def _look_up(first: Bits, second: Bits, third: Bits, table: Bits) -> Bits:
    """``lop3``. The three operands' bits number a row of the truth table."""
    rows = split(first, 1, 32) * 4 + split(second, 1, 32) * 2 + split(third, 1, 32)
    return join((table[:, None] >> rows & 1).astype(np.uint64), 1)


_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_ORDERS = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def _comparison(statement: Statement, kind: DataType) -> Function:
    if kind.format is None:
        orders = _ORDERS if kind.is_signed else _ORDERS | _UNSIGNED_ORDERS
        return orders[statement.require(*orders)]
    name = statement.require(*_ORDERS, *(f"{each}u" for each in _ORDERS), "num", "nan")
    if_ordered = _ORDERS.get(name[:2], lambda *_: name == "num")
    if_unordered = name == "nan" or name.endswith("u")
    return lambda x, y: np.where(np.isnan(x) | np.isnan(y), if_unordered, if_ordered(x, y))[:, 0]


def _set_predicate(statement: Statement) -> Step:
    kind = take_type(statement, *INTEGERS, "f16", "bf16", "f32", "f64")
    compare, logic = _comparison(statement, kind), statement.take(*LOGIC)
    dest, left, right, *third = statement.expect(4 if logic else 3)
    writes = [writer(statement, p) for p in (dest.items if isinstance(dest, Vector) else [dest])]
    reads = [reader(statement, each, kind) for each in (left, right)]
    others = [reader(statement, each, PREDICATE) for each in third]

    def step(lanes: Lanes, chosen: Chosen) -> None:
        holds = compare(*(kind.values(read(lanes, chosen)) for read in reads))
        results = [holds.astype(np.uint64), (~holds).astype(np.uint64)]
        if logic:
            results = [LOGIC[logic](each, others[0](lanes, chosen)) for each in results]
        for write, result in zip(writes, results, strict=False):
            write(lanes, chosen, result)

    return step


def _select(statement: Statement) -> Step:
    kind = take_type(statement, *NUMBERS)
    dest, *sources, predicate = statement.expect(4)
    write, holds = writer(statement, dest), reader(statement, predicate, PREDICATE)
    reads = [reader(statement, each, kind) for each in sources]

    def step(lanes: Lanes, chosen: Chosen) -> None:
        first = holds(lanes, chosen)
        bases = np.where(first, *(lanes.bases_of(each, chosen) for each in sources))
        write(lanes, chosen, np.where(first, *(read(lanes, chosen) for read in reads)))
        if isinstance(dest, Register):
            lanes.bases[dest.slot][chosen] = bases

    return step


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _convert(statement: Statement) -> Step:
    target = take_type(statement, *NUMBERS)
    source = take_type(statement, *INTEGERS, "f16", "bf16", "f32", "f64")
    if target.format is None:
        return _to_integer(statement, target, source)
    if source.format is None:
        statement.take("rn")
        return _computed(statement, lambda x: x[:, None], target, [source])
    if target.name.endswith("x2"):
        statement.take("rn")
        return _computed(statement, lambda high, low: np.hstack([low, high]), target, [source] * 2)
    rounding = statement.take("rn", *_TO_WHOLE) or ""
    return _computed(statement, _TO_WHOLE.get(rounding, np.asarray), target, [source])


def _to_integer(statement: Statement, target: DataType, source: DataType) -> Step:
    limits = np.iinfo(f"{'i' if target.is_signed else 'u'}{target.width // 8}")
    saturates = statement.take("sat")

    def clipped(values: Array) -> Array:
        return values.astype(np.longdouble).clip(limits.min, limits.max)

    def saturated(values: Array) -> Array:
        return clipped(values).astype(limits.dtype)

    if source.format is None:
        step = _computed(statement, saturated if saturates else np.asarray, target, [source])
        return _keeping_bases(statement, target, step, lambda _, bases: bases)
    to_whole = _TO_WHOLE[statement.require(*_TO_WHOLE)]
    dtype = tl.dtype(limits.dtype.name)

    def convert(values: Array) -> Array:
        return to_integers(clipped(to_whole(values[:, 0])), source.format, dtype)

    return _computed(statement, convert, target, [source])


_BITS = (*INTEGERS, "pred")

DECODERS: dict[str, Callable[[Statement], Step]] = {
    "mov": _move,
    "cvta": _move,
    "cvt": _convert,
    **{name: functools.partial(_uniform, each, 2, NUMBERS) for name, each in BINARY.items()},
    **{name: functools.partial(_uniform, each, 2, _BITS) for name, each in LOGIC.items()},
    "mul": _multiply,
    "mad": _multiply,
    "div": functools.partial(_uniform, _divide, 2, INTEGERS),
    "rem": functools.partial(_uniform, np.fmod, 2, INTEGERS),
    "neg": functools.partial(_uniform, operator.neg, 1, NUMBERS),
    "abs": functools.partial(_uniform, np.abs, 1, NUMBERS),
    "not": functools.partial(_uniform, operator.invert, 1, _BITS),
    "cnot": functools.partial(_uniform, np.logical_not, 1, INTEGERS),
    "prmt": functools.partial(_uniform, _permute, 3, ["b32"]),
    "lop3": functools.partial(_uniform, _look_up, 4, ["b32"]),
    "shl": _shift,
    "shr": _shift,
    "bfe": _extract,
    "bfi": _insert,
    "popc": functools.partial(_count, lambda bits, _: bits.bit_count()),
    "clz": functools.partial(_count, lambda bits, width: width - bits.bit_length()),
    "setp": _set_predicate,
    "selp": _select,
}
