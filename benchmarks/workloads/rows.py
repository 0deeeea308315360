"""What is benchmarked: for each row, the torchrand call and stock PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from distribution_table import FILLS
from harness.timing import Job

import torchrand as tr


@dataclass(frozen=True)
class Row:
    name: str
    ours: Job
    stock: Job
    threads: int = 1


def both_ways(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> Job:
    """Forward and backward."""
    x, grad = x.detach().requires_grad_(), torch.ones_like(x)
    return lambda: torch.autograd.grad(function(x), x, grad)


def rows(n: int, device: str = "cpu") -> Iterator[Row]:
    """Every row, for n elements. Both sides allocate their result, unless they work in place."""
    for group in GROUPS:
        yield from group(n, device)


def _alike(name: str, module: object, *args: object, note: str = "", **source: Any) -> Row:
    """A row for a function that has a namesake in stock."""
    ours, stock = partial(getattr(tr, name), *args, **source), getattr(module, name)
    return Row(name + note, ours, partial(stock, *args))


def _operands(n: int, device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Rows of 16 normal and of 16 uniform values, and the former as a batch of images."""
    x, p = tr.randn(n // 16, 16, device=device), tr.rand(n // 16, 16, device=device)
    return x, p, x.view(-1, 16, 8, 8) if n < 4096 else x.view(-1, 16, 16, 16)


def fills(n: int, device: str, **source: Any) -> Iterator[Row]:
    def ours(function: Callable[..., object], *params: object, **options: object) -> Job:
        return partial(function, *params, size=n, device=device, **options, **source)

    for fill in FILLS:
        params = fill.timed or fill.typical
        stock = fill.stock(n, device, *params)
        yield Row(fill.label or fill.name, ours(fill.function, *params), stock)

    wide, half, empty = torch.float64, torch.bfloat16, partial(torch.empty, n, device=device)
    yield Row("float64 uniform", ours(tr.uniform, dtype=wide), lambda: empty(dtype=wide).uniform_())
    yield Row("float64 normal", ours(tr.normal, dtype=wide), lambda: empty(dtype=wide).normal_())
    yield Row("bfloat16 normal", ours(tr.normal, dtype=half), lambda: empty(dtype=half).normal_())

    count, prob, shape, rate = (torch.full((n,), v, device=device) for v in (100.0, 0.3, 2.5, 30.0))
    binomial, gamma = partial(torch.binomial, count, prob), partial(torch._standard_gamma, shape)
    yield Row("binomial, tensor parameters", ours(tr.binomial, count, prob), binomial)
    yield Row("gamma, tensor parameter", ours(tr.gamma, shape), gamma)
    yield Row("poisson, tensor parameter", ours(tr.poisson, rate), partial(torch.poisson, rate))
    x, p, _ = _operands(n, device)
    yield _alike("normal", torch, x, p, note=", tensor parameters", **source)
    yield _alike("bernoulli", torch, p, note=", tensor parameter", **source)


def perturbations(n: int, device: str, **source: Any) -> Iterator[Row]:
    x, p, images = _operands(n, device)
    flat, one = x.flatten(), x.new_ones(())

    def row(name: str, args: tuple[object, ...], stock: Job) -> Row:
        return Row(name, partial(getattr(tr, name), *args, **source), stock)

    yield Row(
        "dropout, forward and backward",
        both_ways(partial(tr.dropout, p=0.1, **source), flat),
        both_ways(partial(F.dropout, p=0.1), flat),
    )
    last = images.contiguous(memory_format=torch.channels_last)
    yield _alike("dropout", F, last, note=", channels_last", **source)
    yield _alike("dropout2d", F, images, **source)
    yield _alike("alpha_dropout", F, x, 0.1, True, **source)
    yield row("dropout_add", (x, p), lambda: p + F.dropout(x))
    yield row("drop_path", (images,), lambda: images * F.dropout(one.expand(len(images), 1, 1, 1)))
    yield row("gaussian_dropout", (x,), lambda: x * torch.empty_like(x).normal_(1, 1))
    yield row("gaussian_noise", (x, 1.0), lambda: x + torch.randn_like(x))
    yield row("merge", (x, p), lambda: torch.where(torch.rand_like(x) < 0.5, p, x))


def roundings(n: int, device: str, **source: Any) -> Iterator[Row]:
    x, p, _ = _operands(n, device)
    half = x.bfloat16()
    rounded = partial(tr.stochastic_round, x, torch.bfloat16, **source)
    yield Row("stochastic_round", rounded, partial(stock_round, x))
    added = partial(tr.stochastic_add_, half, p, **source)
    yield Row("stochastic_add_", added, lambda: half.copy_(stock_round(half + p)))


def choices(n: int, device: str, **source: Any) -> Iterator[Row]:
    """Permutations, choices and crops."""
    x, p, images = _operands(n, device)
    weights = tr.rand(min(32, n // 16), max(16, n // 32), device=device)

    def row(name: str, args: tuple[object, ...], stock: Job) -> Row:
        return Row(name, partial(getattr(tr, name), *args, **source), stock)

    permuted = partial(tr.randperm, n, device=device, **source)
    yield Row("randperm", permuted, partial(torch.randperm, n, device=device))
    yield row("multinomial", (weights, 1), partial(torch.multinomial, weights, 1))
    yield _alike("multinomial", torch, p, 4, note=", 4 of 16", **source)
    yield _alike("multinomial", torch, p, 4, True, note=", with replacement", **source)
    yield row("categorical", (x,), lambda: torch.multinomial(x.softmax(-1), 1))
    yield row("shuffle", (x,), lambda: x[torch.randperm(len(x), device=device)])
    yield row("choice", (x, len(x)), lambda: x[torch.randint(len(x), (len(x),), device=device)])
    yield row("random_crop", (images, (2, 2)), lambda: stock_crop(images, 2))


def normalised(n: int, device: str, **source: Any) -> Iterator[Row]:
    """The draws that end in a softmax."""
    x, p, _ = _operands(n, device)
    yield _alike("gumbel_softmax", F, x, **source)
    stock = torch.distributions.Dirichlet(shifted := p + 1).sample
    yield Row("dirichlet", partial(tr.dirichlet, shifted, **source), stock)


GROUPS = fills, perturbations, roundings, choices, normalised


def stock_crop(x: torch.Tensor, side: int) -> torch.Tensor:
    top, left = torch.randint(x.shape[-1] - side + 1, (2,)).tolist()
    return x[..., top : top + side, left : left + side].clone()


def stock_round(
    x: torch.Tensor, dtype: torch.dtype = torch.bfloat16, cut: int = 16
) -> torch.Tensor:
    """The usual recipe: add random bits in the `cut` places that `dtype` lacks, and cut them."""
    bits = torch.randint_like(x, 1 << cut, dtype=torch.int32).add_(x.view(torch.int32))
    return bits.bitwise_and_(-1 << cut).view(torch.float32).to(dtype)
