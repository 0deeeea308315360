"""Dropout and noise layers, with a keyword-only `generator`. Each subclasses any namesake."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ._arguments.constraints import as_probability, as_scale
from ._arguments.docstrings import LAYER, documented
from ._functions.dropout import alpha_dropout, dropout
from ._functions.noise import as_rate_below_one, gaussian_dropout, gaussian_noise
from ._functions.structured_dropout import (
    drop_path,
    dropout1d,
    dropout2d,
    dropout3d,
    feature_alpha_dropout,
)
from ._sources.fresh_keys import Generators, check_generator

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

    generator: Generators | None

    def _use(self, generator: Generators | None) -> None:
        if generator is not None:
            check_generator(f"nn.{type(self).__name__}", generator)
        self.generator = generator

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)

    def _draw(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, object]) -> _Drawing:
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
        self, p: float = 0.5, inplace: bool = False, *, generator: Generators | None = None
    ) -> None:
        as_probability(f"nn.{type(self).__name__}", "p", p)
        super().__init__(p, inplace)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        inplace = self.inplace and self._heeds_inplace
        return type(self)._function(input, self.p, self.training, inplace, generator=self.generator)


@documented(LAYER)
class Dropout(_Dropout, torch.nn.Dropout):
    """A layer that applies `torchrand.dropout` while training, and so stores no mask.

    Args:
        p: The probability of dropping an element.

    Example:
        >>> tr.nn.Dropout(0.5, generator=tr.Generator(1))(torch.ones(6))
        tensor([2., 0., 0., 0., 0., 0.])
    """

    _function = dropout


@documented(LAYER)
class Dropout1d(_Dropout, torch.nn.Dropout1d):
    """A layer that zeroes whole channels of (N, C, L) or (C, L) while training.

    Args:
        p: The probability of dropping a channel.

    Example:
        >>> tr.nn.Dropout1d(0.5, generator=tr.Generator(1))(torch.ones(3, 2))
        tensor([[2., 2.],
                [0., 0.],
                [0., 0.]])
    """

    _function = dropout1d


@documented(LAYER)
class Dropout2d(_Dropout, torch.nn.Dropout2d):
    """A layer that zeroes whole channels of (N, C, H, W) while training.

    Args:
        p: The probability of dropping a channel.

    Example:
        >>> tr.nn.Dropout2d(0.5, generator=tr.Generator(1))(torch.ones(1, 3, 2, 2)).flatten(2)
        tensor([[[2., 2., 2., 2.],
                 [0., 0., 0., 0.],
                 [0., 0., 0., 0.]]])
    """

    _function = dropout2d


@documented(LAYER)
class Dropout3d(_Dropout, torch.nn.Dropout3d):
    """A layer that zeroes whole channels of (N, C, D, H, W) or (C, D, H, W) while training.

    Args:
        p: The probability of dropping a channel.

    Example:
        >>> tr.nn.Dropout3d(0.5, generator=tr.Generator(1))(torch.ones(1, 3, 2, 2, 2)).flatten(2)
        tensor([[[2., 2., 2., 2., 2., 2., 2., 2.],
                 [0., 0., 0., 0., 0., 0., 0., 0.],
                 [0., 0., 0., 0., 0., 0., 0., 0.]]])
    """

    _function = dropout3d


@documented(LAYER)
class AlphaDropout(_Dropout, torch.nn.AlphaDropout):
    """A dropout layer that keeps the mean and variance of SELU activations.

    Args:
        p: The probability of dropping an element.
        inplace: Has no effect, as in torch.

    Example:
        >>> tr.nn.AlphaDropout(0.5, generator=tr.Generator(1))(torch.ones(4))
        tensor([ 1.6656, -0.7792, -0.7792, -0.7792])
    """

    _function = alpha_dropout
    _heeds_inplace = False  # as in torch


@documented(LAYER)
class FeatureAlphaDropout(_Dropout, torch.nn.FeatureAlphaDropout):
    """A layer that applies alpha dropout to whole channels while training.

    Args:
        p: The probability of dropping a channel.
        inplace: Has no effect, as in torch.

    Example:
        >>> tr.nn.FeatureAlphaDropout(0.5, generator=tr.Generator(1))(torch.ones(1, 3, 2))
        tensor([[[ 1.6656,  1.6656],
                 [-0.7792, -0.7792],
                 [-0.7792, -0.7792]]])
    """

    _function = feature_alpha_dropout
    _heeds_inplace = False  # as in torch


@documented(LAYER)
class DropPath(_Drawing):
    """A layer that zeroes whole samples while training: stochastic depth.

    Args:
        p: The probability of dropping a sample.

    Example:
        >>> tr.nn.DropPath(0.5, generator=tr.Generator(1))(torch.ones(3, 2))
        tensor([[2., 2.],
                [0., 0.],
                [0., 0.]])
    """

    def __init__(self, p: float = 0.5, *, generator: Generators | None = None) -> None:
        super().__init__()
        self.p = as_probability("nn.DropPath", "p", p)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        return drop_path(input, self.p, self.training, generator=self.generator)

    def extra_repr(self) -> str:
        return f"p={self.p}"


@documented(LAYER)
class GaussianDropout(_Drawing):
    """A layer that multiplies by normal noise of mean 1 while training.

    Args:
        p: The probability, below 1, of the dropout that has this noise's variance.

    Example:
        >>> tr.nn.GaussianDropout(0.5, generator=tr.Generator(1))(torch.ones(3))
        tensor([2.2279, 2.2518, 1.2166])
    """

    def __init__(self, p: float = 0.5, *, generator: Generators | None = None) -> None:
        super().__init__()
        self.p = as_rate_below_one("nn.GaussianDropout", "p", p)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        return gaussian_dropout(input, self.p, self.training, generator=self.generator)

    def extra_repr(self) -> str:
        return f"p={self.p}"


@documented(LAYER)
class GaussianNoise(_Drawing):
    """A layer that adds normal noise of mean 0 while training.

    Args:
        std: The noise's standard deviation.

    Example:
        >>> tr.nn.GaussianNoise(0.5, generator=tr.Generator(1))(torch.ones(3))
        tensor([1.6140, 1.6259, 1.1083])
    """

    def __init__(self, std: float, *, generator: Generators | None = None) -> None:
        super().__init__()
        self.std = as_scale("nn.GaussianNoise", "std", std)
        self._use(generator)

    def _draw(self, input: Tensor) -> Tensor:
        return gaussian_noise(input, self.std, self.training, generator=self.generator)

    def extra_repr(self) -> str:
        return f"std={self.std}"
