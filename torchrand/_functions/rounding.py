"""Stochastic rounding. Gradients pass straight through, as they do through a cast."""

from __future__ import annotations

import functools
from typing import cast

import torch
from torch import Tensor

from .._arguments.constraints import requiring
from .._arguments.devices import kernels_device
from .._arguments.docstrings import IN_PLACE, PERTURBATION, documented
from .._arguments.dtypes import FLOAT8, FLOATING, as_dtype
from .._arguments.window import Window
from .._elementwise.perturbation import Perturbation
from .._sources.source import Generators

_FLOATS = (*FLOATING, *FLOAT8)
_TARGETS = (torch.bfloat16, torch.float16, torch.float32, *FLOAT8)


_as_addend = requiring("be a number", lambda x: x == x)
_ROUND = Perturbation(
    "stochastic_round",
    "dtype",
    read=functools.partial(as_dtype, allowed=_TARGETS),
    number_type="ScalarType",
    sampler="stochastic_round",
    constants=lambda _: (),
    derivative=lambda _, v, *__: v,
    dtype=lambda _, numbers: numbers[0],
    dtypes=_FLOATS,
    result_dtypes=_TARGETS,
)


@documented(PERTURBATION)
def stochastic_round(
    input: Tensor,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Rounds to a narrower dtype, up or down at random, so that the mean is exactly the input.

    That holds down through the subnormals. A value that the dtype holds stays as it is.

    Args:
        dtype: bfloat16, float16, float32 or a float8 dtype. Finite values saturate at its ends.

    Returns:
        The rounded tensor. Gradients pass straight through.

    Example:
        >>> tr.stochastic_round(torch.full((4,), 257.0), torch.bfloat16, key=tr.key(1))
        tensor([256., 258., 258., 258.], dtype=torch.bfloat16)
    """
    return _ROUND.apply((input,), (dtype,), generator, key, window, out=out)


_ADD = Perturbation(
    "stochastic_add",
    "alpha=1.0",
    sampler="stochastic_add",
    constants=lambda alpha: (alpha,),
    derivative=lambda i, v, _, __, others: v if i == 0 else v * others[0],
    others=["other"],
    dtypes=_FLOATS,
)


@documented(IN_PLACE)
def stochastic_add_(
    tensor: Tensor,
    other: Tensor | float,
    *,
    alpha: float = 1.0,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Adds `alpha * other` in place and rounds stochastically, so that small updates are not lost.

    Args:
        tensor: The floating tensor to change, which may be jagged.
        other: A number, or a tensor that broadcasts to it.
        alpha: What `other` is multiplied by. The sum is taken in float64.

    Example:
        >>> weights = torch.full((4,), 256.0, dtype=torch.bfloat16)
        >>> tr.stochastic_add_(weights, 1.0, key=tr.key(1))
        tensor([256., 258., 258., 258.], dtype=torch.bfloat16)
    """
    if isinstance(tensor, Tensor) and (not isinstance(other, Tensor) or other.dim() == 0):
        device = kernels_device(tensor.device)
        if not isinstance(other, Tensor):
            number = _as_addend("stochastic_add_", "other", other)
            other = torch.full((), number, dtype=torch.float64, device=device)
        other = other.to(device)
    inputs = tensor, cast(Tensor, other)  # a bad `tensor` is refused first
    return _ADD.apply(
        inputs, (alpha,), generator, key, window, inplace=True, function="stochastic_add_"
    )
