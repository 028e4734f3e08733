"""The registers of a snippet's *lanes*, which are the runs of it that one call makes."""

import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import bases
from ..launch import RunningKernel, current
from .datatypes import Bits, DataType
from .syntax import WARP_SIZE, Constant, Name, Operand, Register, Statement

#: The lanes that run an instruction.
Chosen: TypeAlias = NDArray[np.intp]

#: An H100 has this many multiprocessors. Programs are dealt to them in turn.
_MULTIPROCESSORS = 132


class Lanes:
    def __init__(self, slots: int, count: int, threads: NDArray[np.intp] | None) -> None:
        self.count = count
        #: The thread that runs each lane, if the snippet may depend on that.
        self.threads = threads
        self.registers = np.zeros((slots, count), np.uint64)
        #: Registers hold real addresses. These are their ``bases``, or 0 where none is known.
        self.bases = np.zeros((slots, count), np.uint64)

    def bases_of(self, operand: Operand, chosen: Chosen) -> Bits:
        if not isinstance(operand, Register):
            return np.zeros(len(chosen), np.uint64)
        known: Bits = self.bases[operand.slot][chosen]
        if known.all():
            return known
        return np.where(known, known, bases.own(self.registers[operand.slot][chosen]))


Reader: TypeAlias = Callable[[Lanes, Chosen], Bits]
Writer: TypeAlias = Callable[[Lanes, Chosen, Bits], None]
#: A decoded instruction.
Step: TypeAlias = Callable[[Lanes, Chosen], None]


def _multiprocessor(kernel: RunningKernel) -> int:
    index = np.ravel_multi_index(kernel.programs.program, kernel.grid, order="F")
    return int(index) % _MULTIPROCESSORS


#: Triton lays a program's threads out along x.
_OF_THE_PROGRAM: dict[str, Callable[[RunningKernel], int]] = {
    **dict.fromkeys(("%tid.y", "%tid.z"), lambda _: 0),
    **dict.fromkeys(("%ntid.y", "%ntid.z"), lambda _: 1),
    "%ntid.x": lambda kernel: kernel.num_warps * WARP_SIZE,
    "%ctaid.x": lambda kernel: kernel.programs.program[0],
    "%ctaid.y": lambda kernel: kernel.programs.program[1],
    "%ctaid.z": lambda kernel: kernel.programs.program[2],
    "%nctaid.x": lambda kernel: kernel.grid[0],
    "%nctaid.y": lambda kernel: kernel.grid[1],
    "%nctaid.z": lambda kernel: kernel.grid[2],
    "%smid": _multiprocessor,
    "%nsmid": lambda _: _MULTIPROCESSORS,
    **dict.fromkeys(("%clock", "%clock64"), lambda _: time.monotonic_ns()),
    **dict.fromkeys(("%globaltimer", "%globaltimer_lo"), lambda _: time.time_ns()),
    "%globaltimer_hi": lambda _: time.time_ns() >> 32,
}
OF_THE_THREAD: dict[str, Callable[[NDArray[np.intp]], NDArray[np.intp]]] = {
    "%tid.x": lambda threads: threads,
    "%laneid": lambda threads: threads % WARP_SIZE,
    "%warpid": lambda threads: threads // WARP_SIZE,
}


def _bits_of(statement: Statement, constant: Constant, kind: DataType) -> int:
    if kind.format is not None and kind.width >= 32 and kind.name[-2:] != "x2":
        return int(kind.bits(np.array([[constant.value]], np.float64))[0])
    bits = constant.value if constant.bits is None else constant.bits
    if kind.format is not None or isinstance(bits, float):
        raise statement.error(f"cannot take {constant.value} as a .{kind.name}")
    return int(bits != 0) if kind.width == 1 else bits % 2**64


def _unknown(statement: Statement, operand: Operand) -> Exception:
    if isinstance(operand, Name):
        return statement.unsupported(f"{operand.text}, and the snippet has no such register")
    return statement.error(f"cannot take a {type(operand).__name__.lower()} there")


def reader(statement: Statement, operand: Operand, kind: DataType) -> Reader:
    """``kind`` matters only to a constant. The bits beyond its width are not cleared."""
    match operand:
        case Register(slot, is_negated=False):
            return lambda lanes, chosen: lanes.registers[slot][chosen]
        case Register(slot):
            return lambda lanes, chosen: lanes.registers[slot][chosen] ^ np.uint64(1)
        case Constant():
            bits = _bits_of(statement, operand, kind)
            return lambda _, chosen: np.full(len(chosen), bits, np.uint64)
        case Name(text) if text in _OF_THE_PROGRAM:
            special = _OF_THE_PROGRAM[text]
            return lambda _, chosen: np.full(len(chosen), special(current(text)), np.uint64)
        case Name(text) if text in OF_THE_THREAD:

            def of_the_thread(lanes: Lanes, chosen: Chosen) -> Bits:
                assert lanes.threads is not None
                return OF_THE_THREAD[text](lanes.threads[chosen]).astype(np.uint64)

            return of_the_thread
    raise _unknown(statement, operand)


def writer(statement: Statement, operand: Operand) -> Writer:
    if operand == Name("_"):
        return lambda *_: None
    if not isinstance(operand, Register):
        raise _unknown(statement, operand)

    def write(lanes: Lanes, chosen: Chosen, bits: Bits) -> None:
        lanes.registers[operand.slot][chosen] = bits
        lanes.bases[operand.slot][chosen] = 0

    return write
