"""Random changes to a tensor beyond the dropouts. None keeps its noise for backward."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._checks import NON_NEGATIVE, PROBABILITY, Rule
from ._continuous import NORMAL
from ._dropout import DROPOUT, rescaling
from ._effect import Effect
from ._source import Source
from ._window import Window


def _expanded(function: str, input: Tensor, name: str, other: Tensor) -> Tensor:
    """`input`, at the shape to which it and `other` broadcast."""
    _checks.check_tensor(function, "input", input, _checks.FLOATING)
    _checks.check_tensor(function, name, other, _checks.FLOATING)
    input = input.to(other.dtype) if input.dim() == 0 < other.dim() else input
    shape = _checks.broadcast(function, {"input": input.shape, name: other.shape})
    return input if input.shape == shape else input.expand(shape)


def _dropout_add_partial(name: str, v: Tensor, arguments: dict[str, Any]) -> Tensor:
    return DROPOUT.again((v,), (arguments["p"],), arguments) if name == "input" else v


_DROPOUT_ADD = Effect(
    "dropout_add",
    {"p": PROBABILITY},
    sampler="dropout_add",
    constants=lambda p: (p, rescaling(p)),
    partial=_dropout_add_partial,
    others=["residual"],
)


def dropout_add(
    input: Tensor,
    residual: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """residual + dropout(input), in one pass."""
    wide = _expanded("dropout_add", input, "residual", residual)
    mask = None if wide is input else input.shape
    if mask is not None and window is not None:
        raise _checks.bad_value(
            "dropout_add", "input", "have the window's block shape", tuple(mask)
        )
    result = _DROPOUT_ADD.apply(
        (wide, residual), (p,), (generator, key, window), training=training, mask_shape=mask
    )
    return result if training else residual + result


def _merge_partial(name: str, v: Tensor, arguments: dict[str, Any]) -> Tensor:
    zero = v.new_zeros(())
    pair = (v, zero) if name == "input" else (zero.expand(v.shape), v)
    return _MERGE.again(pair, (arguments["p"],), arguments)


_MERGE = Effect(
    "merge",
    {"p": PROBABILITY},
    sampler="merge",
    constants=lambda p: (p,),
    partial=_merge_partial,
    others=["other"],
)


def merge(
    input: Tensor,
    other: Tensor,
    p: float = 0.5,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Each element from `other` with probability `p`, else from `input`."""
    wide = _expanded("merge", input, "other", other)
    return _MERGE.apply((wide, other), (p,), (generator, key, window))


BELOW_ONE = Rule("be in [0, 1)", lambda x: 0 <= x < 1)
_GAUSSIAN_DROPOUT: Effect = Effect(
    "gaussian_dropout",
    {"p": BELOW_ONE},
    sampler="gaussian_noise",
    constants=lambda p: (math.sqrt(p / (1 - p)), 1.0),
    partial=lambda _, v, arguments: _GAUSSIAN_DROPOUT.again((v,), (arguments["p"],), arguments),
)


def gaussian_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """input * N(1, sqrt(p / (1 - p))), which has the mean and variance of dropout."""
    return _GAUSSIAN_DROPOUT.apply((input,), (p,), (generator, key, window), training=training)


_GAUSSIAN_NOISE = Effect(
    "gaussian_noise",
    {"std": NON_NEGATIVE},
    sampler="gaussian_noise",
    constants=lambda std: (std, 0.0),
    partial=lambda _, v, __: v,
)


def gaussian_noise(
    input: Tensor,
    std: float | Tensor,
    training: bool = True,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """input + N(0, std). A tensor `std` broadcasts to the input, and gets a gradient."""
    if not isinstance(std, Tensor) or not training:
        number = 0.0 if isinstance(std, Tensor) else std
        return _GAUSSIAN_NOISE.apply(
            (input,), (number,), (generator, key, window), training=training
        )
    _checks.check_tensor("gaussian_noise", "input", input, _checks.FLOATING)
    dtype = torch.promote_types(input.dtype, torch.float32)
    noise = NORMAL.draw(
        (0.0, std), input.shape, dtype, input.device, generator, key, window, "gaussian_noise"
    )
    return (input.to(dtype) + noise).to(input.dtype)
