"""A heap's settings, from the arguments of ``init`` or else from the environment."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from .errors import InvalidArgumentError
from .extension import _C
from .units import parse_bytes, parse_seconds, parse_switch

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Settings:
    """A field is ``None`` if that setting was not given."""

    heap_limit: int | None = None
    timeout: float | None = None
    strict: bool | None = None
    early_checks: bool | None = None

    @staticmethod
    def from_arguments(
        heap_limit: object, timeout: object, strict: object, early_checks: object
    ) -> "Settings":
        return Settings(
            None if heap_limit is None else parse_bytes(heap_limit, "heap_limit"),
            None if timeout is None else parse_seconds(timeout, "timeout"),
            None if strict is None else parse_switch(strict, "strict"),
            None if early_checks is None else parse_switch(early_checks, "early_checks"),
        )

    def or_environment(self) -> "Settings":
        return Settings(
            _or_variable(self.heap_limit, "SYMMEM_HEAP_LIMIT", parse_bytes),
            _or_variable(self.timeout, "SYMMEM_TIMEOUT", parse_seconds),
            _or_variable(self.strict, "SYMMEM_STRICT", parse_switch),
            _or_variable(self.early_checks, "SYMMEM_EARLY_CHECKS", parse_switch),
        )

    def heap_options(self, memory: int) -> _C.HeapOptions:
        """Fills in defaults for what was not given. ``memory`` is the device's total."""
        limit = min(self.heap_limit or memory, _C.MAX_BYTES)
        return _C.HeapOptions(limit, self.timeout or DEFAULT_TIMEOUT, bool(self.strict))

    def check_unchanged(self, heap: _C.Heap, early_checks: bool | None = None) -> None:
        """Raises unless each setting that was given is the one that the open ``heap`` has.

        Only a GPU has ``early_checks``.
        """
        options = heap.options
        assert options is not None
        for name, asked, current in [
            ("heap_limit", self.heap_limit and min(self.heap_limit, _C.MAX_BYTES), options.limit),
            ("timeout", self.timeout, options.timeout),
            ("strict", self.strict, options.collective),
            ("early_checks", self.early_checks, early_checks),
        ]:
            if None not in (asked, current) and asked != current:
                raise InvalidArgumentError(
                    f"{name} is {asked}, but symmem is already running on {heap.device} with "
                    f"{name}={current}; call init() before the first use, or finalize() first"
                )


def _or_variable(given: T | None, name: str, parse: Callable[[object, str], T]) -> T | None:
    if given is not None:
        return given
    text = os.environ.get(name, "")
    return parse(text, name) if text.strip() else None
