"""randint, whose parameters are integers and whose signatures are torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from .._arguments.devices import Device
from .._arguments.docstrings import IN_PLACE, LIKE, documented
from .._arguments.dtypes import FLOATING, INTEGER, exact_range
from .._arguments.errors import bad_value
from .._arguments.numbers import as_integer
from .._arguments.options import LikeOptions, Options, Unpack, refuse_keywords
from .._arguments.shapes import Size, Sizes
from .._arguments.window import Window
from .._elementwise.distribution import Distribution
from .._elementwise.fill_operators import Param
from .._operators.launch import Key
from .._sources.source import Generators


class _IntegerDistribution(Distribution):
    """The operators and the kernel take a `high` of 2**63 as -2**63."""

    number_type, param_dtype = "SymInt", torch.int64
    param_dtypes = tuple(dtype for dtype in INTEGER if dtype is not torch.uint64)

    def as_known(self, params: Sequence[Param], dtype: torch.dtype) -> list[float | None]:
        """The entry cannot read a symbolic size. A guard keeps a valid one from being fixed."""
        numbers = super().as_known(_wrapped(params), dtype)
        if any([isinstance(x, torch.SymInt) for x in numbers]):
            (low, high), (least, greatest) = params, exact_range(dtype)
            is_valid = any([x is None for x in numbers]) or least <= low < high <= greatest + 1
            return [None if x is None or is_valid else int(x) for x in numbers]
        return numbers

    def as_tensors(self, params: Sequence[Param]) -> list[Tensor]:
        return super().as_tensors(_wrapped(params))

    def call(
        self, target: Tensor | None, key: Key, shape: Sizes, params: Sequence[Param], *rest: Any
    ) -> Tensor:
        return super().call(target, key, shape, _wrapped(params), *rest)


def _wrapped(params: Sequence[Param]) -> list[Param]:
    return [-p if type(p) is int and p == 2**63 else p for p in params]


RANDINT = _IntegerDistribution(
    "randint",
    "low",
    "high",
    read=as_integer,
    dtypes=(*INTEGER, *FLOATING, torch.bool),
    default_dtype=torch.int64,
)


class _Bounds(TypedDict, total=False):
    low: int | Tensor
    high: int | Tensor


class _RandintOptions(_Bounds, Options, total=False):
    size: Size


class _RandintLikeOptions(_Bounds, LikeOptions):
    pass


def _as_bound(function: str, name: str, bound: object) -> int | Tensor:
    return bound if isinstance(bound, Tensor) else as_integer(function, name, bound)


def _bounds(function: str, given: Sequence[object], keywords: _Bounds) -> tuple[Param, Param]:
    """(low, high), from `high` or `low, high`, by position or taken out of the keywords."""
    if keywords:
        first = [keywords.pop("low")] if "low" in keywords else []
        given = [*first, *given, keywords.pop("high")] if "high" in keywords else [*first, *given]
    if len(given) not in (1, 2):
        raise TypeError(f"torchrand.{function} takes high, or low and high")
    low, high = given[0] if len(given) == 2 else 0, given[-1]
    if type(low) is not int or type(high) is not int:
        low, high = _as_bound(function, "low", low), _as_bound(function, "high", high)
    if type(low) is int and not -(2**63) <= low < 2**63:
        raise bad_value(function, "low", "leave a range of int64 values", low)
    if type(high) is int and not -(2**63) < high <= 2**63:
        raise bad_value(function, "high", "leave a range of int64 values", high)
    return low, high


@documented()
def randint(
    *bounds_and_size: Size,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[_RandintOptions],
) -> Tensor:
    """Draws integers uniformly from [low, high), as `torch.randint` does.

    Args:
        *bounds_and_size: `high, size` or `low, high, size`, by position or by name. The bounds may
            be integer tensors, and `low` is 0 by default.

    Returns:
        The draws, as int64 or in any other dtype that holds the range exactly.

    Example:
        >>> tr.randint(1, 7, (5,), key=tr.key(1))
        tensor([6, 6, 4, 5, 5])
    """
    named = "size" in options or "high" in options
    if not named and len(bounds_and_size) < 2:
        raise TypeError("torchrand.randint takes (high, size) or (low, high, size)")
    size = options.pop("size", None) if named else bounds_and_size[-1]
    bounds = _bounds("randint", bounds_and_size if named else bounds_and_size[:-1], options)
    return RANDINT.draw(bounds, size, dtype, device, generator, key, window, out, options)


@documented(IN_PLACE)
def randint_(
    tensor: Tensor,
    *bounds: int | Tensor,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **named_bounds: Unpack[_Bounds],
) -> Tensor:
    """Fills a tensor with the values that `randint` gives for its shape and dtype.

    Args:
        *bounds: `high`, or `low` and `high`. They may be integer tensors.
        **named_bounds: `low` and `high`, by name.

    Example:
        >>> tr.randint_(torch.empty(5), 1, 7, key=tr.key(1))
        tensor([6., 6., 4., 5., 5.])
    """
    params = _bounds("randint_", bounds, named_bounds)
    refuse_keywords("randint_", named_bounds)
    return RANDINT.fill(params, tensor, generator, key, window)


@documented(LIKE)
def randint_like(
    input: Tensor,
    *bounds: int | Tensor,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[_RandintLikeOptions],
) -> Tensor:
    """Draws integers uniformly from [low, high), as `torch.randint_like` does.

    Args:
        *bounds: `high`, or `low` and `high`, by position or by name. They may be integer tensors.

    Example:
        >>> tr.randint_like(torch.empty(5), 10, key=tr.key(1))
        tensor([8., 8., 5., 7., 6.])
    """
    params = _bounds("randint_like", bounds, options)
    return RANDINT.draw_like(
        "randint_like", params, input, dtype, device, generator, key, window, options
    )
