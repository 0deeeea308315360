"""Random changes to a tensor beyond the dropouts. None keeps its noise for backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.constraints import requiring
from .._arguments.docstrings import PERTURBATION, documented
from .._arguments.dtypes import FLOATING
from .._arguments.errors import bad_value
from .._arguments.shapes import broadcast
from .._arguments.tensors import check_tensor
from .._arguments.window import Window
from .._elementwise.jagged import as_jagged, is_jagged, values_of
from .._elementwise.perturbation import Perturbation
from .._sources.source import Generators
from .continuous import NORMAL
from .dropout import DROPOUT


def _expanded(function: str, input: Tensor, name: str, other: Tensor) -> Tensor:
    """`input`, at the shape to which it and `other` broadcast."""
    are_tensors = isinstance(input, Tensor) and isinstance(other, Tensor)
    if are_tensors and (input.is_nested or other.is_nested or input.shape == other.shape):
        return input
    check_tensor(function, "input", input, FLOATING)
    check_tensor(function, name, other, FLOATING)
    input = input.to(other.dtype) if input.dim() == 0 < other.dim() else input
    shape = broadcast(function, {"input": input.shape, name: other.shape})
    return input if input.shape == shape else input.expand(shape)


def _promoted(inputs: Sequence[Tensor], _: object) -> torch.dtype:
    input, other = inputs
    if input.dtype is other.dtype or other.dim() == 0 < input.dim():
        return input.dtype
    return torch.promote_types(input.dtype, other.dtype)


def _dropout_add_derivative(i: int, v: Tensor, *call: Any) -> Tensor:
    return DROPOUT.draw_again(i, v, *call) if i == 0 else v


DROPOUT_ADD = Perturbation(
    "dropout_add",
    "p",
    sampler="dropout_add",
    constants=lambda p: DROPOUT.constants(p)[:2],
    derivative=_dropout_add_derivative,
    vanishes=True,
    others=["residual"],
    dtype=_promoted,
)


@documented(PERTURBATION)
def dropout_add(
    input: Tensor,
    residual: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Computes `residual + dropout(input)` in one pass, and so rounds half precision only once.

    Args:
        residual: A tensor that broadcasts with it.
        training: If False, nothing is drawn or dropped.

    Returns:
        The sum.

    Example:
        >>> tr.dropout_add(torch.ones(4), torch.full((4,), 10.0), key=tr.key(1))
        tensor([12., 10., 10., 10.])
    """
    wide = _expanded("dropout_add", input, "residual", residual)
    mask = None if wide is input else input.shape
    if mask is not None and window is not None:
        raise bad_value("dropout_add", "input", "have the window's block shape", tuple(mask))
    result = DROPOUT_ADD.apply(
        (wide, residual), (p,), generator, key, window, training=training, mask_shape=mask
    )
    return residual + wide if result is wide else result


def _merge_derivative(i: int, v: Tensor, *call: Any) -> Tensor:
    zero = v.new_zeros(())
    return _MERGE.draw_again(i, (v, zero) if i == 0 else (zero.expand(v.shape), v), *call)


_MERGE = Perturbation(
    "merge",
    "p",
    sampler="merge",
    constants=lambda p: (p,),
    derivative=_merge_derivative,
    others=["other"],
    dtype=_promoted,
)


@documented(PERTURBATION)
def merge(
    input: Tensor,
    other: Tensor,
    p: float = 0.5,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Takes each element from one of two tensors, at random.

    Args:
        other: A tensor that broadcasts with it.
        p: The probability that an element comes from `other`.

    Returns:
        The mixture.

    Example:
        >>> tr.merge(torch.zeros(6), torch.ones(6), key=tr.key(1))
        tensor([0., 1., 1., 1., 1., 1.])
    """
    wide = _expanded("merge", input, "other", other)
    return _MERGE.apply((wide, other), (p,), generator, key, window)


as_rate_below_one = requiring("be in [0, 1)", lambda x: 0 <= x < 1)
_GAUSSIAN_DROPOUT = Perturbation(
    "gaussian_dropout",
    "p",
    read=as_rate_below_one,
    sampler="gaussian_noise",
    constants=lambda p: (math.sqrt(p / (1 - p)) if 0 <= p < 1 else math.nan, 1.0),
    vanishes=True,
)


@documented(PERTURBATION)
def gaussian_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Multiplies by normal noise that has the mean and variance of a dropout mask.

    Args:
        p: The dropout's probability, below 1. The noise has the variance p / (1 - p).

    Example:
        >>> tr.gaussian_dropout(torch.ones(3), 0.5, key=tr.key(1))
        tensor([2.2279, 2.2518, 1.2166])
    """
    return _GAUSSIAN_DROPOUT.apply((input,), (p,), generator, key, window, training=training)


_GAUSSIAN_NOISE = Perturbation(
    "gaussian_noise",
    "std",
    sampler="gaussian_noise",
    constants=lambda std: (std, 0.0),
    derivative=lambda _, v, *__: v,
)


@documented(PERTURBATION)
def gaussian_noise(
    input: Tensor,
    std: float | Tensor,
    training: bool = True,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Adds normal noise with a mean of 0.

    Args:
        std: The noise's standard deviation. A tensor broadcasts to the input, and gets a gradient.

    Returns:
        The result.

    Example:
        >>> tr.gaussian_noise(torch.ones(3), 0.5, key=tr.key(1))
        tensor([1.6140, 1.6259, 1.1083])
    """
    if not isinstance(std, Tensor) or not training:
        number = 0.0 if isinstance(std, Tensor) else std
        return _GAUSSIAN_NOISE.apply((input,), (number,), generator, key, window, training=training)
    function = "gaussian_noise"
    if is_jagged(input):
        values, own = input.values(), values_of(function, "std", std, input)
        noisy = gaussian_noise(values, own, generator=generator, key=key, window=window)
        return as_jagged(noisy, input)
    check_tensor(function, "input", input, FLOATING)
    dtype = torch.promote_types(input.dtype, torch.float32)
    noise = NORMAL.draw(
        (0.0, std), input.shape, dtype, input.device, generator, key, window, function=function
    )
    return (input.to(dtype) + noise).to(input.dtype)
