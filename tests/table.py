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
    Fill("cauchy", stats.cauchy, [(1.0, 2.0), (0.0, 1e-20)], [(nan, 1), (0, -1)]),
    Fill("laplace", stats.laplace, [(1.0, 2.0), (0.0, 1e30)], [(inf, 1), (0, -1)]),
    Fill("gumbel", stats.gumbel_r, [(1.0, 2.0), (0.0, 1e-20)], [(nan, 1), (0, -1)]),
    Fill("gamma", lambda a, rate: stats.gamma(a, scale=1 / rate),
         [(2.5, 2.0), (1.0, 1.0), (0.999, 1.0), (0.3, 5.0), (1e-2, 1e-10), (1e-4, 1.0), (30.0, 1.0),
          (1e4, 1.0), (1e8, 1.0)],
         [(0, 1), (-1, 1), (nan, 1), (inf, 1), (1e31, 1), (1, 0), (1, inf)]),
    Fill("beta", stats.beta,
         [(2.0, 5.0), (0.5, 0.5), (1.0, 1.0), (1e-3, 1e-3), (1e-4, 1e8), (0.1, 3.0), (1e8, 1e8),
          (3.0, 1e6), (100.0, 2.0)],
         [(0, 1), (1, 0), (nan, 1), (1, inf)]),
    Fill("poisson", stats.poisson,
         [(30.0,), (1e-3,), (0.5,), (9.99,), (10.0,), (14.05,), (105.0,), (1e4,), (1e9,)],
         [(-1,), (nan,), (inf,), (1.1e16,)], COUNTS, discrete=True),
    Fill("geometric", stats.geom, [(0.25,), (0.99,), (1e-3,), (1e-12,)],
         [(0,), (1.5,), (nan,)], COUNTS, discrete=True),
    Fill("randint", stats.randint,
         [(-3, 50), (0, 2), (0, 3 * 2**26), (0, 3 * 2**30), (5, 2**32 + 5), (-(2**61), 2**62)],
         [(5, 5), (6, 5)],
         (torch.int64, torch.int32, torch.int16, torch.int8, torch.bfloat16), discrete=True),
]  # fmt: skip

EFFECTS = [
    Effect("dropout", (0.3,)),
    Effect("alpha_dropout", (0.3,), options=(("training", True),)),
    Effect("affine_dropout", (0.3,), options=(("scale", 2.0), ("shift", 0.5), ("fill", -1.0))),
    Effect("dropout_add", (0.3,), inputs=2, writes=False),
    Effect("merge", (0.3,), inputs=2, writes=False),
    Effect("gaussian_dropout", (0.3,), writes=False),
    Effect("gaussian_noise", (0.3,), writes=False),
]


class Rounding(Effect):
    """Rounds to float8, whose values every wider dtype holds, and then converts back."""

    def on(self, x, **keywords):
        return super().on(x + 0.125, **keywords).to(x.dtype)


class Adding(Effect):
    def on(self, x, **keywords):
        small = torch.finfo(x.dtype).eps / 3
        return tr.stochastic_add_(x.clone(), 1.0, alpha=small, **keywords)


ROUNDINGS = [
    Rounding("stochastic_round", (torch.float8_e5m2,), writes=False),
    Adding("stochastic_add_", (), writes=False, dtypes=(torch.float32, *FLOATING[2:])),
]

DRAWS = [*FILLS, *EFFECTS, *ROUNDINGS]


def each(rows):
    return pytest.mark.parametrize("draw", rows, ids=lambda row: row.name)


def each_dtype(rows):
    cases = [pytest.param(r, d, id=f"{r.name}-{str(d)[6:]}") for r in rows for d in r.dtypes]
    return pytest.mark.parametrize(("draw", "dtype"), cases)


def each_params(rows, field="params"):
    cases = [pytest.param(r, p, id=f"{r.name}{p}") for r in rows for p in getattr(r, field)]
    return pytest.mark.parametrize(("draw", "params"), cases)


# Every function that draws, as f(x, **source) of a positive (4, 6) float tensor. A fill gets x as
# a parameter where its first can be any positive number.
EVERYTHING = {
    **{f.name: lambda x, f=f, **s: x * f(x.shape, device=x.device, **s) for f in FILLS},
    **{
        f.name + "_": lambda x, f=f, **s: x * f.over((x * 0).to(f.dtypes[0]), **s)
        for f in FILLS[::3]
    },
    **{
        f"{f.name}-tensor": lambda x, f=f, **s: f.function(x, *f.params[0][1:], **s)
        for f in FILLS
        if f.name in ("normal", "trunc_normal", "exponential", "gamma", "beta")
    },
    **{e.name: e.on for e in [*EFFECTS, *ROUNDINGS]},
    "dropout-inplace": lambda x, **s: tr.dropout(x * x, inplace=True, **s),
    "dropout-out": lambda x, **s: tr.dropout(x, out=x * 0, mask_shape=(x.shape[1],), **s),
    "dropout1d": tr.dropout1d,
    "drop_path": tr.drop_path,
    "rand": lambda x, **s: x * tr.rand(*x.shape, **s),
    "randn_like": lambda x, **s: x * tr.randn_like(x, **s),
    "bits": lambda x, **s: x * tr.bits(x.shape, **s),
    "init": lambda x, **s: x * tr.init.kaiming_uniform_(x.detach() * 0, **s),
    "dirichlet": tr.dirichlet,
    "gumbel_softmax": lambda x, **s: tr.gumbel_softmax(x, hard=True, **s),
    "categorical": lambda x, **s: x.gather(1, tr.categorical(x, 3, temperature=x[:, 0], **s)),
    "multinomial": lambda x, **s: x.gather(1, tr.multinomial(x, 1, **s)),
    "randperm": lambda x, **s: x * tr.randperm(x.shape[1], **s),
    "shuffle": lambda x, **s: tr.shuffle(x, 1, **s),
    "choice": lambda x, **s: tr.choice(x, 9, **s),
    "random_crop": lambda x, **s: tr.random_crop(x, (2, 2), **s),
}  # fmt: skip
each_function = pytest.mark.parametrize("function", EVERYTHING.values(), ids=EVERYTHING)
each_source = pytest.mark.parametrize("kind", ["default", "generator", "key"])


def source(kind):
    """Keywords for a source of this kind, which starts from the same point each time."""
    torch.manual_seed(3)
    return {"default": {}, "generator": {"generator": tr.Generator(3)}, "key": {"key": tr.key(3)}}[
        kind
    ]


def positive(*shape):
    return tr.uniform(0.5, 2, shape or (4, 6), key=tr.key(0)).requires_grad_()
