"""What is benchmarked: for each row, the torchrand call and stock PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from timing import Job

import torchrand as tr


@dataclass(frozen=True)
class Row:
    name: str
    target: float | None  # stock's time over ours on AVX-512; half of it on AVX2
    ours: Job
    stock: Job


def both_ways(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> Job:
    """Forward and backward."""
    x, grad = x.detach().requires_grad_(), torch.ones_like(x)
    return lambda: torch.autograd.grad(function(x), x, grad)


def rows(n: int, device: str = "cpu") -> Iterator[Row]:
    """Both sides allocate their result."""
    empty = partial(torch.empty, n, device=device)
    full = partial(torch.full, (n,), device=device)

    def ours(function: Callable[..., object], *params: object, **options: object) -> Job:
        return lambda: function(*params, size=n, device=device, **options)

    yield Row("uniform", 9, ours(tr.uniform), lambda: empty().uniform_())
    yield Row("normal", 6, ours(tr.normal), lambda: empty().normal_())
    yield Row("exponential", 35, ours(tr.exponential), lambda: empty().exponential_())
    yield Row("log-normal", 45, ours(tr.log_normal), lambda: empty().log_normal_())
    yield Row(
        "truncated normal", 40, ours(tr.trunc_normal), lambda: torch.nn.init.trunc_normal_(empty())
    )
    yield Row("Bernoulli", 40, ours(tr.bernoulli, 0.3), lambda: empty().bernoulli_(0.3))

    x = tr.randn(n, device=device)
    yield Row(
        "dropout, forward and backward",
        12,
        both_ways(partial(tr.dropout, p=0.1), x),
        both_ways(partial(F.dropout, p=0.1), x),
    )

    wide, half = torch.float64, torch.bfloat16
    yield Row(
        "float64 uniform", 6, ours(tr.uniform, dtype=wide), lambda: empty(dtype=wide).uniform_()
    )
    yield Row(
        "float64 normal", 10, ours(tr.normal, dtype=wide), lambda: empty(dtype=wide).normal_()
    )
    yield Row(
        "bfloat16 normal", 7, ours(tr.normal, dtype=half), lambda: empty(dtype=half).normal_()
    )

    count, prob = full(100.0), full(0.3)
    binomial = partial(torch.binomial, count, prob)
    yield Row("binomial(100, 0.3)", 10, ours(tr.binomial, 100, 0.3), binomial)
    yield Row("binomial, tensor parameters", 4, ours(tr.binomial, count, prob), binomial)
