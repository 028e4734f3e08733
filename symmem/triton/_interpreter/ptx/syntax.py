"""Parses the text of a snippet into statements, whose registers and labels are resolved."""

import re
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ...._base.errors import InvalidArgumentError
from ..regions import invalid

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
#: LLVM replaces ``${0}`` with an operand, ``${:uid}`` with a number, and ``$$`` with a dollar.
_ESCAPE = re.compile(r"\$\$|\$\{:uid\}|\$\{(\d+)(?::\w+)?\}")
_TOKEN = re.compile(r"\d+\.\d*(?:[eE][-+]?\d+)?|[\w%$.](?:[\w$.]|::)*|\S")
_INTEGER = re.compile(r"(0[xX][\da-fA-F]+|0[bB][01]+|(0[0-7]*)|[1-9]\d*)U?")
_FLOAT_BITS = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_NUMBERED = re.compile(r"(.*\D)(0|[1-9]\d*)")

WARP_SIZE = 32


@dataclass(frozen=True)
class Register:
    """The first slots are the operands of the call, ``$0`` and so on."""

    slot: int
    #: This is a predicate with a ``!`` before it.
    is_negated: bool = False


@dataclass(frozen=True)
class Constant:
    value: int | float
    #: A float that was written in hexadecimal has these bits.
    bits: int | None = None


@dataclass(frozen=True)
class Name:
    """A special register, a label, or the sink ``_``."""

    text: str


@dataclass(frozen=True)
class Address:
    base: "Operand"
    offset: int


@dataclass(frozen=True)
class Vector:
    """``{a, b}``, ``p|q``, or the halves of a 128-bit register."""

    items: tuple["Operand", ...]


Operand: TypeAlias = Register | Constant | Name | Address | Vector


@dataclass
class _Scope:
    outer: "_Scope | None" = None
    registers: dict[str, Operand] = field(default_factory=dict)
    #: ``.reg .b32 r<4>`` declares a prefix. This gives the count and the type.
    prefixes: dict[str, tuple[int, str]] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)


@dataclass
class Statement:
    """One instruction. Whoever decodes it takes the modifiers that it knows, and none may stay."""

    text: str
    #: The opcode with its modifiers.
    name: str
    opcode: str
    modifiers: list[str]
    operands: list[Operand]
    guard: Operand | None
    scope: _Scope

    def error(self, what: str) -> InvalidArgumentError:
        return invalid(f"the PTX instruction {self.name}", what)

    def unsupported(self, part: str) -> InvalidArgumentError:
        return self.error(f"cannot be interpreted: symmem does not know {part}")

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is among the choices."""
        found = next((each for each in self.modifiers if each in choices), None)
        if found:
            self.modifiers.remove(found)
        return found

    def require(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        expected = ", ".join(f".{each}" for each in choices)
        raise self.error(f"cannot be interpreted: it needs one of {expected}")

    def expect(self, count: int) -> list[Operand]:
        if len(self.operands) != count:
            raise self.error(f"has {len(self.operands)} operands, but takes {count}")
        return self.operands

    def target(self) -> int:
        """The index of the statement at which a branch goes on."""
        (label,) = self.expect(1)
        scope: _Scope | None = self.scope
        while scope and isinstance(label, Name):
            if label.text in scope.labels:
                return scope.labels[label.text]
            scope = scope.outer
        raise self.error("names no label of this snippet")


class Parser:
    def __init__(self, text: str, operands: Sequence[int]) -> None:
        """``operands`` has the slots of ``$0``, ``$1`` and so on."""
        text = _ESCAPE.sub(lambda found: f"${found[1]}" if found[1] else "__", text)
        self._text = _COMMENT.sub(" ", text)
        self._places = [each.span() for each in _TOKEN.finditer(self._text)]
        self._tokens = deque(self._text[start:end] for start, end in self._places)
        self._scope = _Scope(registers={f"${n}": Register(at) for n, at in enumerate(operands)})
        self._statements: list[Statement] = []
        self._first_word = ""
        #: How many registers there are so far.
        self.slots = len(operands)

    def parse(self) -> list[Statement]:
        while self._tokens:
            self._first_word = self._tokens[0]
            self._statement()
        if self._scope.outer:
            raise invalid("the inline PTX", "has a { that is not closed")
        return self._statements

    def _error(self, what: str) -> InvalidArgumentError:
        return invalid("the inline PTX", f"cannot be interpreted at {self._first_word}: {what}")

    def _next(self) -> str:
        if not self._tokens:
            raise self._error("it ends before the ;")
        return self._tokens.popleft()

    def _accept(self, token: str) -> bool:
        if found := bool(self._tokens) and self._tokens[0] == token:
            self._tokens.popleft()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._error(f"expected {token}, but found {self._next()}")

    def _statement(self) -> None:
        start, _ = self._places[-len(self._tokens)]
        guard = self._operand() if self._accept("@") else None
        word = self._first_word = self._next()
        if word == "{":
            self._scope = _Scope(self._scope)
        elif word == "}" and self._scope.outer:
            self._scope = self._scope.outer
        elif word == ".reg" or word.startswith(".reg."):
            self._declaration(word.removeprefix(".reg") or self._next())
        elif self._accept(":"):
            self._scope.labels[word] = len(self._statements)
        elif word[0].isalpha():
            opcode, *modifiers = word.split(".")
            operands = [] if self._accept(";") else self._operands(";")
            text = " ".join(self._text[start : self._places[-len(self._tokens) - 1][1]].split())
            self._statements.append(
                Statement(text, word, opcode, modifiers, operands, guard, self._scope)
            )
        elif word != ";":
            raise self._error("expected an instruction, a label or .reg")

    def _declaration(self, kind: str) -> None:
        if kind.startswith(".v"):
            raise self._error("symmem does not know vector registers; write {a, b}")
        while True:
            name = self._next()
            if self._accept("<"):
                self._scope.prefixes[name] = self._integer(), kind
                self._expect(">")
            else:
                self._scope.registers[name] = self._new_register(kind)
            if not self._accept(","):
                return self._expect(";")

    def _new_register(self, kind: str) -> Operand:
        if kind == ".b128":
            return Vector((self._new_register(".b64"), self._new_register(".b64")))
        self.slots += 1
        return Register(self.slots - 1)

    def _named(self, name: str) -> Operand:
        numbered = _NUMBERED.fullmatch(name)
        scope: _Scope | None = self._scope
        while scope:
            if numbered and name not in scope.registers:
                count, kind = scope.prefixes.get(numbered[1], (0, ""))
                if int(numbered[2]) < count:
                    scope.registers[name] = self._new_register(kind)
            if name in scope.registers:
                return scope.registers[name]
            scope = scope.outer
        return Constant(WARP_SIZE) if name == "WARP_SZ" else Name(name)

    def _operands(self, end: str) -> list[Operand]:
        operands = [self._operand()]
        while self._accept(","):
            operands.append(self._operand())
        self._expect(end)
        return operands

    def _operand(self) -> Operand:
        word = self._next()
        if word == "{":
            return Vector(tuple(self._operands("}")))
        if word == "[":
            base, offset = self._operand(), 0
            while not self._accept("]"):
                self._accept("+")
                offset += self._integer()
            return Address(base, offset)
        if word in "!-":
            match word, self._operand():
                case "!", Register(slot):
                    return Register(slot, is_negated=True)
                case "-", Constant(value, None):
                    return Constant(-value)
            raise self._error(f"{word} cannot come before that operand")
        if word[0].isdigit():
            return self._constant(word)
        named = self._named(word)
        return Vector((named, self._operand())) if self._accept("|") else named

    def _constant(self, word: str) -> Constant:
        if found := _INTEGER.fullmatch(word):
            return Constant(int(found[1], 8 if found[2] else 0))
        if _FLOAT_BITS.fullmatch(word):
            (value,) = struct.unpack(f">{word[1].lower()}", bytes.fromhex(word[2:]))
            return Constant(value, int(word[2:], 16))
        try:
            return Constant(float(word))
        except ValueError:
            raise self._error(f"{word} is not a number") from None

    def _integer(self) -> int:
        match self._operand():
            case Constant(int() as value):
                return value
        raise self._error("expected an integer constant")
