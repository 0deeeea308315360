"""Dropout and noise layers, with a keyword-only `generator`. Each subclasses any namesake."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _checks, _dropout, _noise
from ._source import Source, check_generator

__all__ = [
    "AlphaDropout",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "FeatureAlphaDropout",
    "GaussianDropout",
    "GaussianNoise",
]


@torch.fx.wrap  # one node to torch.fx.symbolic_trace, as a stock layer is
def _forward(module: _Drawing, input: Tensor) -> Tensor:
    return module._draw(input)


class _Drawing(torch.nn.Module):
    """A module with a generator. That is no buffer: DDP would give every rank the same masks."""

    generator: Source | None

    def _use(self, generator: Source | None) -> None:
        if generator is not None:
            check_generator(f"nn.{type(self).__name__}", generator)
        self.generator = generator

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)

    def _draw(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> _Drawing:
        # The copy shares the generator, or cloned layers would all draw the same masks.
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = {**self.__getstate__(), "generator": None}
        twin.__setstate__({**copy.deepcopy(state, memo), "generator": self.generator})
        return twin


class _Dropout(_Drawing):
    _function: ClassVar[Callable[..., Tensor]]
    _heeds_inplace = True
    p: float
    inplace: bool

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, generator: Source | None = None
    ) -> None:
        _checks.PROBABILITY.check(f"nn.{type(self).__name__}", "p", p)
        super().__init__(p, inplace)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        inplace = self.inplace and self._heeds_inplace
        return type(self)._function(input, self.p, self.training, inplace, generator=self.generator)


class Dropout(_Dropout, torch.nn.Dropout):
    """Zeroes elements with probability `p` while training, and stores no mask."""

    _function = _dropout.dropout


class Dropout1d(_Dropout, torch.nn.Dropout1d):
    """Zeroes whole channels of (N, C, L) or (C, L)."""

    _function = _dropout.dropout1d


class Dropout2d(_Dropout, torch.nn.Dropout2d):
    """Zeroes whole channels of (N, C, H, W)."""

    _function = _dropout.dropout2d


class Dropout3d(_Dropout, torch.nn.Dropout3d):
    """Zeroes whole channels of (N, C, D, H, W) or (C, D, H, W)."""

    _function = _dropout.dropout3d


class AlphaDropout(_Dropout, torch.nn.AlphaDropout):
    """Dropout that keeps the mean and variance of SELU activations."""

    _function = _dropout.alpha_dropout
    _heeds_inplace = False  # as in torch


class FeatureAlphaDropout(_Dropout, torch.nn.FeatureAlphaDropout):
    """Alpha dropout of whole channels."""

    _function = _dropout.feature_alpha_dropout
    _heeds_inplace = False  # as in torch


class DropPath(_Drawing):
    """Zeroes whole samples with probability `p`: stochastic depth."""

    def __init__(self, p: float = 0.5, *, generator: Source | None = None) -> None:
        super().__init__()
        self.p = _checks.PROBABILITY.check("nn.DropPath", "p", p)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        return _dropout.drop_path(input, self.p, self.training, generator=self.generator)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class GaussianDropout(_Drawing):
    """Multiplies by N(1, sqrt(p / (1 - p))) while training."""

    def __init__(self, p: float = 0.5, *, generator: Source | None = None) -> None:
        super().__init__()
        self.p = _noise.BELOW_ONE.check("nn.GaussianDropout", "p", p)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        return _noise.gaussian_dropout(input, self.p, self.training, generator=self.generator)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class GaussianNoise(_Drawing):
    """Adds N(0, std) while training."""

    def __init__(self, std: float, *, generator: Source | None = None) -> None:
        super().__init__()
        self.std = _checks.NON_NEGATIVE.check("nn.GaussianNoise", "std", std)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        return _noise.gaussian_noise(input, self.std, self.training, generator=self.generator)

    def extra_repr(self) -> str:
        return f"std={self.std}"
