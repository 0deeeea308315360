"""The one table of elementwise distributions, for the tests, the battery and the benchmark."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchrand as tr

FLOATING = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
COUNTS = [*FLOATING, torch.int64, torch.int16]
inf, nan = math.inf, math.nan

# stock(n, device, *params) prepares a call that draws n new values with stock PyTorch.
Stock = Callable[..., Callable[[], Tensor]]


@dataclass(frozen=True)
class Fill:
    """A distribution, by the name of its function in torchrand."""

    name: str
    reference: Callable[..., Any]  # SciPy's distribution, from the same parameters
    params: Sequence[
        tuple[float, ...]
    ]  # for the tests: the first are ordinary, and the rest strain
    bad: Sequence[tuple[float, ...]]  # parameters that must be refused
    dtypes: Sequence[torch.dtype] = tuple(FLOATING)
    discrete: bool = False
    _: KW_ONLY
    typical: tuple[float, ...]  # the parameters for the battery, the gallery and the benchmark
    stock: Stock
    timed: tuple[float, ...] | None = None  # the benchmark's parameters, if not the typical ones
    label: str | None = None  # the benchmark's name for it, if not its own

    @property
    def function(self) -> Callable[..., Tensor]:
        return getattr(tr, self.name)

    def __call__(self, shape: Any, dtype: Any = None, device: Any = "cpu", **source: Any) -> Tensor:
        return self.function(*self.params[0], shape, dtype=dtype, device=device, **source)

    def over(self, tensor: Tensor, **source: Any) -> Tensor:
        return getattr(tr, self.name + "_")(tensor, *self.params[0], **source)


class _Stats:
    """scipy.stats, imported on first use: the GPU check runs without it."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kw: getattr(importlib.import_module("scipy.stats"), name)(
            *args, **kw
        )


stats = _Stats()


def truncnorm(mean: float, std: float, a: float, b: float) -> Any:
    return stats.truncnorm((a - mean) / std, (b - mean) / std, mean, std)


def _method(name: str) -> Stock:
    method = getattr(Tensor, name)
    return lambda n, device, *params: lambda: method(torch.empty(n, device=device), *params)


def _truncated(n: int, device: str, *params: Any) -> Callable[[], Tensor]:
    return lambda: torch.nn.init.trunc_normal_(torch.empty(n, device=device), *params)


def _integers(n: int, device: str, low: int, high: int) -> Callable[[], Tensor]:
    return partial(torch.randint, low, high, (n,), device=device)


def _of_tensors(function: Callable[..., Tensor]) -> Stock:
    return lambda n, device, *params: partial(
        function, *[torch.full((n,), float(param), device=device) for param in params]
    )


def _sampled(family: Any) -> Stock:
    return lambda n, device, *params: partial(
        family(*[torch.tensor(float(param), device=device) for param in params]).sample, (n,)
    )


FILLS = [
    Fill("uniform", lambda low, high: stats.uniform(low, high - low),
         [(-1.0, 3.0), (0.0, 1.0), (-3e38, 3e38), (1e-30, 2e-30)],
         [(nan, 1), (0, nan), (2, 1), (0, inf), (-inf, 0), (0, 1e39), (1 + 1e-9, 1 + 2e-9)],
         typical=(0.0, 1.0), stock=_method("uniform_")),
    Fill("normal", stats.norm, [(1.0, 2.0), (0.0, 1e-30), (-1e30, 1e30)],
         [(nan, 1), (inf, 1), (0, -1), (0, nan), (0, inf), (-1e39, 1), (0, 1e39)],
         typical=(0.0, 1.0), stock=_method("normal_")),
    Fill("log_normal", lambda mean, std: stats.lognorm(std, scale=math.exp(mean)),
         [(0.5, 0.75), (0.0, 15.0), (-60.0, 0.125)], [(nan, 1), (0, -1), (0, inf)],
         typical=(0, 0.5), stock=_method("log_normal_"), timed=(1.0, 2.0),
         label="log-normal"),
    Fill("trunc_normal", truncnorm,
         [(0.5, 2.0, -1.0, 4.0), (0.0, 1.0, -inf, inf), (0.0, 1.0, 1.0, inf), (0.0, 1.0, 4.75, inf),
          (0.0, 1.0, 5.5, 1e6), (0.0, 1.0, -41.0, -40.0), (1000.0, 1.0, 0.0, 1.0),
          (1e6, 1e6, 0.0, 1.0), (0.0, 1e6, -1.0, 2.0), (0.0, 1.0, -3.0, -0.25),
          (-3.0, 1.0, 0.0, 0.03125)],
         [(nan, 1, 0, 1), (0, -1, 0, 1), (0, 1, 1, 0), (0, 1, nan, 1), (0, 1, 0, nan),
          (0, 1, inf, inf), (0, 1, -inf, -inf), (0, 1, 1e39, inf), (0, 1, 1 + 1e-9, 1 + 2e-9)],
         typical=(0, 1, -1, 3), stock=_truncated, timed=(0.0, 1.0, -2.0, 2.0),
         label="truncated normal"),
    Fill("exponential", lambda rate: stats.expon(scale=1 / rate), [(2.0,), (1e-30,), (1e30,)],
         [(0,), (-1,), (nan,), (inf,), (1e-39,)],
         typical=(2,), stock=_method("exponential_")),
    Fill("bernoulli", stats.bernoulli, [(0.3125,), (0.3,), (1e-4,), (1 - 1e-4,)],
         [(-0.1,), (1.1,), (nan,)], (*COUNTS, torch.bool), discrete=True,
         typical=(0.3,), stock=_method("bernoulli_"), label="Bernoulli"),
    Fill("binomial", stats.binom,
         [(100, 0.3125), (1, 0.5), (20, 0.2), (20, 0.5), (19, 0.5), (50, 0.97), (1000, 0.9),
          (1e8, 1e-6), (1e7, 1e-7), (1e7, 0.5), (1e15, 1e-14)],
         [(-1, 0.5), (2.5, 0.5), (nan, 0.5), (inf, 0.5), (1e16, 0.5), (5, 1.5), (5, nan)],
         COUNTS, discrete=True,
         typical=(100, 0.3), stock=_of_tensors(torch.binomial),
         label="binomial(100, 0.3)"),
    Fill("cauchy", stats.cauchy, [(1.0, 2.0), (0.0, 1e-20)], [(nan, 1), (0, -1)],
         typical=(0, 1), stock=_method("cauchy_")),
    Fill("laplace", stats.laplace, [(1.0, 2.0), (0.0, 1e30)], [(inf, 1), (0, -1)],
         typical=(0, 1), stock=_sampled(torch.distributions.Laplace)),
    Fill("gumbel", stats.gumbel_r, [(1.0, 2.0), (0.0, 1e-20)], [(nan, 1), (0, -1)],
         typical=(0, 1), stock=_sampled(torch.distributions.Gumbel)),
    Fill("gamma", lambda a, rate: stats.gamma(a, scale=1 / rate),
         [(2.5, 2.0), (1.0, 1.0), (0.999, 1.0), (0.3, 5.0), (1e-2, 1e-10), (1e-4, 1.0), (30.0, 1.0),
          (1e4, 1.0), (1e8, 1.0)],
         [(0, 1), (-1, 1), (nan, 1), (inf, 1), (1e31, 1), (1, 0), (1, inf)],
         typical=(2.5, 1), stock=_of_tensors(lambda a, _: torch._standard_gamma(a)),
         label="gamma(2.5)"),
    Fill("beta", stats.beta,
         [(2.0, 5.0), (0.5, 0.5), (1.0, 1.0), (1e-3, 1e-3), (1e-4, 1e8), (0.1, 3.0), (1e8, 1e8),
          (3.0, 1e6), (100.0, 2.0)],
         [(0, 1), (1, 0), (nan, 1), (1, inf)],
         typical=(2, 5), stock=_sampled(torch.distributions.Beta)),
    Fill("poisson", stats.poisson,
         [(30.0,), (1e-3,), (0.5,), (9.99,), (10.0,), (14.05,), (105.0,), (1e4,), (1e9,)],
         [(-1,), (nan,), (inf,), (1.1e16,)], COUNTS, discrete=True,
         typical=(30,), stock=_of_tensors(torch.poisson), label="poisson(30)"),
    Fill("geometric", stats.geom, [(0.25,), (0.99,), (1e-3,), (1e-12,)],
         [(0,), (1.5,), (nan,)], COUNTS, discrete=True,
         typical=(0.25,), stock=_method("geometric_")),
    Fill("randint", stats.randint,
         [(-3, 50), (0, 2), (0, 3 * 2**26), (0, 3 * 2**30), (5, 2**32 + 5), (-(2**61), 2**62)],
         [(5, 5), (6, 5)],
         (torch.int64, torch.int32, torch.int16, torch.int8, torch.bfloat16), discrete=True,
         typical=(-3, 10), stock=_integers, timed=(0, 1000)),
]  # fmt: skip
