"""The continuous distributions, each with its derivatives by its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import _checks
from ._checks import FINITE, NON_NEGATIVE, NOT_NAN, RATE, Device, Size
from ._law import Law, Param, in_place
from ._source import Source
from ._window import Window

Draw = Callable[..., Tensor]


def _check_bounds(
    function: str, dtype: torch.dtype, names: str, low: float, high: float, closed: bool
) -> None:
    first, second = names.split()
    if low > high:
        raise _checks.bad_value(function, first, f"not exceed {second}={high}", low)
    limit = _checks.largest(dtype)
    least = _checks.at_least(low, dtype) if low <= limit and high >= -limit else math.nan
    if not (least < high or (closed and least == high) or (low == high and least == least)):
        needs = f"have a {dtype} value between them"
        raise _checks.bad_value(function, f"{first} and {second}", needs, f"{low} and {high}")


def _check_uniform(function: str, dtype: torch.dtype, low: float, high: float) -> None:
    for name, bound in (("low", low), ("high", high)):
        if abs(bound) > _checks.largest(dtype):
            raise _checks.bad_value(function, name, f"be in the range of {dtype}", bound)
    _check_bounds(function, dtype, "low high", low, high, closed=False)


def _uniform_slope(draw: Draw, name: str, low: Tensor, high: Tensor) -> Tensor:
    u = draw(UNIFORM, 0.0, 1.0)
    return u if name == "high" else 1 - u


UNIFORM = Law(
    "uniform", {"low": FINITE, "high": FINITE}, check=_check_uniform, slope=_uniform_slope
)


def uniform(
    low: Param = 0.0,
    high: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Uniform on [low, high); `low` if they are equal."""
    return UNIFORM.draw((low, high), size, dtype, device, generator, key, window)


uniform_ = in_place(uniform)


def _location_scale(name: str, location: str, scale: str) -> Law:
    def slope(draw: Draw, by: str, *_: Tensor) -> Tensor | float:
        return 1.0 if by == location else draw(law, 0.0, 1.0)

    law = Law(name, {location: FINITE, scale: NON_NEGATIVE}, slope=slope)
    return law


NORMAL = _location_scale("normal", "mean", "std")


def normal(
    mean: Param = 0.0,
    std: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Normal: the density is proportional to exp(-((x - mean) / std)^2 / 2)."""
    return NORMAL.draw((mean, std), size, dtype, device, generator, key, window)


normal_ = in_place(normal)


def _log_normal_slope(draw: Draw, name: str, mean: Tensor, std: Tensor) -> Tensor:
    x = draw(LOG_NORMAL, mean, std)
    return x if name == "mean" else x * draw(NORMAL, 0.0, 1.0)


LOG_NORMAL = Law("log_normal", {"mean": FINITE, "std": NON_NEGATIVE}, slope=_log_normal_slope)


def log_normal(
    mean: Param = 1.0,
    std: Param = 2.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """exp(normal(mean, std)): the parameters are those of the logarithm."""
    return LOG_NORMAL.draw((mean, std), size, dtype, device, generator, key, window)


log_normal_ = in_place(log_normal)


def _check_trunc_normal(function: str, dtype: torch.dtype, *params: float) -> None:
    _check_bounds(function, dtype, "a b", params[2], params[3], closed=True)


def _trunc_normal_slope(draw: Draw, name: str, *params: Tensor) -> Tensor:
    """From F(x) = u: each bound pulls x by its share of the mass, times the densities' ratio.

    The rounded x says too little, so it is drawn again in float64, in deviations from the point of
    the interval that is nearest the mean.
    """
    mean, std, a, b = (param.double() for param in params)
    origin, std = mean.maximum(a).minimum(b).detach(), std + 1e-100
    # Past 1e4 deviations the terms cancel. The law is exponential there, so it can be moved in.
    shrink = (1e4 * std / (mean - origin).abs()).clamp(1e-100, 1).detach()
    centre = (mean - origin) * shrink / std
    a, b = ((end.clamp(-1e100, 1e100) - origin) / (std * shrink) for end in (a, b))
    a, b = a.clamp(min=-1e100), b.clamp(max=1e100)
    t = draw(TRUNC_NORMAL, centre, 1.0, a, b, dtype=torch.float64)

    # The shares are 1 - u and u. Uniform(0, 1) has too few digits for the smaller one.
    log_u = -draw(EXPONENTIAL, 1.0, dtype=torch.float64)
    pull_a, pull_b = (
        torch.exp(log_share - (end - t) * ((end + t) / 2 - centre))
        for end, log_share in ((a, torch.log(-torch.expm1(log_u))), (b, log_u))
    )
    if name == "mean":
        return (1 - pull_a - pull_b) * shrink * shrink
    if name == "std":
        return (t - centre - pull_a * (a - centre) - pull_b * (b - centre)) * shrink
    return pull_a if name == "a" else pull_b


TRUNC_NORMAL = Law(
    "trunc_normal",
    {"mean": FINITE, "std": NON_NEGATIVE, "a": NOT_NAN, "b": NOT_NAN},
    check=_check_trunc_normal,
    slope=_trunc_normal_slope,
)


def trunc_normal(
    mean: Param = 0.0,
    std: Param = 1.0,
    a: Param = -2.0,
    b: Param = 2.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """normal(mean, std), given that it lies in [a, b]. Either bound may be infinite."""
    return TRUNC_NORMAL.draw((mean, std, a, b), size, dtype, device, generator, key, window)


trunc_normal_ = in_place(trunc_normal)


EXPONENTIAL: Law = Law(
    "exponential", {"rate": RATE}, slope=lambda draw, _, rate: -draw(EXPONENTIAL, rate) / rate
)


def exponential(
    rate: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Exponential: the density is rate exp(-rate x), for x > 0."""
    return EXPONENTIAL.draw((rate,), size, dtype, device, generator, key, window)


exponential_ = in_place(exponential)


CAUCHY = _location_scale("cauchy", "median", "sigma")


def cauchy(
    median: Param = 0.0,
    sigma: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Cauchy: the density is proportional to 1 / (1 + ((x - median) / sigma)^2)."""
    return CAUCHY.draw((median, sigma), size, dtype, device, generator, key, window)


cauchy_ = in_place(cauchy)


LAPLACE = _location_scale("laplace", "loc", "scale")


def laplace(
    loc: Param = 0.0,
    scale: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Laplace: the density is proportional to exp(-|x - loc| / scale)."""
    return LAPLACE.draw((loc, scale), size, dtype, device, generator, key, window)


laplace_ = in_place(laplace)


GUMBEL = _location_scale("gumbel", "loc", "scale")


def gumbel(
    loc: Param = 0.0,
    scale: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Gumbel: the distribution function is exp(-exp(-(x - loc) / scale))."""
    return GUMBEL.draw((loc, scale), size, dtype, device, generator, key, window)


gumbel_ = in_place(gumbel)
