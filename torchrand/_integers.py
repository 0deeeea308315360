"""randint, whose parameters are integers and whose signatures are torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._checks import Rule
from ._factories import create, create_like
from ._law import Into, Law
from ._source import Source
from ._window import Window


def exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """The least and greatest of the run of int64 values that `dtype` holds exactly."""
    if dtype.is_floating_point:
        return -int(2 / torch.finfo(dtype).eps), int(2 / torch.finfo(dtype).eps)
    if dtype is torch.bool:
        return 0, 1
    return torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 1)


class _Bound(Rule):
    def check(self, function: str, name: str, value: object, dtype: object = None) -> int:
        return _checks.as_integer(function, name, value)


class _IntegerLaw(Law):
    """The operators and the kernel take a `high` of 2**63 as -2**63."""

    number_type, number_code, param_dtype = "SymInt", "q", torch.int64
    param_dtypes = tuple(dtype for dtype in _checks.INTEGER if dtype is not torch.uint64)

    def as_tensors(self, params: Sequence[Any]) -> list[Tensor]:
        return super().as_tensors(_wrapped(params))

    def call(self, target: Any, key: Tensor, shape: Any, params: Any, *rest: Any) -> Tensor:
        return super().call(target, key, shape, _wrapped(params), *rest)


def _wrapped(params: Sequence[Any]) -> list[Any]:
    return [-p if type(p) is int and p == 2**63 else p for p in params]


def _check_range(function: str, dtype: torch.dtype, low: int, high: int) -> None:
    least, greatest = exact_range(dtype)
    if low >= high:
        raise _checks.bad_value(function, "low", f"be less than high={high}", low)
    if low < least:
        raise _checks.bad_value(function, "low", f"be at least {least} for {dtype}", low)
    if high > greatest + 1:
        raise _checks.bad_value(function, "high", f"be at most {greatest + 1} for {dtype}", high)


_BOUND = _Bound("be an integer", bool)
RANDINT = _IntegerLaw(
    "randint",
    {"low": _BOUND, "high": _BOUND},
    check=_check_range,
    dtypes=(*_checks.INTEGER, *_checks.FLOATING, torch.bool),
    default_dtype=torch.int64,
)


def _bounds(function: str, given: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """(low, high), from `high` or `low, high`, by position or by name."""
    values = [keywords.pop("low")] if "low" in keywords else []
    values += [*given, keywords.pop("high")] if "high" in keywords else given
    if len(values) not in (1, 2):
        raise TypeError(f"torchrand.{function} takes high, or low and high")
    low, high = [0, *values][-2:]
    for name, bound in (("low", low), ("high", high)):
        if type(bound) is int and not -(2**63) + (name == "high") <= bound < 2**63 + (
            name == "high"
        ):
            raise _checks.bad_value(function, name, "leave a range of int64 values", bound)
    return low, high


def randint(
    *bounds_and_size: Any,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **keywords: Any,
) -> Tensor:
    """randint(high, size) or randint(low, high, size): uniform integers in [low, high).

    The bounds may be integer tensors. It takes the keywords of torch.randint too.
    """
    named = "size" in keywords or "high" in keywords
    if not named and len(bounds_and_size) < 2:
        raise TypeError("torchrand.randint takes (high, size) or (low, high, size)")
    size = keywords.pop("size", None) if named else bounds_and_size[-1]
    bounds = _bounds("randint", bounds_and_size if named else bounds_and_size[:-1], keywords)
    return create("randint", RANDINT, bounds, size, (generator, key, window), **keywords)


def randint_(
    tensor: Tensor,
    *bounds: Any,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **keywords: Any,
) -> Tensor:
    """Fills `tensor` with integers in [0, high) or [low, high), and returns it."""
    params = _bounds("randint_", bounds, keywords)
    if keywords:
        raise TypeError(f"torchrand.randint_ takes no keyword {', '.join(keywords)}")
    return RANDINT.draw(params, Into(tensor), None, None, generator, key, window)


def randint_like(
    input: Tensor,
    *bounds: Any,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **keywords: Any,
) -> Tensor:
    """Integers in [0, high) or [low, high). It takes the keywords of torch.randint_like too."""
    params = _bounds("randint_like", bounds, keywords)
    return create_like("randint_like", RANDINT, params, input, (generator, key, window), **keywords)
