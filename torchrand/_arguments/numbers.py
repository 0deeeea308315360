"""Checks the type of an argument that is a number or a flag."""

import operator
from numbers import Real

import torch
from torch import Tensor

from .dtypes import INTEGER
from .errors import bad_type, bad_value


def as_number(function: str, name: str, value: object) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        value = value.item()
    elif type(value).__name__ == "ndarray" and value.shape == ():  # type: ignore[attr-defined]
        value = value.item()  # type: ignore[attr-defined]
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat | Real):
        raise bad_type(function, name, "a real number", value)
    try:
        return float(value)
    except OverflowError:
        raise bad_value(function, name, "fit in a float", value) from None


def as_integer(function: str, name: str, value: object) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    whole = value.dtype in INTEGER and value.dim() == 0 if isinstance(value, Tensor) else True
    if isinstance(value, bool) or not whole or not hasattr(value, "__index__"):
        raise bad_type(function, name, "an integer", value)
    return operator.index(value)


def as_count(function: str, name: str, value: object) -> int:
    count = as_integer(function, name, value)
    if count < 0:
        raise bad_value(function, name, "not be negative", count)
    if type(count) is int and not torch.compiler.is_dynamo_compiling() and count > 2**63 - 8:
        raise bad_value(function, name, "be at most 2**63 - 8", count)
    return count


def check_flag(function: str, name: str, value: object) -> None:
    if not isinstance(value, int) and type(value).__name__ not in ("bool", "bool_"):
        raise bad_type(function, name, "a bool", value)
