"""The families of dtypes, and the values that each can hold."""

from collections.abc import Sequence
from typing import Any

import torch

from .errors import bad_type

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGER = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
REAL = (*FLOATING, *INTEGER, torch.bool)
# Each complex dtype, with the dtype of its real and imaginary parts.
COMPLEX = {
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
    torch.complex32: torch.float16,
}
_PYTHON_TYPES: dict[object, torch.dtype] = {
    float: torch.float64,
    int: torch.int64,
    bool: torch.bool,
    complex: torch.complex128,
}


def as_dtype(function: str, name: str, dtype: Any, allowed: Sequence[torch.dtype]) -> torch.dtype:
    """One of the `allowed` dtypes. As in torch, Python's own types name dtypes too."""
    if dtype is float or dtype is int or dtype is bool or dtype is complex:
        dtype = _PYTHON_TYPES[dtype]
    if dtype not in allowed:
        names = ", ".join([str(each).removeprefix("torch.") for each in allowed])
        raise bad_type(function, name, f"one of {names}", dtype)
    return dtype


def exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """The least and greatest of the run of int64 values that `dtype` holds exactly."""
    if dtype.is_floating_point:
        return -int(2 / torch.finfo(dtype).eps), int(2 / torch.finfo(dtype).eps)
    if dtype is torch.bool:
        return 0, 1
    return torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 1)
