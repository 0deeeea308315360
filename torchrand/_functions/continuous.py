"""The continuous distributions, each with its derivatives by its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._arguments.devices import Device
from .._arguments.docstrings import FILL, documented, in_place_of
from .._arguments.options import Options, Unpack, refuse_keywords
from .._arguments.shapes import Size
from .._arguments.window import Window
from .._elementwise.complex_fill import OfParts
from .._elementwise.distribution import Distribution
from .._elementwise.fill_operators import Param
from .._operators.through_cpu import on_cpu
from .._sources.source import Generators

Draw = Callable[..., Tensor]


def _uniform_derivative(draw: Draw, name: str, low: Tensor, high: Tensor) -> Tensor:
    u = draw(UNIFORM, 0.0, 1.0)
    return u if name == "high" else 1 - u


UNIFORM = Distribution(
    "uniform", "low", "high", derivative=_uniform_derivative, of_parts=lambda *bounds: bounds
)


@documented(FILL)
def uniform(
    low: Param = 0.0,
    high: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws uniformly from [low, high). Equal bounds give `low`.

    Args:
        low: The lower bound, which can be drawn.
        high: The upper bound, which is never drawn.

    Example:
        >>> tr.uniform(-1, 1, size=3, key=tr.key(1))
        tensor([0.7805, 0.7894, 0.1715])
    """
    return UNIFORM.draw((low, high), size, dtype, device, generator, key, window, out, options)


@in_place_of(uniform, bounds="`from` and `to`, which are torch's names for `low` and `high`.")
def uniform_(
    tensor: Tensor,
    low: Param = 0.0,
    high: Param = 1.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **bounds: Param,
) -> Tensor:
    """Fills a tensor with the values that `uniform` gives for its shape and dtype."""
    if bounds:
        low, high = bounds.pop("from", low), bounds.pop("to", high)
        refuse_keywords("uniform_", bounds)
    return UNIFORM.fill((low, high), tensor, generator, key, window)


def _location_scale(
    name: str, location: str, scale: str, parts: OfParts | None = None
) -> Distribution:
    def derivative(draw: Draw, by: str, *_: Tensor) -> Tensor | float:
        return 1.0 if by == location else draw(distribution, 0.0, 1.0)

    distribution = Distribution(name, location, scale, derivative=derivative, of_parts=parts)
    return distribution


def _normal_parts(mean: Param, std: Param) -> tuple[Param, Param]:
    """As in torch, each part has the mean, and half of the variance."""
    return mean, (on_cpu(std).double() if isinstance(std, Tensor) else std) * math.sqrt(0.5)


NORMAL = _location_scale("normal", "mean", "std", _normal_parts)


@documented(FILL)
def normal(
    mean: Param = 0.0,
    std: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from the normal distribution.

    Args:
        mean: The mean.
        std: The standard deviation, which must not be negative.

    Example:
        >>> tr.normal(10, 2, size=3, key=tr.key(1))
        tensor([12.4558, 12.5037, 10.4331])
    """
    return NORMAL.draw((mean, std), size, dtype, device, generator, key, window, out, options)


@in_place_of(normal)
def normal_(
    tensor: Tensor,
    mean: Param = 0.0,
    std: Param = 1.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `normal` gives for its shape and dtype."""
    return NORMAL.fill((mean, std), tensor, generator, key, window)


def _log_normal_derivative(draw: Draw, name: str, mean: Tensor, std: Tensor) -> Tensor:
    x = draw(LOG_NORMAL, mean, std)
    return x if name == "mean" else x * draw(NORMAL, 0.0, 1.0)


LOG_NORMAL = Distribution("log_normal", "mean", "std", derivative=_log_normal_derivative)


@documented(FILL)
def log_normal(
    mean: Param = 1.0,
    std: Param = 2.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from the log-normal distribution, which is the exponential of a normal one.

    Args:
        mean: The mean of the logarithm.
        std: The standard deviation of the logarithm.

    Example:
        >>> tr.log_normal(0, 0.5, size=3, key=tr.key(1))
        tensor([1.8477, 1.8700, 1.1144])
    """
    return LOG_NORMAL.draw((mean, std), size, dtype, device, generator, key, window, out, options)


@in_place_of(log_normal)
def log_normal_(
    tensor: Tensor,
    mean: Param = 1.0,
    std: Param = 2.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `log_normal` gives for its shape and dtype."""
    return LOG_NORMAL.fill((mean, std), tensor, generator, key, window)


def _trunc_normal_derivative(draw: Draw, name: str, *params: Tensor) -> Tensor:
    """From F(x) = u: each bound pulls x by its share of the mass, times the densities' ratio.

    The rounded x says too little, so it is drawn again in float64, in deviations from the point of
    the interval that is nearest the mean.
    """
    mean, std, a, b = (param.double() for param in params)
    origin, std = mean.maximum(a).minimum(b).detach(), std + 1e-100
    # Past 1e4 deviations the terms cancel. The tail is exponential, so it can be moved in.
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


TRUNC_NORMAL = Distribution(
    "trunc_normal", "mean", "std", "a", "b", derivative=_trunc_normal_derivative
)


@documented(FILL)
def trunc_normal(
    mean: Param = 0.0,
    std: Param = 1.0,
    a: Param = -2.0,
    b: Param = 2.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from a normal distribution, given that the result lies in [a, b].

    Args:
        mean: The mean before truncation.
        std: The standard deviation before truncation.
        a: The least result, which may be -inf. It is not measured in deviations.
        b: The greatest result, which may be inf.

    Example:
        >>> tr.trunc_normal(0, 1, 5, 6, size=3, key=tr.key(1))
        tensor([5.4054, 5.4125, 5.1664])
    """
    return TRUNC_NORMAL.draw(
        (mean, std, a, b), size, dtype, device, generator, key, window, out, options
    )


@in_place_of(trunc_normal)
def trunc_normal_(
    tensor: Tensor,
    mean: Param = 0.0,
    std: Param = 1.0,
    a: Param = -2.0,
    b: Param = 2.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `trunc_normal` gives for its shape and dtype."""
    return TRUNC_NORMAL.fill((mean, std, a, b), tensor, generator, key, window)


EXPONENTIAL: Distribution = Distribution(
    "exponential", "rate", derivative=lambda draw, _, rate: -draw(EXPONENTIAL, rate) / rate
)


@documented(FILL)
def exponential(
    rate: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from the exponential distribution, whose density is rate exp(-rate x) for x > 0.

    Args:
        rate: The reciprocal of the mean. It must be positive.

    Example:
        >>> tr.exponential(2.0, size=3, key=tr.key(1))
        tensor([0.0581, 0.0556, 0.2675])
    """
    return EXPONENTIAL.draw((rate,), size, dtype, device, generator, key, window, out, options)


@in_place_of(exponential, lambd="`Tensor.exponential_`'s name for `rate`.")
def exponential_(
    tensor: Tensor,
    rate: Param = 1.0,
    *,
    lambd: Param | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `exponential` gives for its shape and dtype."""
    return EXPONENTIAL.fill((rate if lambd is None else lambd,), tensor, generator, key, window)


CAUCHY = _location_scale("cauchy", "median", "sigma")


@documented(FILL)
def cauchy(
    median: Param = 0.0,
    sigma: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from the Cauchy distribution, of density 1 / (1 + ((x - median) / sigma)^2), scaled.

    Args:
        median: The median.
        sigma: Half the distance between the quartiles. It must not be negative.

    Example:
        >>> tr.cauchy(size=3, key=tr.key(1))
        tensor([2.7847, 2.9113, 0.2760])
    """
    return CAUCHY.draw((median, sigma), size, dtype, device, generator, key, window, out, options)


@in_place_of(cauchy)
def cauchy_(
    tensor: Tensor,
    median: Param = 0.0,
    sigma: Param = 1.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `cauchy` gives for its shape and dtype."""
    return CAUCHY.fill((median, sigma), tensor, generator, key, window)


LAPLACE = _location_scale("laplace", "loc", "scale")


@documented(FILL)
def laplace(
    loc: Param = 0.0,
    scale: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from the Laplace distribution, of density exp(-abs(x - loc) / scale) / (2 scale).

    Args:
        loc: The mean.
        scale: The mean distance from `loc`, which must not be negative.

    Example:
        >>> tr.laplace(size=3, key=tr.key(1))
        tensor([1.5165, 1.5576, 0.1881])
    """
    return LAPLACE.draw((loc, scale), size, dtype, device, generator, key, window, out, options)


@in_place_of(laplace)
def laplace_(
    tensor: Tensor,
    loc: Param = 0.0,
    scale: Param = 1.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `laplace` gives for its shape and dtype."""
    return LAPLACE.fill((loc, scale), tensor, generator, key, window)


GUMBEL = _location_scale("gumbel", "loc", "scale")


@documented(FILL)
def gumbel(
    loc: Param = 0.0,
    scale: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from the Gumbel distribution, for which P(X < x) is exp(-exp(-(x - loc) / scale)).

    Args:
        loc: The mode.
        scale: The scale, which must not be negative.

    Example:
        >>> tr.gumbel(size=3, key=tr.key(1))
        tensor([2.1521, 2.1957, 0.6257])
    """
    return GUMBEL.draw((loc, scale), size, dtype, device, generator, key, window, out, options)


@in_place_of(gumbel)
def gumbel_(
    tensor: Tensor,
    loc: Param = 0.0,
    scale: Param = 1.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `gumbel` gives for its shape and dtype."""
    return GUMBEL.fill((loc, scale), tensor, generator, key, window)
