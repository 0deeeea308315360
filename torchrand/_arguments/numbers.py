"""Numbers and flags, and the constraints on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor

from .dtypes import INTEGER
from .errors import bad_type, bad_value


@dataclass(frozen=True)
class Constraint:
    """What a number must satisfy. NaN satisfies no constraint.

    `needs` completes the error's sentence "p must ...". `in_float32` is what more is needed where
    the kernel computes in float32.
    """

    needs: str
    holds: Callable[[float], bool]
    in_float32: Constraint | None = None
    schema_type: ClassVar[str] = "float"

    def check(
        self, function: str, name: str, value: object, dtype: torch.dtype = torch.float64
    ) -> float:
        number = value if type(value) is float else as_number(function, name, value)
        # Compiled code leaves this to the operator, so that a symbolic number needs no guard.
        if not torch.compiler.is_dynamo_compiling():
            if not self.holds(value if type(value) is int else number):
                raise bad_value(function, name, self.needs, value)
            narrow = self.in_float32
            if narrow and dtype is not torch.float64 and not narrow.holds(number):
                raise bad_value(function, name, f"{narrow.needs} for {dtype}", value)
        return number


_FLOAT32_MAX = torch.finfo(torch.float32).max
_IN_FLOAT32 = Constraint("be in float32's range", lambda x: abs(x) <= _FLOAT32_MAX)
NOT_NAN = Constraint("be a number", lambda x: x == x)
FINITE = Constraint("be finite", lambda x: -math.inf < x < math.inf, _IN_FLOAT32)
NON_NEGATIVE = Constraint("be finite and not negative", lambda x: 0 <= x < math.inf, _IN_FLOAT32)
RATE = Constraint(
    "be finite and positive (2**-1022 or more)",
    lambda x: 2.0**-1022 <= x < math.inf,
    Constraint("be at least 2**-126", lambda x: x >= 2.0**-126),
)
PROBABILITY = Constraint("be in [0, 1]", lambda x: 0 <= x <= 1)


def as_number(function: str, name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        value = value.item()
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
