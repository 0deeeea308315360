"""Attention with dropout, forward and backward, beside stock's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness.timing import Job
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchrand as tr
from workloads.rows import Row

Attention = Callable[..., Tensor]


def _flash(*args: Any, **options: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*args, **options)


def _row(
    q: Tensor,
    note: str,
    stock: Attention = F.scaled_dot_product_attention,
    groups: int | None = None,
    stocks_rate: float = 0.1,
    **options: Any,
) -> Row:
    k, v = (torch.randn_like(q[:, :groups]) for _ in range(2))
    grad, operands = torch.randn_like(q), [x.detach().requires_grad_() for x in (q, k, v)]

    def both_ways(attention: Attention, rate: float) -> Job:
        forward = partial(attention, *operands, dropout_p=rate, **options)
        return lambda: torch.autograd.grad(forward(), operands, grad)

    name = f"attention {tuple(q.shape)}{note}"
    ours = both_ways(tr.scaled_dot_product_attention, 0.1)
    return Row(name, ours, both_ways(stock, stocks_rate))


def _padding(q: Tensor) -> Tensor:
    """The sequences have from half the length to all of it."""
    batch, _, length, _ = q.shape
    lengths = torch.linspace(length // 2, length, batch, device=q.device)
    return torch.arange(length, device=q.device) < lengths.view(-1, 1, 1, 1)


def on_cpu() -> Iterator[Row]:
    """Against the ceiling, which is stock's flash kernel with no dropout, and against stock."""
    free = partial(_row, stocks_rate=0.0)
    small, short, long = map(torch.randn, [(8, 4, 128, 32), (8, 12, 128, 64), (1, 4, 2048, 64)])
    yield free(small, " causal / no dropout", is_causal=True)
    for q in short, torch.randn(2, 12, 512, 64), long:
        yield free(q, " / no dropout")
    for q in short, long:
        yield free(q.bfloat16(), " bfloat16 / no dropout")
        yield replace(free(q, " two threads / no dropout"), threads=2)
    for q in torch.randn(1, 8, 512, 64), torch.randn(1, 8, 2048, 64):
        note = " one key head, two threads / no dropout"
        yield replace(free(q, note, groups=1, enable_gqa=True), threads=2)
    yield _row(short, " / stock")
    yield _row(short, " padded / stock", attn_mask=_padding(short))
    yield _row(long, " causal / stock", is_causal=True)


def on_gpu(length: int, device: str) -> Iterator[Row]:
    """Against stock's flash kernel, or with a mask against the kernel that stock chooses."""
    new = partial(torch.randn, device=device, dtype=torch.bfloat16)
    flash = _flash if device == "cuda" else F.scaled_dot_product_attention
    q, short = new(8, 16, length, 64), new(32, 12, length // 4, 64)
    yield _row(q, "", flash)
    yield _row(q, ", causal", flash, is_causal=True)
    yield _row(short, ", padded", attn_mask=_padding(short))
    wide = new(2, 32, length, 128)
    yield _row(wide, ", causal, 8 groups", flash, 8, is_causal=True, enable_gqa=True)
