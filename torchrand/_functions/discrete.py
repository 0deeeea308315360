"""The discrete distributions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._arguments.devices import Device
from .._arguments.docstrings import FILL, IN_PLACE, documented, in_place_of
from .._arguments.dtypes import FLOATING, INTEGER, REAL
from .._arguments.memory import is_recorded
from .._arguments.numbers import as_number
from .._arguments.options import Options, Unpack
from .._arguments.shapes import Size
from .._arguments.window import Window
from .._elementwise.distribution import Distribution
from .._elementwise.fill_operators import Param
from .._sources.source import Generators

BITS = Distribution("bits", dtypes=(torch.int32,), default_dtype=torch.int32)


@documented()
def bits(
    size: Size,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws the raw stream: the first 32-bit word of each position.

    Args:
        size: The result's shape.

    Returns:
        The words, as int32.

    Example:
        >>> tr.bits(size=3, key=tr.key(1))
        tensor([ -471333264,  -452325700, -1779293504], dtype=torch.int32)
    """
    return BITS.draw((), size, dtype, device, generator, key, window, out, options)


@documented(IN_PLACE)
def bits_(
    tensor: Tensor,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `bits` gives for its shape and dtype.

    Example:
        >>> tr.bits_(torch.empty(3, dtype=torch.int32), key=tr.key(1))
        tensor([ -471333264,  -452325700, -1779293504], dtype=torch.int32)
    """
    return BITS.fill((), tensor, generator, key, window)


BERNOULLI = Distribution("bernoulli", "p", dtypes=REAL)


@documented(FILL)
def bernoulli(
    input: Param | None = None,
    size: Size | None = None,
    *,
    p: Param | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws 1 with exactly the given probability, and otherwise 0.

    Args:
        input: The probability of 1, as a number or a tensor. It is 0.5 by default.
        p: Another name for the probability. As in torch, a tensor `input` beside it gives only
            the shape, dtype and device. So does one before a float, where a size would be.

    Returns:
        The draws, in any real dtype or as bool.

    Example:
        >>> tr.bernoulli(0.5, size=3, key=tr.key(1))
        tensor([0., 1., 1.])
    """
    if type(size) is float and p is None and isinstance(input, Tensor):  # torch.bernoulli(input, p)
        p, size = size, None
    if p is None:
        p = 0.5 if input is None else input
    elif isinstance(input, Tensor) and is_recorded([input]) and out is size is dtype is None:
        out = input.clone(memory_format=torch.contiguous_format)  # which gives it gradients of 0
    elif isinstance(input, Tensor):
        size = input.shape if size is None else size
        dtype, device = dtype or (input.dtype if out is None else None), device or input.device
    elif input is not None:
        raise TypeError("torchrand.bernoulli: give the probability once")
    return BERNOULLI.draw((p,), size, dtype, device, generator, key, window, out, options)


@in_place_of(bernoulli, p="The probability of 1.")
def bernoulli_(
    tensor: Tensor,
    p: Param = 0.5,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `bernoulli` gives for its shape and dtype."""
    return BERNOULLI.fill((p,), tensor, generator, key, window)


_COUNTS = (*FLOATING, *INTEGER)


def _as_exact(function: str, name: str, value: object) -> float:
    """As a float, a count of 2**53 + 1 would pass for 2**53."""
    number = as_number(function, name, value)
    return math.nextafter(number, math.inf) if type(value) is int and value > number else number


BINOMIAL = Distribution("binomial", "count", "prob", read=_as_exact, dtypes=_COUNTS)


@documented(FILL)
def binomial(
    count: Param,
    prob: Param,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws the number of successes in `count` trials, in a time that does not grow with it.

    Args:
        count: The number of trials, which is whole and at most 2**53.
        prob: The probability that a trial succeeds.

    Returns:
        The counts, in a floating or integer dtype.

    Example:
        >>> tr.binomial(100, 0.3, size=3, key=tr.key(1))
        tensor([27., 27., 26.])
    """
    return BINOMIAL.draw((count, prob), size, dtype, device, generator, key, window, out, options)


@in_place_of(binomial)
def binomial_(
    tensor: Tensor,
    count: Param,
    prob: Param,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `binomial` gives for its shape and dtype."""
    return BINOMIAL.fill((count, prob), tensor, generator, key, window)


POISSON = Distribution("poisson", "rate", read=_as_exact, dtypes=_COUNTS)


@documented(FILL)
def poisson(
    rate: Param | None = None,
    size: Size | None = None,
    *,
    input: Param | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from the Poisson distribution, in a time that does not grow with the rate.

    Args:
        rate: The mean, up to 1e16.
        input: `torch.poisson`'s name for `rate`.

    Returns:
        The counts, in a floating or integer dtype.

    Example:
        >>> tr.poisson(30, size=3, key=tr.key(1))
        tensor([27., 26., 25.])
    """
    given = input if rate is None else rate
    if given is None or not (rate is None or input is None):
        raise TypeError("torchrand.poisson: give exactly one of rate and input")
    return POISSON.draw((given,), size, dtype, device, generator, key, window, out, options)


@in_place_of(poisson)
def poisson_(
    tensor: Tensor,
    rate: Param,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `poisson` gives for its shape and dtype."""
    return POISSON.fill((rate,), tensor, generator, key, window)


GEOMETRIC = Distribution("geometric", "p", dtypes=_COUNTS)


@documented(FILL)
def geometric(
    p: Param,
    size: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws the number of trials up to and including the first success.

    Args:
        p: The probability that a trial succeeds, from 1e-300.

    Returns:
        The counts, from 1, in a floating or integer dtype.

    Example:
        >>> tr.geometric(0.25, size=3, key=tr.key(1))
        tensor([1., 1., 2.])
    """
    return GEOMETRIC.draw((p,), size, dtype, device, generator, key, window, out, options)


@in_place_of(geometric)
def geometric_(
    tensor: Tensor,
    p: Param,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `geometric` gives for its shape and dtype."""
    return GEOMETRIC.fill((p,), tensor, generator, key, window)
