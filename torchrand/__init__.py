"""Fast random operators for PyTorch that give the same bits everywhere."""

from . import nn
from ._continuous import (
    exponential,
    exponential_,
    log_normal,
    log_normal_,
    normal,
    normal_,
    trunc_normal,
    trunc_normal_,
    uniform,
    uniform_,
)
from ._discrete import bernoulli, bernoulli_, binomial, binomial_, bits, bits_
from ._dropout import (
    affine_dropout,
    alpha_dropout,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    feature_alpha_dropout,
)
from ._factories import rand, rand_like, randn, randn_like
from ._generator import Generator
from ._keys import fold_in, key, split
from ._native import info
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
    "binomial",
    "binomial_",
    "bits",
    "bits_",
    "draw_key",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "exponential",
    "exponential_",
    "feature_alpha_dropout",
    "fold_in",
    "info",
    "key",
    "log_normal",
    "log_normal_",
    "nn",
    "normal",
    "normal_",
    "rand",
    "rand_like",
    "randn",
    "randn_like",
    "split",
    "trunc_normal",
    "trunc_normal_",
    "uniform",
    "uniform_",
]
