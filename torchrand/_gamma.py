"""Gamma, and the laws that are made of gammas.

Their gradients are implicit (Figurnov, Mohamed and Mnih, 2018): a gamma draw moves with its
concentration as the quantile at that draw does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import _checks, _dtensor, _private
from ._checks import NOT_NAN, RATE, Device, Rule, Size
from ._law import Law, Param, in_place
from ._operator import Operator, define_composite
from ._softmax import softmax
from ._source import Source, check_source
from ._window import Window

Draw = Callable[..., Tensor]
_CONCENTRATION = Rule("be in [1e-30, 1e30]", lambda x: 1e-30 <= x <= 1e30)


def _run_log_slope(out: Tensor, log_x: Tensor, concentration: Tensor) -> None:
    a, x = concentration.to(out.device, out.dtype).expand(out.shape), log_x.clamp(min=-30).exp()
    near_zero = (torch.digamma(a + 1) - log_x) / a  # where P(X < x) = x^a / gamma(a + 1)
    torch.where(log_x < -30, near_zero, _private.standard_gamma_grad(a, x) / x, out=out)


def _no_second_derivative(*_: object) -> Tensor:
    raise NotImplementedError(
        "torchrand: draws made of gammas have no second derivative by a concentration"
    )


# The derivative of log x by the concentration, for a standard gamma x that may be too small to
# hold. It is an operator because torch's part has no fake kernel and no vmap rule.
_log_slope = Operator(
    "_log_gamma_slope",
    "Tensor log_x, Tensor concentration",
    check=lambda log_x, _: _checks.check_tensor("gamma", "log_x", log_x, (torch.float64,)),
    allocate=lambda log_x, _: torch.empty_like(log_x),
    run=_run_log_slope,
    partial=_no_second_derivative,
)


def _gamma_slope(draw: Draw, name: str, concentration: Tensor, rate: Tensor) -> Tensor:
    x = draw(GAMMA, concentration, rate).double()
    return (
        -x / rate
        if name == "rate"
        else x * _log_slope(x.log() + rate.double().log(), concentration)
    )


GAMMA = Law("gamma", {"concentration": _CONCENTRATION, "rate": RATE}, slope=_gamma_slope)


def gamma(
    concentration: Param,
    rate: Param = 1.0,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Gamma: the density is proportional to x^(concentration - 1) exp(-rate x)."""
    return GAMMA.draw((concentration, rate), size, dtype, device, generator, key, window)


gamma_ = in_place(gamma)


def _beta_slope(draw: Draw, name: str, *params: Tensor) -> Tensor:
    logs = [draw(_BETA_PART, *params, part).double() for part in (0.0, 1.0)]
    spread = torch.sigmoid(logs[0] - logs[1]) * torch.sigmoid(logs[1] - logs[0])
    if name == "concentration1":
        return spread * _log_slope(logs[0], params[0])
    return -spread * _log_slope(logs[1], params[1])


_BOTH = {"concentration1": _CONCENTRATION, "concentration0": _CONCENTRATION}
_BETA_PART = Law("_beta_part", {**_BOTH, "part": NOT_NAN})
BETA = Law("beta", _BOTH, slope=_beta_slope)


def beta(
    concentration1: Param,
    concentration0: Param,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Beta: the density is proportional to x^(concentration1 - 1) (1 - x)^(concentration0 - 1)."""
    return BETA.draw((concentration1, concentration0), size, dtype, device, generator, key, window)


beta_ = in_place(beta)


_LOG_GAMMA: Law = Law(
    "_log_gamma",
    {"concentration": _CONCENTRATION},
    slope=lambda draw, _, a: _log_slope(draw(_LOG_GAMMA, a), a),
)


def _dirichlet(
    key: Tensor, size: Sequence[int], concentration: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    return dirichlet(concentration, size, dtype=dtype, key=key)


define_composite(
    "dirichlet",
    "Tensor key, SymInt[] size, Tensor concentration, ScalarType? dtype=None",
    _dirichlet,
)


def dirichlet(
    concentration: Tensor | Sequence[float],
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Dirichlet over the last dimension of `concentration`. `size` is the batch shape."""
    _dtensor.refuse("dirichlet", window, concentration)
    if isinstance(concentration, list | tuple):
        numbers = [_checks.as_number("dirichlet", "concentration", x) for x in concentration]
        concentration = torch.tensor(numbers, dtype=torch.float64)
        dtype = dtype or torch.get_default_dtype()
    weights = _checks.check_rows("dirichlet", "concentration", concentration, _checks.REAL)
    dtype = dtype or _LOG_GAMMA.dtype_of([weights])
    _checks.check_dtype("dirichlet", "dtype", dtype, _checks.FLOATING)
    rows = weights.shape[:-1] if size is None else _checks.as_shape("dirichlet", "size", size)
    check_source("dirichlet", generator, key, rows)
    shape = *rows, weights.shape[-1]
    logs = _LOG_GAMMA.draw(
        (weights,), shape, torch.float64, device, generator, key, None, "dirichlet"
    )
    return softmax(logs, 1.0, dtype, True)
