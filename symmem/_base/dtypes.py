"""Tells the extension how torch's dtypes travel through DLPack."""

import torch

from .errors import InvalidArgumentError
from .extension import _C

_UNSIGNED = 1

# DLPack's type codes, most used first: the extension searches them in order.
_CODES = {
    "float32": 2,
    "bfloat16": 4,
    "float16": 2,
    "float64": 2,
    **dict.fromkeys(["int64", "int32", "int16", "int8"], 0),
    **dict.fromkeys(["uint8", "uint16", "uint32", "uint64"], _UNSIGNED),
    "bool": 6,
    **dict.fromkeys(["complex32", "complex64", "complex128"], 5),
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
    "float4_e2m1fn_x2": 17,
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _register() -> frozenset[torch.dtype]:
    dtypes = {name_of(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    for name, code in _CODES.items():
        lanes = 2 if name.endswith("_x2") else 1
        _C.register_dtype(dtypes[name], name, dtypes[name].itemsize, code, lanes, True)
    others = {name: dtypes[name] for name in dtypes.keys() - _CODES if not name.startswith("q")}
    for name, dtype in others.items():
        _C.register_dtype(dtype, name, dtype.itemsize, _UNSIGNED, 1, False)
    return frozenset(others.values()) | {dtypes[name] for name in _CODES}


_SUPPORTED = _register()


def checked(dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {type(dtype).__name__}")
    if dtype not in _SUPPORTED:
        raise InvalidArgumentError(
            f"dtype {dtype} needs a quantizer, which plain memory lacks; use an integer dtype"
        )
    return dtype


def restored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A dtype that DLPack lacks arrives as an unsigned integer of the same size."""
    return tensor if tensor.dtype is dtype else tensor.view(dtype)
