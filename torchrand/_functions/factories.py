"""rand, randn and their _like forms, with the keywords of their namesakes in torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._arguments.devices import Device
from .._arguments.docstrings import LIKE, documented
from .._arguments.options import LikeOptions, Unpack
from .._arguments.shapes import Size
from .._arguments.window import Window
from .._elementwise.distribution import Distribution
from .._operators.library import define_composite
from .._sources.source import Generators
from .._types import Kwargs
from .continuous import NORMAL, UNIFORM

_STANDARD = 0.0, 1.0
# These keywords include `size`, which a TypedDict may not name beside the parameter `*size`.
_SizeOrOption = Size | torch.layout | bool | None


def _size_of(function: str, given: tuple[Size, ...], options: Kwargs) -> Any:
    """The size, whether that was given by position or is to be taken out of the keywords."""
    if (len(given) > 0) == ("size" in options):
        raise TypeError(f"torchrand.{function}: give the size, once")
    return options.pop("size", given[0] if len(given) == 1 else given)


@documented()
def rand(
    *size: Size,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: _SizeOrOption,
) -> Tensor:
    """Draws uniformly from [0, 1), as `torch.rand` does. A complex dtype has two such parts.

    Args:
        *size: The result's shape, as integers, as one sequence, or by the keyword `size`.

    Returns:
        The draws.

    Example:
        >>> tr.rand(2, 2, key=tr.key(1))
        tensor([[0.8903, 0.8947],
                [0.5857, 0.7113]])
    """
    shape = size[0] if len(size) == 1 and not options else _size_of("rand", size, options)
    return UNIFORM.draw(
        _STANDARD, shape, dtype, device, generator, key, window, out, options, "rand"
    )


@documented(LIKE)
def rand_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[LikeOptions],
) -> Tensor:
    """Draws uniformly from [0, 1), as `torch.rand_like` does.

    Example:
        >>> tr.rand_like(torch.empty(3), key=tr.key(1))
        tensor([0.8903, 0.8947, 0.5857])
    """
    return UNIFORM.draw_like(
        "rand_like", _STANDARD, input, dtype, device, generator, key, window, options
    )


@documented()
def randn(
    *size: Size,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: _SizeOrOption,
) -> Tensor:
    """Draws from the standard normal distribution, as `torch.randn` does.

    With a complex dtype, the real and imaginary parts each have a variance of 1/2.

    Args:
        *size: The result's shape, as integers, as one sequence, or by the keyword `size`.

    Returns:
        The draws.

    Example:
        >>> tr.randn(2, 2, key=tr.key(1))
        tensor([[1.2279, 1.2518],
                [0.2166, 0.5571]])
    """
    shape = size[0] if len(size) == 1 and not options else _size_of("randn", size, options)
    return NORMAL.draw(
        _STANDARD, shape, dtype, device, generator, key, window, out, options, "randn"
    )


@documented(LIKE)
def randn_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[LikeOptions],
) -> Tensor:
    """Draws from the standard normal distribution, as `torch.randn_like` does.

    Example:
        >>> tr.randn_like(torch.empty(3), key=tr.key(1))
        tensor([1.2279, 1.2518, 0.2166])
    """
    return NORMAL.draw_like(
        "randn_like", _STANDARD, input, dtype, device, generator, key, window, options
    )


def _define(name: str, distribution: Distribution) -> None:
    overload = distribution.from_numbers[0].overload
    define_composite(
        name,
        "Tensor key, SymInt[] size, ScalarType? dtype=None, Device? device=None",
        lambda key, size, **rest: overload(key, size, *_STANDARD, **rest),
    )


_define("rand", UNIFORM)
_define("randn", NORMAL)
