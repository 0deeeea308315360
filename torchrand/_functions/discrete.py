"""The discrete distributions."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._arguments.docstrings import documented
from .._arguments.dtypes import FLOATING, INTEGER, REAL, largest
from .._arguments.errors import bad_value
from .._arguments.memory import is_recorded
from .._arguments.numbers import PROBABILITY, Constraint
from .._arguments.options import Options, Unpack
from .._arguments.shapes import Size
from .._arguments.tensors import Device
from .._arguments.window import Window
from .._elementwise.distribution import Distribution
from .._elementwise.fill_operators import Param
from .._sources.source import Generators

BITS = Distribution("bits", {}, dtypes=(torch.int32,), default_dtype=torch.int32)


@documented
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
        {factory}
        {source}

    Returns:
        The words, as int32.

    Example:
        >>> tr.bits(size=3, key=tr.key(1))
        tensor([ -471333264,  -452325700, -1779293504], dtype=torch.int32)
    """
    return BITS.draw((), size, dtype, device, generator, key, window, out, options)


@documented
def bits_(
    tensor: Tensor,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `bits` gives for its shape and dtype.

    Args:
        {tensor}
        {source}

    Returns:
        The tensor.

    Example:
        >>> tr.bits_(torch.empty(3, dtype=torch.int32), key=tr.key(1))
        tensor([ -471333264,  -452325700, -1779293504], dtype=torch.int32)
    """
    return BITS.fill((), tensor, generator, key, window)


BERNOULLI = Distribution("bernoulli", {"p": PROBABILITY}, dtypes=REAL)


@documented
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
        {fill}
        {source}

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


@documented
def bernoulli_(
    tensor: Tensor,
    p: Param = 0.5,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `bernoulli` gives for its shape and dtype.

    Args:
        {tensor}
        p: The probability of 1.
        {source}

    Returns:
        The tensor.

    Example:
        >>> tr.bernoulli_(torch.empty(3), 0.5, key=tr.key(1))
        tensor([0., 1., 1.])
    """
    return BERNOULLI.fill((p,), tensor, generator, key, window)


_COUNTS = (*FLOATING, *INTEGER)


def _check_fits(name: str) -> Callable[..., None]:
    def check(function: str, dtype: torch.dtype, first: float, *_: float) -> None:
        if first > largest(dtype):
            raise bad_value(function, name, f"be in the range of {dtype}", first)

    return check


_TRIALS = Constraint("be a whole number from 0 to 2**53", lambda x: 0 <= x <= 2**53 and x % 1 == 0)
BINOMIAL = Distribution(
    "binomial", {"count": _TRIALS, "prob": PROBABILITY}, check=_check_fits("count"), dtypes=_COUNTS
)


@documented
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
        {fill}
        {source}

    Returns:
        The counts, in a floating or integer dtype.

    Example:
        >>> tr.binomial(100, 0.3, size=3, key=tr.key(1))
        tensor([27., 27., 26.])
    """
    return BINOMIAL.draw((count, prob), size, dtype, device, generator, key, window, out, options)


@documented
def binomial_(
    tensor: Tensor,
    count: Param,
    prob: Param,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `binomial` gives for its shape and dtype.

    Args:
        {tensor}
        count: The number of trials, which is whole and at most 2**53.
        prob: The probability that a trial succeeds.
        {source}

    Returns:
        The tensor.

    Example:
        >>> tr.binomial_(torch.empty(3), 100, 0.3, key=tr.key(1))
        tensor([27., 27., 26.])
    """
    return BINOMIAL.fill((count, prob), tensor, generator, key, window)


_MEAN = Constraint("be in [0, 1e16]", lambda x: 0 <= x <= 1e16)
POISSON = Distribution("poisson", {"rate": _MEAN}, check=_check_fits("rate"), dtypes=_COUNTS)


@documented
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
        {fill}
        {source}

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


@documented
def poisson_(
    tensor: Tensor,
    rate: Param,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `poisson` gives for its shape and dtype.

    Args:
        {tensor}
        rate: The mean, up to 1e16.
        {source}

    Returns:
        The tensor.

    Example:
        >>> tr.poisson_(torch.empty(3), 30, key=tr.key(1))
        tensor([27., 26., 25.])
    """
    return POISSON.fill((rate,), tensor, generator, key, window)


_CHANCE = Constraint("be in [1e-300, 1]", lambda x: 1e-300 <= x <= 1)
GEOMETRIC = Distribution("geometric", {"p": _CHANCE}, dtypes=_COUNTS)


@documented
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
        p: The probability that a trial succeeds.
        {fill}
        {source}

    Returns:
        The counts, from 1, in a floating or integer dtype.

    Example:
        >>> tr.geometric(0.25, size=3, key=tr.key(1))
        tensor([1., 1., 2.])
    """
    return GEOMETRIC.draw((p,), size, dtype, device, generator, key, window, out, options)


@documented
def geometric_(
    tensor: Tensor,
    p: Param,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with the values that `geometric` gives for its shape and dtype.

    Args:
        {tensor}
        p: The probability that a trial succeeds.
        {source}

    Returns:
        The tensor.

    Example:
        >>> tr.geometric_(torch.empty(3), 0.25, key=tr.key(1))
        tensor([1., 1., 2.])
    """
    return GEOMETRIC.fill((p,), tensor, generator, key, window)
