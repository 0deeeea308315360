"""Stock's scaled_dot_product_attention, with torchrand's dropout on the weights."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._arguments.shapes import check_broadcasts
from .._functions.dropout import dropout
from .._torch import private
from .entries import as_stock_requires

# Why attention off the CPU is left to stock, unless it is asked for.
FUSED = "attention=True serves them, without the fused kernel"


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which stock's kernel would be given this tensor."""
    device = tensor.device.type
    is_cast = tensor.is_floating_point() and tensor.dtype is not torch.float64
    if is_cast and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, gqa: bool) -> None:
    if query.is_nested or type(mask).__name__ == "CausalBias":
        raise TypeError("torchrand's attention takes only dense tensors")
    dtype = _autocast_dtype(query)
    as_stock_requires(dtype.is_floating_point)
    for x in (query, key, value):
        as_stock_requires(_autocast_dtype(x) is dtype and x.device == query.device)
        as_stock_requires(x.dim() >= (3 if gqa else 2))
        as_stock_requires(not gqa or (x.shape[-3] > 0 and query.shape[-3] % x.shape[-3] == 0))
    as_stock_requires(query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2])
    if mask is not None:
        as_stock_requires(
            not causal and _autocast_dtype(mask) in (torch.bool, torch.float32, dtype)
        )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Any,
) -> tuple[Tensor, Tensor] | None:
    """The result and the weights. As in torch, half precision is computed in float32."""
    if dropout_p == 0:
        return None
    _check(query, key, value, attn_mask, is_causal, enable_gqa)
    if query.numel() == 0 or key.numel() == 0 or value.numel() == 0:
        return None
    device, result = query.device.type, _autocast_dtype(query)
    query, key, value = (
        x.to(torch.promote_types(result, torch.float32)) for x in (query, key, value)
    )
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))

    with torch.autocast("cpu" if device == "meta" else device, enabled=False):
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        scores = (query * scale) @ key.mT
        if is_causal:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
            scores += _additive(seen, scores.dtype)
        if attn_mask is not None:
            check_broadcasts("attention", "attn_mask", attn_mask.shape, scores.shape)
            scores = scores + _additive(attn_mask, scores.dtype)
        # Only a given mask can hide a whole row, and looking for one takes three more passes.
        softmax = torch.softmax if attn_mask is None else private.safe_softmax
        weights = dropout(softmax(scores, -1), dropout_p, generator=generator)
        return (weights @ value).to(result), weights


def attention(*args: Any, **kwargs: Any) -> Tensor | None:
    """scaled_dot_product_attention, unfused."""
    both = _attend(*args, **kwargs)
    return None if both is None else both[0]


def unfused_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
    """The step to which stock's attention comes down on the CPU when it has dropout."""
    both = None if len(args) > 6 else _attend(*args, **kwargs)  # a seventh is the caller's own mask
    return None if both is None else (both[0], both[1].to(both[0].dtype))


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Adding a mask, unlike applying it, saves nothing for backward."""
    return (torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask).to(dtype)
