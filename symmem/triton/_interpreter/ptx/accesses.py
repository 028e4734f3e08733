"""The instructions that touch or order memory. Each access goes through the running kernel."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...._base import _C
from ...._runtime.observers import Instruction
from .. import compat, elements
from ..compat import Addresses, MemoryOp
from ..launch import RunningKernel, current
from ..memory import tags_of
from ..numbers.formats import Array
from ..regions import invalid
from .arithmetic import BINARY, LOGIC, Function
from .datatypes import B64, INTEGERS, NUMBERS, TYPES, Bits, DataType, take_type
from .lanes import Chosen, Lanes, Step, reader, writer
from .syntax import Address, Operand, Statement, Vector

_ORDERS = {
    **{name: name for name in ("relaxed", "acquire", "release", "sc")},
    "acq_rel": "acquire_release",
}
_SCOPES = ("cta", "cluster", "gpu", "sys")
#: These only advise the caches.
_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc")
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


@dataclass(frozen=True)
class _Access:
    """What all the instructions have in common. A lane accesses ``count`` adjacent words."""

    statement: Statement
    operation: MemoryOp
    kind: DataType
    count: int
    is_multimem: bool

    def _items(self, operand: Operand) -> Sequence[Operand]:
        items = operand.items if isinstance(operand, Vector) else [operand]
        if len(items) != self.count:
            raise self.statement.error(f"needs {self.count} registers, but has {len(items)}")
        return items

    def source(self, operand: Operand) -> Callable[[Lanes, Chosen], Bits]:
        reads = [reader(self.statement, each, self.kind) for each in self._items(operand)]
        return lambda lanes, chosen: np.array([read(lanes, chosen) for read in reads]).T

    def dest(self, operand: Operand) -> Callable[[Lanes, Chosen, Bits], None]:
        writes = [writer(self.statement, each) for each in self._items(operand)]

        def write_all(lanes: Lanes, chosen: Chosen, words: Bits) -> None:
            for write, word in zip(writes, self.kind.extended(words).T, strict=True):
                write(lanes, chosen, word)

        return write_all

    def at(self, operand: Operand) -> "_Performer":
        if not isinstance(operand, Address):
            raise self.statement.error("needs an address in [ ]")
        read, offset = reader(self.statement, operand.base, B64), np.uint64(operand.offset % 2**64)

        def perform(lanes: Lanes, chosen: Chosen, run: _Run, written: Bits | None) -> None:
            running = current(self.operation.verb)
            addresses, bases = read(lanes, chosen) + offset, lanes.bases_of(operand.base, chosen)
            self._perform(running, running.memory.from_integers(addresses, bases), run, written)

        return perform

    def _perform(
        self, running: RunningKernel, pointers: Addresses, run: "_Run", written: Bits | None
    ) -> None:
        verb, size = self.operation.verb, self.operation.itemsize
        nbytes = size * self.count
        if (misaligned := pointers % np.uint64(nbytes)).any():
            raise invalid(
                verb, f"is misaligned: an address is {misaligned.max()} past a multiple of {nbytes}"
            )
        ranks = _counterparts(running, verb, pointers, nbytes) if self.is_multimem else [pointers]
        words = np.array(ranks)[..., None] + np.arange(0, nbytes, size, dtype=np.uint64)

        def in_order(real: Addresses) -> Array | None:
            _C.bridge.fence()
            found = run(real)
            _C.bridge.fence()
            return found

        operation = self.operation._replace(written=None if self.kind.format else written)
        running.perform(operation, words, None, in_order)

    def _pieces(self, words: Addresses) -> tuple[Addresses, np.dtype[Any]]:
        """Up to 16 bytes move in one piece, since programs put a flag and its data in a vector."""
        size = self.operation.itemsize
        nbytes = min(size * self.count, 16)
        return words[..., :: nbytes // size], np.dtype("c16" if nbytes == 16 else f"u{nbytes}")

    def load(self, words: Addresses) -> Array:
        return elements.load(*self._pieces(words)).view(self.kind.unsigned).reshape(words.shape)

    def store(self, words: Addresses, bits: Bits) -> None:
        values = np.broadcast_to(bits, words.shape).astype(self.kind.unsigned, order="C")
        addresses, piece = self._pieces(words)
        elements.store(addresses, values.view(piece))


#: This makes an access and returns what it read. The words' axes are rank, lane and word.
_Run = Callable[[Addresses], Array | None]
_Performer = Callable[[Lanes, Chosen, _Run, Bits | None], None]


def _counterparts(running: RunningKernel, verb: str, pointers: Addresses, nbytes: int) -> Addresses:
    """Turns pointers into a multicast into a row of pointers for each rank."""
    place = running.memory.region_at(lowest := int(pointers.min()))
    if place is None or place[0].multicast is None:
        what = place[0].full_name if place else f"the address {lowest:#x}"
        raise invalid(
            verb,
            f"needs a multicast address, but was given {what}. On the CPU a handle's "
            "multicast_ptr is 0, except under `symmem emulate --multicast`",
        )
    (region, first), handle = place, place[0].multicast
    if len(np.unique(tags_of(pointers))) > 1:
        raise invalid(verb, "cannot be interpreted with addresses of several tensors in one block")
    offsets = pointers - np.uint64(lowest)
    replace(region, multicast=None).check(verb, first, first + int(offsets.max()) + nbytes)
    starts = np.array(handle.buffers, np.uint64)[:, None]
    return running.memory.from_integers(starts + np.uint64(first) + offsets, starts)


def _decode(
    statement: Statement, instruction: Instruction, orders: Sequence[str], types: Sequence[str]
) -> _Access:
    """Takes the modifiers that all the instructions share."""
    is_multimem = statement.opcode == "multimem"
    statement.take("global")
    if statement.take("L2::cache_hint"):
        statement.operands.pop()
    statement.modifiers[:] = [
        each
        for each in statement.modifiers
        if each not in _HINTS and not each.startswith(("L1::", "L2::"))
    ]
    order = statement.take(*orders)
    if instruction not in ("ld", "st"):
        order = order or "relaxed"
        scope = statement.take(*_SCOPES) or ("sys" if is_multimem else "gpu")
    elif order:
        scope = statement.require(*_SCOPES)
        statement.take("mmio")
    else:
        order, scope = (
            "relaxed" if statement.take("weak", "volatile") == "volatile" else None,
            "sys",
        )
    count = int((statement.take("v2", "v4", "v8") or "v1")[1:])
    if instruction in ("ld", "st") and not is_multimem and statement.take("b128"):
        kind, count = B64, 2
    else:
        kind = take_type(statement, *types)
    stores, order = instruction != "ld", order and _ORDERS[order]
    operation = MemoryOp(statement.name, kind.width // 8, stores, order, scope, instruction)
    if order != "relaxed":
        operation = operation.asking_for_order(of_floats=kind.format is not None)
    return _Access(statement, operation, kind, count, is_multimem)


def _load(statement: Statement, reduce: Callable[[DataType, Bits], Bits] | None = None) -> Step:
    access = _decode(statement, "ld", ("relaxed", "acquire"), NUMBERS)
    dest, address = statement.expect(2)
    write, perform = access.dest(dest), access.at(address)

    def step(lanes: Lanes, chosen: Chosen) -> None:
        def run(words: Addresses) -> Array:
            bits = (found := access.load(words)).astype(np.uint64)
            write(lanes, chosen, reduce(access.kind, bits) if reduce else bits[0])
            return found

        perform(lanes, chosen, run, None)

    return step


def _store(statement: Statement) -> Step:
    access = _decode(statement, "st", ("relaxed", "release"), NUMBERS)
    address, source = statement.expect(2)
    read, perform = access.source(source), access.at(address)

    def step(lanes: Lanes, chosen: Chosen) -> None:
        bits = read(lanes, chosen)
        perform(lanes, chosen, lambda words: access.store(words, bits), bits)

    return step


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values) < _SMALLEST_NORMAL, values * 0, values)


def _combined(function: Function, kind: DataType, left: Bits, right: Bits) -> Bits:
    return kind.bits(function(kind.values(left), kind.values(right)))


_UPDATES: dict[str, Function] = {
    **{name: BINARY[name] for name in ("add", "min", "max")},
    **LOGIC,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, np.uint64(0), old + np.uint64(1)),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - np.uint64(1)),
}
_REDUCTIONS = ("add", "min", "max", *LOGIC)
_WORDS = tuple(name for name in NUMBERS if TYPES[name].width > 8)


def _types_for(update: str) -> Sequence[str]:
    return _WORDS if update in BINARY else [name for name in _WORDS if name in INTEGERS]


def _update(words: Addresses, kind: DataType, function: Function, operands: Bits) -> Array:
    """Changes each word atomically. Of several lanes on one word, one succeeds in each round."""
    operands, addresses = np.broadcast_to(operands, words.shape).ravel(), words.ravel()
    olds, left = elements.load(addresses, kind.unsigned), np.arange(words.size)
    while len(left):
        expected = olds[left]
        new = _combined(function, kind, expected.astype(np.uint64), operands[left])
        olds[left] = found = compat.compare_and_swap(
            addresses[left], expected, new.astype(olds.dtype)
        )
        left = left[found != expected]
    return olds.reshape(words.shape)


def _atomic(statement: Statement, *, returns: bool) -> Step:
    name = statement.require(*_REDUCTIONS, "inc", "dec", *("exch", "cas") * returns)
    statement.take("noftz")
    instructions: dict[str, Instruction] = {"cas": "cas", "exch": "exch"}
    instruction = instructions.get(name, "atom") if returns else "red"
    orders = ("relaxed", "release", *("acquire", "acq_rel") * returns)
    access = _decode(statement, instruction, orders, _types_for(name))
    operands = statement.expect(2 + returns + (name == "cas"))
    write, perform = access.dest(operands[0]) if returns else None, access.at(operands[returns])
    reads = [access.source(each) for each in operands[returns + 1 :]]
    kind, function = access.kind, _UPDATES.get(name)
    if (name, kind.name) == ("add", "f32"):  # This one alone flushes subnormal numbers.
        function = lambda old, addend: _flushed(_flushed(old) + _flushed(addend))  # noqa: E731

    def step(lanes: Lanes, chosen: Chosen) -> None:
        values = [read(lanes, chosen) for read in reads]

        def run(words: Addresses) -> Array | None:
            if function:
                olds = _update(words, kind, function, *values)
            else:
                olds = compat.compare_and_swap(
                    words, *(v[None].astype(kind.unsigned) for v in values)
                )
            if write is None:
                return None
            write(lanes, chosen, olds[0].astype(np.uint64))
            return olds

        perform(lanes, chosen, run, values[-1])

    return step


def _multimem(statement: Statement) -> Step:
    form = statement.require("ld_reduce", "st", "red")
    if form != "ld_reduce":
        return _store(statement) if form == "st" else _atomic(statement, returns=False)
    name, is_wide = statement.require(*_REDUCTIONS), statement.take("acc::f32")
    if name in LOGIC and not {"b32", "b64"} & {*statement.modifiers}:
        raise statement.error("needs .b32 or .b64")

    def reduce(kind: DataType, ranks: Bits) -> Bits:
        if is_wide:
            return kind.bits(functools.reduce(_UPDATES[name], kind.values(ranks).astype("f4")))
        return functools.reduce(functools.partial(_combined, _UPDATES[name], kind), ranks)

    return _load(statement, reduce)


def _fence(statement: Statement) -> Step:
    statement.expect(0)
    if statement.take("proxy"):  # It orders one thread's accesses, which are in order here.
        statement.require("alias", "async")
        statement.take("global")
        return lambda *_: None
    if statement.opcode == "membar":
        order, scope = "sc", statement.require("cta", "gl", "sys").replace("gl", "gpu")
    else:
        order = statement.take("sc", "acq_rel", "acquire", "release") or "acq_rel"
        scope = statement.require(*_SCOPES)

    def step(lanes: Lanes, chosen: Chosen) -> None:
        _C.bridge.fence()
        current(statement.name).checker.memory_fence(statement.name, _ORDERS[order], scope)

    return step


DECODERS: dict[str, Callable[[Statement], Step]] = {
    "ld": _load,
    "st": _store,
    "atom": functools.partial(_atomic, returns=True),
    "red": functools.partial(_atomic, returns=False),
    "multimem": _multimem,
    "fence": _fence,
    "membar": _fence,
}
