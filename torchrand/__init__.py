"""Fast random operators for PyTorch that give the same bits everywhere."""

from . import init, nn
from ._categorical import categorical, gumbel_softmax, multinomial
from ._checkpoint import checkpoint
from ._continuous import (
    cauchy,
    cauchy_,
    exponential,
    exponential_,
    gumbel,
    gumbel_,
    laplace,
    laplace_,
    log_normal,
    log_normal_,
    normal,
    normal_,
    trunc_normal,
    trunc_normal_,
    uniform,
    uniform_,
)
from ._discrete import (
    bernoulli,
    bernoulli_,
    binomial,
    binomial_,
    bits,
    bits_,
    geometric,
    geometric_,
    poisson,
    poisson_,
)
from ._dropout import (
    affine_dropout,
    alpha_dropout,
    drop_path,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    feature_alpha_dropout,
)
from ._factories import rand, rand_like, randn, randn_like
from ._gamma import beta, beta_, dirichlet, gamma, gamma_
from ._generator import Generator
from ._integers import randint, randint_, randint_like
from ._keys import fold_in, key, split
from ._native import info
from ._noise import dropout_add, gaussian_dropout, gaussian_noise, merge
from ._override import override
from ._patch import patch
from ._permute import choice, random_crop, randperm, shuffle
from ._rounding import stochastic_add_, stochastic_round
from ._source import draw_key
from ._version import __version__
from ._window import Window

__all__ = [
    "Generator",
    "Window",
    "__version__",
    "affine_dropout",
    "alpha_dropout",
    "bernoulli",
    "bernoulli_",
    "beta",
    "beta_",
    "binomial",
    "binomial_",
    "bits",
    "bits_",
    "categorical",
    "cauchy",
    "cauchy_",
    "checkpoint",
    "choice",
    "dirichlet",
    "draw_key",
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "exponential",
    "exponential_",
    "feature_alpha_dropout",
    "fold_in",
    "gamma",
    "gamma_",
    "gaussian_dropout",
    "gaussian_noise",
    "geometric",
    "geometric_",
    "gumbel",
    "gumbel_",
    "gumbel_softmax",
    "info",
    "init",
    "key",
    "laplace",
    "laplace_",
    "log_normal",
    "log_normal_",
    "merge",
    "multinomial",
    "nn",
    "normal",
    "normal_",
    "override",
    "patch",
    "poisson",
    "poisson_",
    "rand",
    "rand_like",
    "randint",
    "randint_",
    "randint_like",
    "randn",
    "randn_like",
    "random_crop",
    "randperm",
    "shuffle",
    "split",
    "stochastic_add_",
    "stochastic_round",
    "trunc_normal",
    "trunc_normal_",
    "uniform",
    "uniform_",
]
