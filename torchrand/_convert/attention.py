"""Stock's scaled_dot_product_attention, done by torchrand's."""

from typing import Any

from torch import Tensor

from .._arguments.shapes import is_empty
from .._attention.function import scaled_dot_product_attention
from .._types import Args, Kwargs
from .arguments import argument

# Why attention off the CPU is left to stock, unless it is asked for.
FUSED = "attention=True serves them, with torchrand's kernel in place of stock's"


def stays_fused(is_requested: bool, args: Args, kwargs: Kwargs) -> bool:
    """Off the CPU, serving a call replaces stock's fused kernel, so the user must ask for it."""
    drops = argument(args, kwargs, 4, "dropout_p", 0) != 0
    return drops and not (is_requested or argument(args, kwargs, 0, "query").is_cpu)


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
