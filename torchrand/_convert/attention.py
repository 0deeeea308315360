"""Stock's scaled_dot_product_attention, done by torchrand's."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._arguments.shapes import is_empty
from .._attention.function import scaled_dot_product_attention

# Why attention off the CPU is left to stock, unless it is asked for.
FUSED = "attention=True serves them, with torchrand's kernel in place of stock's"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    if dropout_p == 0 or any([not x.is_nested and is_empty(x.shape) for x in (query, key, value)]):
        return None
    return scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )
