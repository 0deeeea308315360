"""Training in bfloat16 with no float32 copy, by rounding stochastically."""

from ._adamw import AdamW
from ._ema import EMA
from ._stochastic import stochastic

__all__ = ["EMA", "AdamW", "stochastic"]

for _each in (EMA, AdamW, stochastic):  # the names that pickles carry
    _each.__module__ = __name__
