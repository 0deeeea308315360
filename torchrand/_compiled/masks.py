"""The dropouts as a mask of packed bits and plain arithmetic, which inductor fuses with its
neighbours. Backward draws the mask again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments.shapes import Sizes
from .._functions.dropout import DROPOUT
from .._functions.noise import DROPOUT_ADD
from .._functions.packed_mask import BITS, packed_mask
from .._torch import private


def _dropped(
    input: Tensor,
    key: Tensor,
    p: float,
    mask: Sizes | None,
    whole: Sizes | None,
    start: Sizes | None,
) -> Tensor:
    """Where the elements are dropped, in a shape that broadcasts to the input's."""
    shape, batch = list(input.shape), key.dim() - 1
    if mask is not None:
        missing = len(shape) - len(mask)
        shape = [1 if own == 1 else size for own, size in zip(mask, shape[missing:], strict=True)]
        if start is not None:
            pairs = zip(mask, start[missing:], strict=True)
            whole, start = mask, [0 if own == 1 else at for own, at in pairs]
    size = shape
    if whole is None or batch == len(shape):  # each key's positions are consecutive
        size = whole = [*shape[:batch], math.prod(shape[batch:])]
        start = [0] * len(size)
    words = packed_mask(key, p, size, input.device, whole, start)
    index = torch.arange(size[-1], device=input.device)
    word = private.unchecked_index(words, [*[None] * (len(size) - 1), index // BITS])
    return ((word >> (index % BITS).int()) & 1).bool().view(shape)


def _scaled(
    input: Tensor, dtype: torch.dtype, key: Tensor, p: float, *geometry: Sizes | None
) -> Tensor:
    """The dropout, in the precision in which the kernels compute a result of this dtype."""
    scaled = input.to(torch.promote_types(dtype, torch.float32)) * DROPOUT.constants(p)[1]
    return torch.where(_dropped(input, key, p, *geometry), 0.0, scaled)


def _like(input: Tensor, dtype: torch.dtype, values: Tensor) -> Tensor:
    """The values in the layout that the operator gives."""
    return torch.ops.aten.copy(torch.empty_like(input, dtype=dtype), values)


def _dropout(input: Tensor, *rest: Any) -> Tensor:
    return _like(input, input.dtype, _scaled(input, input.dtype, *rest))


def _dropout_add(input: Tensor, residual: Tensor, *rest: Any) -> Tensor:
    scaled = _scaled(input, torch.promote_types(input.dtype, residual.dtype), *rest)
    return _like(input, DROPOUT_ADD.dtype((input, residual), ()), residual.to(scaled) + scaled)


# Each operator with what computes the same bits from all its arguments. The other dropouts need a
# fused multiply-add, which torch cannot be relied on to give.
EXPANSIONS: dict[object, Callable[..., Tensor]] = {
    DROPOUT.pure.overload: _dropout,
    DROPOUT_ADD.pure.overload: _dropout_add,
}
