"""Stochastic rounding. Gradients pass straight through, as they do through a cast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._checks import Rule
from ._effect import Effect
from ._source import Source
from ._window import Window

_FLOATS = (*_checks.FLOATING, *_checks.FLOAT8)
_TARGETS = (torch.bfloat16, torch.float16, torch.float32, *_checks.FLOAT8)


class _Target(Rule):
    schema_type = "ScalarType"

    def check(self, function: str, name: str, value: object, dtype: object = None) -> Any:
        _checks.check_dtype(function, name, value, _TARGETS)
        return value

    def is_plain(self, value: object, dtype: torch.dtype) -> bool:
        return type(value) is torch.dtype and value in _TARGETS


_ROUND = Effect(
    "stochastic_round",
    {"dtype": _Target("be a narrow floating dtype", bool)},
    sampler="stochastic_round",
    constants=lambda _: (),
    partial=lambda _, v, __: v,
    dtype=lambda _, numbers: numbers[0],
    input_dtypes=_FLOATS,
)


def stochastic_round(
    input: Tensor,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """`input` as `dtype`, rounded up or down at random so that its mean is exactly `input`."""
    return _ROUND.apply((input,), (dtype,), (generator, key, window), out=out)


_ADD = Effect(
    "stochastic_add",
    {"alpha=1.0": Rule(_checks.FINITE.needs, _checks.FINITE.holds)},
    sampler="stochastic_add",
    constants=lambda alpha: (alpha,),
    partial=lambda name, v, arguments: v if name == "input" else v * arguments["alpha"],
    others=["other"],
    dtype=lambda inputs, _: inputs[0].dtype,
    input_dtypes=_FLOATS,
)


def stochastic_add_(
    tensor: Tensor,
    other: Tensor | float,
    *,
    alpha: float = 1.0,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """tensor += alpha * other, rounded stochastically, with no temporary."""
    if isinstance(tensor, Tensor) and (not isinstance(other, Tensor) or other.dim() == 0):
        if not isinstance(other, Tensor):
            number = _checks.NOT_NAN.check("stochastic_add_", "other", other)
            other = torch.full((), number, dtype=torch.float64, device=tensor.device)
        other = other.to(tensor.device)
    inputs: Any = tensor, other
    return _ADD.apply(
        inputs, (alpha,), (generator, key, window), inplace=True, function="stochastic_add_"
    )
