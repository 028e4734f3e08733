"""Reads sizes, durations and switches as people type them, and writes figures for messages."""

import math
import numbers
import re
from collections.abc import Sequence
from fractions import Fraction

from .errors import InvalidArgumentError

_QUANTITY = re.compile(
    r"\+?((?:\d[\d_]{0,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d\d?)?)\s*([a-z]*)"
)

_BYTE_UNITS: dict[str, Fraction] = {"": Fraction(1)} | {
    unit: Fraction(scale)
    for unit, scale in [("b", 1), ("byte", 1), ("bytes", 1)]
    + [(f"{prefix}b", 1000**power) for power, prefix in enumerate("kmgt", 1)]
    + [
        (prefix + suffix, 1024**power)
        for power, prefix in enumerate("kmgt", 1)
        for suffix in ("", "i", "ib")
    ]
}

_TIME_UNITS: dict[str, Fraction] = {
    unit: scale
    for units, scale in [
        (["ms"], Fraction(1, 1000)),
        (["", "s", "sec", "secs", "second", "seconds"], Fraction(1)),
        (["m", "min", "mins", "minute", "minutes"], Fraction(60)),
        (["h", "hour", "hours"], Fraction(3600)),
    ]
    for unit in units
}

_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(
    ["0", "false", "no", "off"], False
)

# This is longer than any job, and short enough for every clock that a timeout is handed to.
_LONGEST_TIMEOUT = 10.0 * 365 * 24 * 3600


def _positive(value: object, name: str, units: dict[str, Fraction], example: str) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name} must be a number or text, not {type(value).__name__}")
    amount = Fraction(0)
    if not isinstance(value, str):
        if isinstance(value, int):
            amount = Fraction(value)
        elif math.isfinite(value):
            amount = Fraction(float(value))
    elif (match := _QUANTITY.fullmatch(value.strip().lower())) and match[2] in units:
        amount = Fraction(match[1].replace("_", "")) * units[match[2]]
    if amount <= 0:
        raise InvalidArgumentError(f"{name} is {value!r}; expected a positive {example}")
    return amount


def parse_bytes(value: object, name: str) -> int:
    """KB, MB, GB and TB are powers of 1000; KiB and the bare K, and so on, are powers of 1024."""
    return math.ceil(_positive(value, name, _BYTE_UNITS, 'size, such as 4096, "512 MB" or "4GiB"'))


def parse_seconds(value: object, name: str) -> float:
    """Accepts a number, text with a unit or, as torch.distributed does, a ``timedelta``."""
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    seconds = _positive(value, name, _TIME_UNITS, 'time, such as 30, "500 ms" or "2min"')
    return float(min(seconds, Fraction(_LONGEST_TIMEOUT)))


def parse_switch(value: object, name: str) -> bool:
    if not isinstance(value, int | str):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise InvalidArgumentError(
            f"{name} is {value!r}; expected one of {', '.join(_SWITCHES)}"
        ) from None


def format_bytes(nbytes: int) -> str:
    """Returns text such as ``"400 B"`` or ``"1.5 MiB"``."""
    if abs(nbytes) < 1024:
        return f"{nbytes} B"
    power = min((abs(nbytes).bit_length() - 1) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def count_of(number: int, noun: str) -> str:
    """Returns text such as ``"1 allocation"`` or ``"3 allocations"``."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def name_ranks(ranks: Sequence[int]) -> str:
    """Returns text such as ``"rank 1, rank 2"`` or, for many ranks, ``"ranks 0-511, 600"``."""
    if len(ranks) <= 4:
        return ", ".join(f"rank {rank}" for rank in ranks)
    members = set(ranks)
    firsts = [rank for rank in sorted(members) if rank - 1 not in members]
    lasts = [rank for rank in sorted(members) if rank + 1 not in members]
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"ranks {', '.join(runs)}"
