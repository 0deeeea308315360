"""Gamma, and the distributions that are made of gammas.

Their gradients are implicit (Figurnov, Mohamed and Mnih, 2018): a gamma draw moves with its
concentration as the quantile at that draw does.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._arguments.devices import Device, as_device
from .._arguments.docstrings import FILL, ON_ROWS, documented, in_place_of
from .._arguments.dtypes import FLOATING, REAL, as_dtype
from .._arguments.numbers import as_number
from .._arguments.options import Options, Unpack
from .._arguments.shapes import Size, as_shape, check_broadcasts
from .._arguments.tensors import check_rows
from .._arguments.window import Window
from .._elementwise.distribution import Distribution
from .._elementwise.dtensor import refuse_blocks
from .._elementwise.fill_operators import Param
from .._operators.library import define_composite
from .._operators.operator import Operator
from .._operators.through_cpu import whole_on_cpu
from .._record.listening import listed_as
from .._sources.source import AnyGenerator, Generators, parse_source
from .._torch import private
from .chunked import in_pieces, suits_pieces
from .continuous import Draw
from .softmax import softmax


def _run_log_derivative(out: Tensor, log_x: Tensor, concentration: Tensor) -> None:
    a, x = concentration.to(out.device, out.dtype).expand(out.shape), log_x.clamp(min=-30).exp()
    near_zero = (torch.digamma(a + 1) - log_x) / a  # where P(X < x) = x^a / gamma(a + 1)
    torch.where(log_x < -30, near_zero, private.standard_gamma_grad(a, x) / x, out=out)


def _no_second_derivative(*_: object) -> Tensor:
    raise NotImplementedError(
        "torchrand: draws made of gammas have no second derivative by a concentration"
    )


# The derivative of log x by the concentration, for a standard gamma x that may be too small to
# hold. It is an operator because torch's part has no fake kernel and no vmap rule.
_log_derivative = Operator(
    "_log_gamma_slope",  # the name that compiled backward graphs hold, in torch's caches too
    "Tensor log_x, Tensor concentration",
    allocate=lambda log_x, _: torch.empty_like(log_x),
    run=_run_log_derivative,
    derivative=_no_second_derivative,
)


def _gamma_derivative(draw: Draw, name: str, concentration: Tensor, rate: Tensor) -> Tensor:
    x = draw(GAMMA, concentration, rate).double()
    if name == "rate":
        return -x / rate
    return x * _log_derivative(x.log() + rate.double().log(), concentration)


GAMMA = Distribution("gamma", "concentration", "rate", derivative=_gamma_derivative)


@documented(FILL)
def gamma(
    concentration: Param,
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
    """Draws from the gamma distribution, of density x^(concentration - 1) exp(-rate x), scaled.

    Args:
        concentration: The shape, in [1e-30, 1e30].
        rate: The reciprocal of the scale. It must be positive.

    Returns:
        The draws. Implicit gradients reach the parameters that are tensors.

    Example:
        >>> tr.gamma(2.5, size=3, key=tr.key(1))
        tensor([4.5233, 4.5810, 2.5013])
    """
    return GAMMA.draw(
        (concentration, rate), size, dtype, device, generator, key, window, out, options
    )


@in_place_of(gamma)
def gamma_(
    tensor: Tensor,
    concentration: Param,
    rate: Param = 1.0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `gamma` gives for its shape and dtype."""
    return GAMMA.fill((concentration, rate), tensor, generator, key, window)


def _beta_derivative(draw: Draw, name: str, *params: Tensor) -> Tensor:
    logs = [draw(_BETA_PART, *params, part).double() for part in (0.0, 1.0)]
    spread = torch.sigmoid(logs[0] - logs[1]) * torch.sigmoid(logs[1] - logs[0])
    if name == "concentration1":
        return spread * _log_derivative(logs[0], params[0])
    return -spread * _log_derivative(logs[1], params[1])


_BOTH = "concentration1", "concentration0"
_BETA_PART = Distribution("_beta_part", *_BOTH, "part")
BETA = Distribution("beta", *_BOTH, derivative=_beta_derivative)


@documented(FILL)
def beta(
    concentration1: Param,
    concentration0: Param,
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
    """Draws from the beta distribution, which lies inside (0, 1).

    Args:
        concentration1: The power of x in the density, plus 1. It is in [1e-30, 1e30].
        concentration0: The same for 1 - x.

    Returns:
        The draws. Implicit gradients reach the parameters that are tensors.

    Example:
        >>> tr.beta(2, 5, size=3, key=tr.key(1))
        tensor([0.4383, 0.3414, 0.1871])
    """
    return BETA.draw(
        (concentration1, concentration0), size, dtype, device, generator, key, window, out, options
    )


@in_place_of(beta)
def beta_(
    tensor: Tensor,
    concentration1: Param,
    concentration0: Param,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `beta` gives for its shape and dtype."""
    return BETA.fill((concentration1, concentration0), tensor, generator, key, window)


_LOG_GAMMA: Distribution = Distribution(
    "_log_gamma",
    "concentration",
    derivative=lambda draw, _, a: _log_derivative(draw(_LOG_GAMMA, a), a),
)


@documented(ON_ROWS)
@whole_on_cpu("concentration")
def dirichlet(
    concentration: Tensor | Sequence[float],
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Draws probability vectors from the Dirichlet distribution.

    Like `gumbel_softmax`, it takes a large draw a few rows at a time. It has no window.

    Args:
        concentration: The concentrations, along the last dimension, in [1e-30, 1e30].
        size: The batch shape. By default it is that of `concentration`.
        dtype: The result's dtype. By default it is that of `concentration`.
        device: The result's device. By default it is that of `concentration`.

    Returns:
        A tensor of shape `(*size, classes)`, whose rows sum to 1. Of two or more classes, each lies
        inside (0, 1).

    Example:
        >>> tr.dirichlet([3.0, 1.0, 1.0], key=tr.key(1))
        tensor([0.6228, 0.2746, 0.1026])
    """
    function = "dirichlet"
    refuse_blocks(function, window, concentration)
    if isinstance(concentration, list | tuple):
        numbers = [as_number(function, "concentration", x) for x in concentration]
        device = torch.empty(0).device if device is None else device
        concentration = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        options: Any = {"dtype": dtype or torch.get_default_dtype(), "device": device}
        return dirichlet(concentration, size, **options, generator=generator, key=key)
    weights = check_rows(function, "concentration", concentration, REAL)
    dtype = as_dtype(function, "dtype", dtype or _LOG_GAMMA.dtype_of([weights]), FLOATING)
    rows = weights.shape[:-1] if size is None else as_shape(function, "size", size)
    source = parse_source(function, generator, key)
    source.check_rows(rows)
    shape = *rows, weights.shape[-1]
    place = weights.device if device is None else as_device(function, "device", device)
    if not suits_pieces(shape, -1, place, [weights], source):
        return _normalised(dtype, device, shape, generator, key, None, weights)
    check_broadcasts(function, "concentration", weights.shape, shape)
    out = torch.empty(shape, dtype=dtype, device=place)
    _LOG_GAMMA.check_values(function, [weights], torch.float64)
    draw = partial(_normalised, dtype, place)
    return in_pieces(draw, out, len(rows), [weights], source)


def _normalised(
    dtype: torch.dtype,
    device: Device | None,
    shape: Sequence[int],
    generator: AnyGenerator,
    key: Tensor | None,
    window: Window | None,
    weights: Tensor,
) -> Tensor:
    with listed_as(dtype=dtype):
        logs = _LOG_GAMMA.draw(
            (weights,), shape, torch.float64, device, generator, key, window, function="dirichlet"
        )
    return softmax(logs, 1.0, dtype, bool(weights.shape[-1] > 1))  # a single class is surely 1


define_composite(
    "dirichlet",
    "Tensor key, SymInt[] size, Tensor concentration, ScalarType? dtype=None",
    dirichlet,
)
