"""Reduces the pieces that a rank has received, with the same rules as on the CPU."""

import torch

# torch can do little with these, so their bits are worked on as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_REAL = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


def reduce_rows(rows: torch.Tensor, dtype: torch.dtype, op: str) -> torch.Tensor:
    """Combines rows of bytes that hold elements of ``dtype``, and returns one such row."""
    if dtype is torch.bool:
        dtype, op = torch.uint8, "max" if op in ("sum", "max") else "min"
    unsigned = dtype in _SIGNED
    values = rows.view(_SIGNED.get(dtype) or _REAL.get(dtype, dtype))
    if op in ("min", "max"):
        result = _extreme(values, op, unsigned=unsigned)
    elif values.is_floating_point():
        wide = torch.promote_types(values.dtype, torch.float32)
        result = values.prod(0, dtype=wide) if op == "prod" else values.sum(0, dtype=wide)
        result = result / len(values) if op == "avg" else result
    elif op == "prod":
        result = values.prod(0)
    else:
        result = values.sum(0)
        if op == "avg":
            result = _quotient(result.to(values.dtype), len(values), unsigned=unsigned)
    return result.to(values.dtype).view(torch.uint8)


def _extreme(values: torch.Tensor, op: str, *, unsigned: bool) -> torch.Tensor:
    if not unsigned:
        return values.amin(0) if op == "min" else values.amax(0)
    sign = torch.iinfo(values.dtype).min  # Flipping it puts unsigned numbers in signed order.
    return _extreme(values ^ sign, op, unsigned=False) ^ sign


def _quotient(total: torch.Tensor, count: int, *, unsigned: bool) -> torch.Tensor:
    if not unsigned:
        return torch.div(total.long(), count, rounding_mode="trunc")
    # Half of the number fits the signed type, and its quotient is at most one short when doubled.
    half = (total >> 1) & torch.iinfo(total.dtype).max
    quotient = half // count * 2
    return quotient + (total - quotient * count >= count)
