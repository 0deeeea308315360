"""The elementwise draws. The tests of every promise run over these tables."""

import importlib
import math
from dataclasses import dataclass

import pytest
import torch

import torchrand as tr

FLOATING = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
COUNTS = [*FLOATING, torch.int64, torch.int16]
inf, nan = math.inf, math.nan


@dataclass(frozen=True)
class Fill:
    """`law(*params)` is SciPy's. The first parameters are the usual ones, and the rest strain."""

    name: str
    law: object
    params: list
    bad: list
    dtypes: tuple = tuple(FLOATING)
    discrete: bool = False

    @property
    def function(self):
        return getattr(tr, self.name)

    def __call__(self, shape, dtype=None, device="cpu", **source):
        return self.function(*self.params[0], shape, dtype=dtype, device=device, **source)

    def over(self, tensor, **source):
        return getattr(tr, self.name + "_")(tensor, *self.params[0], **source)


@dataclass(frozen=True)
class Effect:
    """A function of `inputs` tensors and then `numbers`."""

    name: str
    numbers: tuple
    inputs: int = 1
    options: tuple = ()
    writes: bool = True  # takes inplace= and out=
    dtypes: tuple = tuple(FLOATING)

    def on(self, x, **keywords):
        tensors = [x] if self.inputs == 1 else [x, (x * x).detach()]
        return getattr(tr, self.name)(*tensors, *self.numbers, **dict(self.options), **keywords)

    def __call__(self, shape, dtype=None, device="cpu", **source):
        return self.on(torch.full(shape, 1.5, dtype=dtype, device=device), **source)

    def over(self, tensor, **source):
        tensor.fill_(1.5)
        if self.writes:
            return self.on(tensor, inplace=True, **source)
        return tensor.copy_(self.on(tensor, **source))


class _Stats:
    """scipy.stats, imported on first use: the GPU check runs without it."""

    def __getattr__(self, name):
        return lambda *args, **kw: getattr(importlib.import_module("scipy.stats"), name)(
            *args, **kw
        )


stats = _Stats()


def truncnorm(mean, std, a, b):
    return stats.truncnorm((a - mean) / std, (b - mean) / std, mean, std)


FILLS = [
    Fill("uniform", lambda low, high: stats.uniform(low, high - low),
         [(-1.0, 3.0), (0.0, 1.0), (-3e38, 3e38), (1e-30, 2e-30)],
         [(nan, 1), (0, nan), (2, 1), (0, inf), (-inf, 0), (0, 1e39), (1 + 1e-9, 1 + 2e-9)]),
    Fill("normal", stats.norm, [(1.0, 2.0), (0.0, 1e-30), (-1e30, 1e30)],
         [(nan, 1), (inf, 1), (0, -1), (0, nan), (0, inf), (-1e39, 1), (0, 1e39)]),
    Fill("log_normal", lambda mean, std: stats.lognorm(std, scale=math.exp(mean)),
         [(0.5, 0.75), (0.0, 15.0), (-60.0, 0.125)], [(nan, 1), (0, -1), (0, inf)]),
    Fill("trunc_normal", truncnorm,
         [(0.5, 2.0, -1.0, 4.0), (0.0, 1.0, -inf, inf), (0.0, 1.0, 1.0, inf), (0.0, 1.0, 4.75, inf),
          (0.0, 1.0, 5.5, 1e6), (0.0, 1.0, -41.0, -40.0), (1000.0, 1.0, 0.0, 1.0),
          (1e6, 1e6, 0.0, 1.0), (0.0, 1e6, -1.0, 2.0), (0.0, 1.0, -3.0, -0.25),
          (-3.0, 1.0, 0.0, 0.03125)],
         [(nan, 1, 0, 1), (0, -1, 0, 1), (0, 1, 1, 0), (0, 1, nan, 1), (0, 1, 0, nan),
          (0, 1, inf, inf), (0, 1, -inf, -inf), (0, 1, 1e39, inf), (0, 1, 1 + 1e-9, 1 + 2e-9)]),
    Fill("exponential", lambda rate: stats.expon(scale=1 / rate), [(2.0,), (1e-30,), (1e30,)],
         [(0,), (-1,), (nan,), (inf,), (1e-39,)]),
    Fill("bernoulli", stats.bernoulli, [(0.3125,), (0.3,), (1e-4,), (1 - 1e-4,)],
         [(-0.1,), (1.1,), (nan,)], (*COUNTS, torch.bool), discrete=True),
    Fill("binomial", stats.binom,
         [(100, 0.3125), (1, 0.5), (20, 0.2), (20, 0.5), (19, 0.5), (50, 0.97), (1000, 0.9),
          (1e8, 1e-6), (1e7, 1e-7), (1e7, 0.5), (1e15, 1e-14)],
         [(-1, 0.5), (2.5, 0.5), (nan, 0.5), (inf, 0.5), (1e16, 0.5), (5, 1.5), (5, nan)],
         COUNTS, discrete=True),
]  # fmt: skip

EFFECTS = [
    Effect("dropout", (0.3,)),
    Effect("alpha_dropout", (0.3,), options=(("training", True),)),
    Effect("affine_dropout", (0.3,), options=(("scale", 2.0), ("shift", 0.5), ("fill", -1.0))),
]

DRAWS = [*FILLS, *EFFECTS]


def each(rows):
    return pytest.mark.parametrize("draw", rows, ids=lambda row: row.name)


def each_dtype(rows):
    cases = [pytest.param(r, d, id=f"{r.name}-{str(d)[6:]}") for r in rows for d in r.dtypes]
    return pytest.mark.parametrize(("draw", "dtype"), cases)


def each_params(rows, field="params"):
    cases = [pytest.param(r, p, id=f"{r.name}{p}") for r in rows for p in getattr(r, field)]
    return pytest.mark.parametrize(("draw", "params"), cases)
