"""One token for each of 16 sequences, with and without filters."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchrand as tr
from workloads.rows import Row

FILTERS: dict[str, dict[str, Any]] = {
    "top-p": {"top_p": 0.9},
    "top-k, top-p and min-p": {"top_k": 50, "top_p": 0.9, "min_p": 0.05},
}


def _sample(logits: Tensor) -> Tensor:
    return torch.multinomial(logits.softmax(-1), 1)


def _by_warpers(logits: Tensor, settings: dict[str, Any]) -> Tensor:
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers: Any = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in settings.items():
        logits = warpers[name](value)(None, logits)
    return _sample(logits)


def _by_sorting(logits: Tensor, top_p: float, top_k: int = 0, min_p: float = 0) -> Tensor:
    """The usual recipe, with one sort for all the filters."""
    values, order = logits.sort(descending=True)
    if top_k:
        values[:, top_k:] = -torch.inf
    weights = values.softmax(-1)
    dropped = weights.cumsum(-1) - weights >= top_p
    if min_p:
        dropped |= weights < min_p * weights[:, :1]
    return order.gather(-1, torch.multinomial(weights.masked_fill_(dropped, 0), 1))


def on_cpu() -> Iterator[Row]:
    """The filters' peer is Hugging Face's warpers."""
    logits = 3 * torch.randn(16, 128256)
    ours, title = partial(tr.categorical, logits), f"categorical {tuple(logits.shape)}"
    yield Row(title, ours, partial(_sample, logits))
    for name, settings in FILTERS.items():
        peer = partial(_by_warpers, logits, settings)
        yield Row(f"{title}, {name}", partial(ours, **settings), peer)


def on_gpu(classes: int, device: str, dtype: torch.dtype) -> Iterator[Row]:
    logits = 3 * torch.randn(16, classes, device=device, dtype=dtype)
    weights, keys = logits.softmax(-1), tr.split(tr.key(0, device=device), 16)

    def race() -> Tensor:
        return logits.softmax(-1).div_(torch.empty_like(logits).exponential_()).argmax(-1)

    ours, stock = partial(tr.categorical, logits), partial(_sample, logits)
    yield Row("categorical", ours, stock)
    yield Row("categorical, a key for each row", partial(ours, key=keys), stock)
    yield Row("categorical / a race of exponentials", ours, race)
    picked = partial(tr.multinomial, weights, 1)
    yield Row("multinomial", picked, partial(torch.multinomial, weights, 1))
    for name, settings in FILTERS.items():
        peer = partial(_by_sorting, logits, **settings)
        yield Row(f"{name} / a sort", partial(ours, **settings), peer)
