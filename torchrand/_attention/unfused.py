"""Attention in differentiable steps, with the whole matrix of scores.

It serves what the kernels cannot: forward mode, second derivatives, DTensors and other devices.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._torch import private
from .operands import factors_of, has_autocast
from .problem import additive


def unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    drop: Callable[[Tensor], Tensor],
) -> Tensor:
    """The operands broadcast, but for grouped heads."""
    result, precision = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = (x.to(precision) for x in (q, k, v))
    if min(q.dim(), k.dim(), v.dim()) > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    with without_autocast(q):
        q_scale, k_scale = factors_of(scale)
        scores = (q * q_scale) @ (k * k_scale).mT
        if is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        if mask is not None:
            scores = scores + additive(mask, precision)
        return (drop(private.safe_softmax(scores, -1)) @ v).to(result)


def without_autocast(tensor: Tensor) -> torch.autocast:
    device = tensor.device.type
    return torch.autocast(device if has_autocast(device) else "cpu", enabled=False)
