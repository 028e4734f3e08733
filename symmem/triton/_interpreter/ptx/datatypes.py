"""PTX's types. A register holds 64 bits, and each instruction's type says how to read them."""

from dataclasses import dataclass

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from ..numbers import formats
from ..numbers.formats import Array
from .syntax import Statement

Bits = NDArray[np.uint64]


def split(bits: Bits, width: int, count: int) -> Bits:
    """Adds a last axis with the ``count`` lowest fields of ``width`` bits."""
    shifts = np.arange(0, count * width, width, dtype=np.uint64)
    return bits[..., None] >> shifts & np.uint64((1 << width) - 1)


def join(fields: Bits, width: int) -> Bits:
    """Undoes ``split``."""
    shifts = np.arange(0, fields.shape[-1] * width, width, dtype=np.uint64)
    return np.asarray(np.bitwise_or.reduce(fields << shifts, axis=-1))


@dataclass(frozen=True)
class DataType:
    name: str
    width: int
    #: A float's format. A type such as ``.bf16x2`` packs two of it.
    format: tl.dtype | None = None

    @property
    def is_signed(self) -> bool:
        return self.name[0] == "s"

    @property
    def unsigned(self) -> np.dtype[np.unsignedinteger]:
        """How memory holds it."""
        return np.dtype(f"u{self.width // 8}")

    def extended(self, bits: Bits) -> Bits:
        """Drops the bits beyond the width, and extends the rest to 64 again."""
        if self.width == 64:
            return bits
        if self.is_signed:
            return bits.astype(f"i{self.width // 8}").astype(np.uint64)
        return bits & np.uint64((1 << self.width) - 1)

    def values(self, bits: Bits) -> Array:
        """Integers have 64 bits. Floats gain a last axis, for those that are packed."""
        if self.format is None:
            return self.extended(bits).view(np.int64) if self.is_signed else self.extended(bits)
        width = self.format.primitive_bitwidth
        fields = split(bits, width, self.width // width).astype(f"u{width // 8}")
        return formats.decode(fields, self.format) if width == 16 else fields.view(f"f{width // 8}")

    def bits(self, values: Array) -> Bits:
        """Undoes ``values``. An integer wraps, and a float is rounded."""
        if self.format is None:
            return self.extended(values.astype(np.uint64, copy=False))
        rounded = formats.encode(values, self.format)
        return join(formats.bits_of(rounded).astype(np.uint64), self.format.primitive_bitwidth)


INTEGERS = tuple(f"{kind}{width}" for kind in "bus" for width in (8, 16, 32, 64))
_FORMATS = {"f16": tl.float16, "bf16": tl.bfloat16, "f32": tl.float32, "f64": tl.float64}

TYPES = {
    "pred": DataType("pred", 1),
    **{name: DataType(name, int(name[1:])) for name in INTEGERS},
    **{name: DataType(name, each.primitive_bitwidth, each) for name, each in _FORMATS.items()},
    **{f"{name}x2": DataType(f"{name}x2", 32, _FORMATS[name]) for name in ("f16", "bf16")},
}
NUMBERS = tuple(name for name in TYPES if name != "pred")
PREDICATE, U32, B64 = TYPES["pred"], TYPES["u32"], TYPES["b64"]


def take_type(statement: Statement, *choices: str) -> DataType:
    """Removes the statement's first type that is among the choices."""
    if name := statement.take(*choices):
        return TYPES[name]
    if not statement.modifiers:
        raise statement.error("has no type")
    raise statement.unsupported(f"{statement.opcode} with .{statement.modifiers[-1]}")
