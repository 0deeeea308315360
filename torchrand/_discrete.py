"""The discrete distributions."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from . import _checks
from ._checks import PROBABILITY, Device, Rule, Size
from ._law import Law, Param, in_place
from ._source import Source
from ._window import Window

BITS = Law("bits", {}, dtypes=(torch.int32,), default_dtype=torch.int32)


def bits(
    size: Size,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """The raw stream: each position's first 32-bit word, as int32."""
    return BITS.draw((), size, dtype, device, generator, key, window)


bits_ = in_place(bits)


BERNOULLI = Law("bernoulli", {"p": PROBABILITY}, dtypes=_checks.REAL)


def bernoulli(
    p: Param = 0.5,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """1 with probability exactly `p`, else 0, in any real dtype."""
    return BERNOULLI.draw((p,), size, dtype, device, generator, key, window)


bernoulli_ = in_place(bernoulli)


_COUNTS = (*_checks.FLOATING, *_checks.INTEGER)


def _check_fits(name: str) -> Callable[..., None]:
    def check(function: str, dtype: torch.dtype, first: float, *_: float) -> None:
        if first > _checks.largest(dtype):
            raise _checks.bad_value(function, name, f"be in the range of {dtype}", first)

    return check


_TRIALS = Rule("be a whole number from 0 to 2**53", lambda x: 0 <= x <= 2**53 and x % 1 == 0)
BINOMIAL = Law(
    "binomial", {"count": _TRIALS, "prob": PROBABILITY}, check=_check_fits("count"), dtypes=_COUNTS
)


def binomial(
    count: Param,
    prob: Param,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """The successes in `count` trials of probability `prob`. The time does not grow with count."""
    return BINOMIAL.draw((count, prob), size, dtype, device, generator, key, window)


binomial_ = in_place(binomial)


_MEAN = Rule("be in [0, 1e16]", lambda x: 0 <= x <= 1e16)
POISSON = Law("poisson", {"rate": _MEAN}, check=_check_fits("rate"), dtypes=_COUNTS)


def poisson(
    rate: Param,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Poisson with mean `rate`. The time does not grow with the rate."""
    return POISSON.draw((rate,), size, dtype, device, generator, key, window)


poisson_ = in_place(poisson)


_CHANCE = Rule("be in [1e-300, 1]", lambda x: 1e-300 <= x <= 1)
GEOMETRIC = Law("geometric", {"p": _CHANCE}, dtypes=_COUNTS)


def geometric(
    p: Param,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """The number of the first success, from 1, in trials of probability `p`."""
    return GEOMETRIC.draw((p,), size, dtype, device, generator, key, window)


geometric_ = in_place(geometric)
