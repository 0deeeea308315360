"""The dropouts. An element is dropped where bernoulli(p, mask_shape), from the same key, is 1."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from .._arguments.docstrings import PERTURBATION, documented
from .._arguments.shapes import Size
from .._arguments.window import Window
from .._elementwise.perturbation import Perturbation
from .._operators.derivatives import Derivative
from .._operators.launch import Key
from .._sources.source import Generators
from .._types import Args

_SELU_FLOOR = -1.7580993408473766  # what SELU gives at minus infinity


def _affine(p: float, scale: float, shift: float, fill: float) -> tuple[float, ...]:
    """The sampler's p, scale, shift and dropped value."""
    return p, scale, shift, (scale * fill if scale or math.isnan(fill) else 0.0) + shift


def _alpha(p: float) -> tuple[float, ...]:
    """Klambauer et al., "Self-normalizing neural networks", 2017: mean 0 and variance 1 stay."""
    scale = 1 / math.sqrt((1 + p * _SELU_FLOOR * _SELU_FLOOR) * (1 - p)) if 0 <= p < 1 else 0.0
    return _affine(p, scale, -scale * p * _SELU_FLOOR, _SELU_FLOOR)


def _affine_derivative(constants: Callable[..., tuple[float, ...]]) -> Derivative:
    def derivative(i: int, v: Tensor, key: Key, saved: object, others: Args) -> Tensor:
        p, scale, _, _ = constants(*others[:-3])
        return AFFINE_DROPOUT.draw_again(i, v, key, saved, (p, scale, 0.0, 0.0, *others[-3:]))

    return derivative


DROPOUT = Perturbation(
    "dropout",
    "p",
    sampler="dropout",
    # Adding -0.0 changes nothing, not even the sign of a zero.
    constants=lambda p: (p, 1 / (1 - p) if p < 1 else 0.0, -0.0, 0.0),
    vanishes=True,
)
ALPHA_DROPOUT = Perturbation(
    "alpha_dropout",
    "p",
    sampler="dropout",
    constants=_alpha,
    derivative=_affine_derivative(_alpha),
    vanishes=True,
)
AFFINE_DROPOUT: Perturbation = Perturbation(
    "affine_dropout",
    "p",
    "scale=1.0",
    "shift=0.0",
    "fill=0.0",
    sampler="dropout",
    constants=_affine,
    derivative=_affine_derivative(_affine),
)


@documented(PERTURBATION)
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    mask_shape: Size | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p).

    Backward keeps no mask: it draws it again from the key.

    Example:
        >>> tr.dropout(torch.ones(6), 0.5, key=tr.key(1))
        tensor([2., 0., 0., 0., 0., 0.])
    """
    return DROPOUT.apply((input,), (p,), generator, key, window, training, inplace, out, mask_shape)


@documented(PERTURBATION)
def alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    mask_shape: Size | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1.

    Example:
        >>> tr.alpha_dropout(torch.ones(4), 0.5, training=True, key=tr.key(1))
        tensor([ 1.6656, -0.7792, -0.7792, -0.7792])
    """
    return ALPHA_DROPOUT.apply(
        (input,), (p,), generator, key, window, training, inplace, out, mask_shape
    )


@documented(PERTURBATION)
def affine_dropout(
    input: Tensor,
    p: float = 0.5,
    *,
    scale: float = 1.0,
    shift: float = 0.0,
    fill: float = 0.0,
    inplace: bool = False,
    mask_shape: Size | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Computes `scale * (fill if dropped else input) + shift`. By default that does not rescale.

    Args:
        scale: What every element is multiplied by.
        shift: What is then added to it.
        fill: What stands in for a dropped element.

    Returns:
        The result.

    Example:
        >>> tr.affine_dropout(torch.ones(6), 0.5, fill=-1.0, key=tr.key(1))
        tensor([ 1., -1., -1., -1., -1., -1.])
    """
    numbers = p, scale, shift, fill
    return AFFINE_DROPOUT.apply(
        (input,), numbers, generator, key, window, True, inplace, out, mask_shape
    )
