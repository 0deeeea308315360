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

    shape, rate = full(2.5), full(30.0)
    gamma = partial(torch._standard_gamma, shape)
    yield Row("gamma(2.5)", 15, ours(tr.gamma, 2.5), gamma)
    yield Row("gamma, tensor parameter", 8, ours(tr.gamma, shape), gamma)
    yield Row("poisson(30)", 10, ours(tr.poisson, 30), partial(torch.poisson, rate))
    yield Row("poisson, tensor parameter", 4, ours(tr.poisson, rate), partial(torch.poisson, rate))
    yield Row(
        "randint", 6, ours(tr.randint, 1000), partial(torch.randint, 1000, (n,), device=device)
    )
    yield Row(
        "randperm",
        3,
        partial(tr.randperm, n, device=device),
        partial(torch.randperm, n, device=device),
    )
    weights = tr.rand(min(32, n // 16), max(16, n // 32), device=device)
    yield Row(
        "multinomial",
        15,
        partial(tr.multinomial, weights, 1),
        partial(torch.multinomial, weights, 1),
    )
    yield from other_rows(n, device)


def other_rows(n: int, device: str) -> Iterator[Row]:
    """Those with no target but stock's own speed."""
    x, p = tr.randn(n // 16, 16, device=device), tr.rand(n // 16, 16, device=device)
    laws, channels = (
        torch.distributions,
        x.view(-1, 4, 2, 2) if n < 4096 else x.view(-1, 16, 16, 16),
    )
    last = channels.contiguous(memory_format=torch.channels_last)
    zero, one, size = x.new_zeros(()), x.new_ones(()), torch.Size([n])

    def row(name: str, ours: Job, stock: Job) -> Row:
        return Row(name, None, ours, stock)

    def alike(name: str, module: object, *args: object, note: str = "") -> Row:
        return row(
            name + note, partial(getattr(tr, name), *args), partial(getattr(module, name), *args)
        )

    yield alike("normal", torch, x, p, note=", tensor parameters")
    yield alike("bernoulli", torch, p, note=", tensor parameter")
    yield alike("dropout", F, last, note=", channels_last")
    yield alike("dropout2d", F, channels)
    yield alike("alpha_dropout", F, x, 0.1, True)
    yield alike("gumbel_softmax", F, x)
    yield alike("multinomial", torch, p, 4, note=", 4 of 16")
    yield alike("multinomial", torch, p, 4, True, note=", with replacement")
    yield row(
        "cauchy", partial(tr.cauchy, size=n, device=device), lambda: torch.empty_like(x).cauchy_()
    )
    yield row(
        "geometric",
        partial(tr.geometric, 0.3, n, device=device),
        lambda: torch.empty_like(x).geometric_(0.3),
    )
    yield row(
        "laplace",
        partial(tr.laplace, size=n, device=device),
        partial(laws.Laplace(zero, one).sample, size),
    )
    yield row(
        "gumbel",
        partial(tr.gumbel, size=n, device=device),
        partial(laws.Gumbel(zero, one).sample, size),
    )
    yield row(
        "beta",
        partial(tr.beta, 2, 5, n, device=device),
        partial(laws.Beta(2 * one, 5 * one).sample, size),
    )
    yield row("dirichlet", partial(tr.dirichlet, shifted := p + 1), laws.Dirichlet(shifted).sample)
    yield row(
        "categorical", partial(tr.categorical, x), lambda: torch.multinomial(x.softmax(-1), 1)
    )
    yield row("shuffle", partial(tr.shuffle, x), lambda: x[torch.randperm(len(x), device=device)])
    yield row(
        "choice",
        partial(tr.choice, x, len(x)),
        lambda: x[torch.randint(len(x), (len(x),), device=device)],
    )
    yield row(
        "random_crop", partial(tr.random_crop, channels, (2, 2)), lambda: stock_crop(channels, 2)
    )
    yield row("dropout_add", partial(tr.dropout_add, x, p), lambda: p + F.dropout(x))
    yield row(
        "drop_path",
        partial(tr.drop_path, channels),
        lambda: channels * F.dropout(one.expand(len(channels), 1, 1, 1)),
    )
    yield row(
        "gaussian_dropout",
        partial(tr.gaussian_dropout, x),
        lambda: x * torch.empty_like(x).normal_(1, 1),
    )
    yield row("gaussian_noise", partial(tr.gaussian_noise, x, 1.0), lambda: x + torch.randn_like(x))
    yield row("merge", partial(tr.merge, x, p), lambda: torch.where(torch.rand_like(x) < 0.5, p, x))
    yield row(
        "stochastic_round", partial(tr.stochastic_round, x, torch.bfloat16), partial(stock_round, x)
    )
    half = x.bfloat16()
    yield row(
        "stochastic_add_",
        partial(tr.stochastic_add_, half, p),
        lambda: half.copy_(stock_round(half + p)),
    )


def stock_crop(x: torch.Tensor, side: int) -> torch.Tensor:
    top, left = torch.randint(x.shape[-1] - side + 1, (2,)).tolist()
    return x[..., top : top + side, left : left + side].clone()


def stock_round(x: torch.Tensor) -> torch.Tensor:
    """The usual recipe for bfloat16: add 16 random bits, and cut."""
    bits = torch.randint_like(x, 2**16, dtype=torch.int32).add_(x.view(torch.int32))
    return bits.bitwise_and_(-(2**16)).view(torch.float32).bfloat16()
