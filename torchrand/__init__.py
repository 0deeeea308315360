"""Fast random operators for PyTorch that give the same bits everywhere."""

from . import data, init, nn, optim
from ._arguments.window import Window
from ._attention.function import scaled_dot_product_attention
from ._brownian import BrownianMotion
from ._compiled import rewrite as _rewrite  # noqa: F401
from ._convert.enable import disable, enable, is_enabled
from ._convert.override import override
from ._convert.patch import patch
from ._convert.stock import stock
from ._functions.categorical import categorical, multinomial
from ._functions.continuous import (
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
from ._functions.crop import random_crop
from ._functions.discrete import (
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
from ._functions.dropout import affine_dropout, alpha_dropout, dropout
from ._functions.factories import rand, rand_like, randn, randn_like
from ._functions.filtering import filter_logits
from ._functions.gamma import beta, beta_, dirichlet, gamma, gamma_
from ._functions.gumbel_softmax import gumbel_softmax
from ._functions.integers import randint, randint_, randint_like
from ._functions.noise import dropout_add, gaussian_dropout, gaussian_noise, merge
from ._functions.permutations import choice, randperm, shuffle
from ._functions.permute import permute
from ._functions.rounding import stochastic_add_, stochastic_round
from ._functions.structured_dropout import (
    drop_path,
    dropout1d,
    dropout2d,
    dropout3d,
    feature_alpha_dropout,
)
from ._functions.token_sampler import TokenSampler
from ._kernels.info import info
from ._per_sample.block import per_sample
from ._per_sample.check import check_per_sample
from ._pickled_names import keep_old_modules
from ._record.record import record
from ._sources.checkpoint import checkpoint
from ._sources.fresh_keys import draw_key
from ._sources.generator import Generator
from ._sources.keys import fold_in, key, split
from ._updates.noise import add_noise_
from ._version import __version__

__all__ = [
    "BrownianMotion",
    "Generator",
    "TokenSampler",
    "Window",
    "__version__",
    "add_noise_",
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
    "check_per_sample",
    "checkpoint",
    "choice",
    "data",
    "dirichlet",
    "disable",
    "draw_key",
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "enable",
    "exponential",
    "exponential_",
    "feature_alpha_dropout",
    "filter_logits",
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
    "is_enabled",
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
    "optim",
    "override",
    "patch",
    "per_sample",
    "permute",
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
    "record",
    "scaled_dot_product_attention",
    "shuffle",
    "split",
    "stochastic_add_",
    "stochastic_round",
    "stock",
    "trunc_normal",
    "trunc_normal_",
    "uniform",
    "uniform_",
]

# Pickles then name each function by its public place, which unlike a private module never moves.
_public = {name: globals()[name] for name in __all__ if callable(globals()[name])}
for _each in _public.values():
    _each.__module__ = __name__
keep_old_modules(_public)
