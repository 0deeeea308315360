"""Each distribution with its parameters, beside SciPy's law: for the battery and the gallery."""

from __future__ import annotations

from typing import Any

from scipy import stats

LAWS: dict[str, tuple[tuple[float, ...], Any]] = {
    "uniform": ((0, 1), stats.uniform(0, 1)),
    "normal": ((0, 1), stats.norm(0, 1)),
    "log_normal": ((0, 0.5), stats.lognorm(0.5)),
    "trunc_normal": ((0, 1, -1, 3), stats.truncnorm(-1, 3)),
    "exponential": ((2,), stats.expon(scale=0.5)),
    "cauchy": ((0, 1), stats.cauchy(0, 1)),
    "laplace": ((0, 1), stats.laplace(0, 1)),
    "gumbel": ((0, 1), stats.gumbel_r(0, 1)),
    "gamma": ((2.5, 1), stats.gamma(2.5)),
    "beta": ((2, 5), stats.beta(2, 5)),
    "bernoulli": ((0.3,), stats.bernoulli(0.3)),
    "binomial": ((100, 0.3), stats.binom(100, 0.3)),
    "poisson": ((30,), stats.poisson(30)),
    "geometric": ((0.25,), stats.geom(0.25)),
    "randint": ((-3, 10), stats.randint(-3, 10)),
}
