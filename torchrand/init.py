"""The random initialisers of torch.nn.init, with its signatures plus `key` and `window`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments.constraints import as_finite, as_probability, as_scale
from ._arguments.docstrings import IN_PLACE, ON_ROWS, documented
from ._arguments.dtypes import COMPLEX, FLOATING
from ._arguments.errors import bad_value
from ._arguments.memory import check_writable
from ._arguments.tensors import check_tensor
from ._arguments.window import Window, unpack_window
from ._elementwise import dtensor
from ._elementwise.distribution import Distribution
from ._elementwise.dtensor import refuse_blocks
from ._functions.continuous import NORMAL, TRUNC_NORMAL, UNIFORM
from ._functions.permutations import randperm
from ._record.listening import listed, unlisted
from ._sources.keys import split
from ._sources.source import AnyGenerator, Generators, parse_source

__all__ = [
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
]


def _fill(
    name: str, distribution: Distribution, tensor: Tensor, params: tuple[float, ...], *source: Any
) -> Tensor:
    generator, key, window = source
    with torch.no_grad():
        return distribution.fill(params, tensor, generator, key, window, f"init.{name}")


def _shape(
    name: str,
    tensor: Tensor,
    window: object,
    most: float = math.inf,
    dtypes: Sequence[torch.dtype] = FLOATING,
) -> tuple[int, ...]:
    check_tensor(f"init.{name}", "tensor", tensor, dtypes)
    shape = unpack_window(f"init.{name}", window)[0] or tuple(tensor.shape)
    if not 2 <= len(shape) <= most:
        needs = "have 2 dimensions" + " or more" * (most > 2)
        raise bad_value(f"init.{name}", "tensor", needs, f"shape {shape}")
    return shape


def _fans(name: str, tensor: Tensor, window: object) -> dict[str, int]:
    outputs, inputs, *field = _shape(name, tensor, window, dtypes=(*FLOATING, *COMPLEX))
    return {
        "fan_in": max(inputs * math.prod(field), 1),
        "fan_out": max(outputs * math.prod(field), 1),
    }


def _xavier_std(name: str, tensor: Tensor, gain: float, window: object) -> float:
    gain = as_scale(f"init.{name}", "gain", gain)
    return gain * math.sqrt(2 / sum(_fans(name, tensor, window).values()))


def _kaiming_std(
    name: str, tensor: Tensor, a: float, mode: str, nonlinearity: Any, window: object
) -> float:
    fans = _fans(name, tensor, window)
    a = as_finite(f"init.{name}", "a", a)
    if str(mode).lower() not in fans:
        raise bad_value(f"init.{name}", "mode", "be 'fan_in' or 'fan_out'", repr(mode))
    return torch.nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fans[mode.lower()])


@documented(IN_PLACE)
def uniform_(
    tensor: Tensor,
    a: float = 0.0,
    b: float = 1.0,
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor uniformly from [a, b).

    Args:
        a: The lower bound.
        b: The upper bound.

    Example:
        >>> tr.init.uniform_(torch.empty(2, 2), -1, 1, key=tr.key(1))
        tensor([[0.7805, 0.7894],
                [0.1715, 0.4225]])
    """
    return _fill("uniform_", UNIFORM, tensor, (a, b), generator, key, window)


@documented(IN_PLACE)
def normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor from a normal distribution.

    Args:
        mean: The mean.
        std: The standard deviation.

    Example:
        >>> tr.init.normal_(torch.empty(2, 2), std=0.02, key=tr.key(1))
        tensor([[0.0246, 0.0250],
                [0.0043, 0.0111]])
    """
    return _fill("normal_", NORMAL, tensor, (mean, std), generator, key, window)


@documented(IN_PLACE)
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor from a normal distribution, given that the result lies in [a, b].

    Args:
        mean: The mean before truncation.
        std: The standard deviation before truncation.
        a: The least result.
        b: The greatest result.

    Example:
        >>> tr.init.trunc_normal_(torch.empty(2, 2), key=tr.key(1))
        tensor([[1.1383, 1.1588],
                [0.2066, 0.5292]])
    """
    return _fill("trunc_normal_", TRUNC_NORMAL, tensor, (mean, std, a, b), generator, key, window)


@documented(IN_PLACE)
def xavier_uniform_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor uniformly, with the variance 2 gain^2 / (fan_in + fan_out).

    Args:
        tensor: The tensor to fill, of two or more dimensions. With a window, fans are the whole's.
        gain: A factor for the standard deviation, as `torch.nn.init.calculate_gain` gives.

    Example:
        >>> tr.init.xavier_uniform_(torch.empty(2, 2), key=tr.key(1))
        tensor([[0.9559, 0.9668],
                [0.2100, 0.5175]])
    """
    bound = math.sqrt(3) * _xavier_std("xavier_uniform_", tensor, gain, window)
    return _fill("xavier_uniform_", UNIFORM, tensor, (-bound, bound), generator, key, window)


@documented(IN_PLACE)
def xavier_normal_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor normally, with the variance 2 gain^2 / (fan_in + fan_out).

    Args:
        tensor: The tensor to fill, of two or more dimensions. With a window, fans are the whole's.
        gain: A factor for the standard deviation, as `torch.nn.init.calculate_gain` gives.

    Example:
        >>> tr.init.xavier_normal_(torch.empty(2, 2), key=tr.key(1))
        tensor([[0.8683, 0.8852],
                [0.1531, 0.3939]])
    """
    std = _xavier_std("xavier_normal_", tensor, gain, window)
    return _fill("xavier_normal_", NORMAL, tensor, (0.0, std), generator, key, window)


@documented(IN_PLACE)
def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor uniformly, with the variance gain^2 / fan.

    Args:
        tensor: The tensor to fill, of two or more dimensions. With a window, fans are the whole's.
        a: The negative slope of the leaky ReLU that follows.
        mode: `'fan_in'` keeps the variance in forward, and `'fan_out'` in backward.
        nonlinearity: The name of the nonlinearity that follows, which sets the gain.

    Example:
        >>> tr.init.kaiming_uniform_(torch.empty(2, 2), key=tr.key(1))
        tensor([[1.3519, 1.3672],
                [0.2970, 0.7319]])
    """
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity, window)
    return _fill("kaiming_uniform_", UNIFORM, tensor, (-bound, bound), generator, key, window)


@documented(IN_PLACE)
def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor normally, with the variance gain^2 / fan.

    Args:
        tensor: The tensor to fill, of two or more dimensions. With a window, fans are the whole's.
        a: The negative slope of the leaky ReLU that follows.
        mode: `'fan_in'` keeps the variance in forward, and `'fan_out'` in backward.
        nonlinearity: The name of the nonlinearity that follows, which sets the gain.

    Example:
        >>> tr.init.kaiming_normal_(torch.empty(2, 2), key=tr.key(1))
        tensor([[1.2279, 1.2518],
                [0.2166, 0.5571]])
    """
    std = _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity, window)
    return _fill("kaiming_normal_", NORMAL, tensor, (0.0, std), generator, key, window)


def _whole_key(
    name: str, tensor: Tensor, generator: AnyGenerator, key: Tensor | None, window: object
) -> Tensor:
    """One key, for an initialiser whose elements depend on each other."""
    refuse_blocks(f"init.{name}", window)
    check_writable(f"init.{name}", tensor)
    source = parse_source(f"init.{name}", generator, key)
    key = source.take_key((), tensor.shape, tensor.device)
    if source.is_default() and dtensor.is_dtensor(tensor):
        return dtensor.Block(f"init.{name}", tensor).agreed(key, [True] * tensor.device_mesh.ndim)
    return key


def _write(name: str, tensor: Tensor, key: Tensor, whole: Tensor) -> Tensor:
    """Every rank has computed the whole, and keeps its block of a DTensor."""
    listed(f"init.{name}", tensor, key, whole.shape)
    with torch.no_grad():
        if not dtensor.is_dtensor(tensor):
            return tensor.copy_(whole)
        block = dtensor.Block(f"init.{name}", tensor)
        block.tensor.to_local().copy_(block.local("values", whole))
        return block.written()


@documented(ON_ROWS, IN_PLACE)
def orthogonal_(
    tensor: Tensor,
    gain: float = 1,
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a tensor with a uniformly random matrix of orthonormal rows or columns.

    It goes through torch's QR factorisation, whose last bits differ between devices and builds.

    Args:
        tensor: The tensor to fill. Its dimensions after the first count as one.
        gain: What the matrix is multiplied by.

    Example:
        >>> q = tr.init.orthogonal_(torch.empty(3, 3))
        >>> torch.allclose(q @ q.T, torch.eye(3), atol=1e-5)
        True
    """
    shape = _shape("orthogonal_", tensor, None)
    gain = as_finite("init.orthogonal_", "gain", gain)
    key = _whole_key("orthogonal_", tensor, generator, key, window)
    rows, columns = shape[0], math.prod(shape[1:])
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    matrix = NORMAL.call(None, key, (rows, columns), (0.0, 1.0), dtype, tensor.device)
    q, r = torch.linalg.qr(matrix.T if rows < columns else matrix)
    q = torch.where(r.diagonal() < 0, -q, q) * gain  # the signs make it uniform (Mezzadri, 2007)
    return _write("orthogonal_", tensor, key, (q.T if rows < columns else q).reshape(shape))


@documented(ON_ROWS, IN_PLACE)
def sparse_(
    tensor: Tensor,
    sparsity: float,
    std: float = 0.01,
    generator: Generators | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fills a matrix from a normal distribution, and sets a share of each column to 0.

    Args:
        tensor: The matrix to fill.
        sparsity: The share of each column, rounded up, that is 0.
        std: The standard deviation of the rest.

    Example:
        >>> tr.init.sparse_(torch.empty(2, 2), 0.5, key=tr.key(1))
        tensor([[0.0123, 0.0000],
                [0.0000, 0.0056]])
    """
    rows, columns = _shape("sparse_", tensor, None, most=2)
    zeros = math.ceil(as_probability("init.sparse_", "sparsity", sparsity) * rows)
    std = as_scale("init.sparse_", "std", std, tensor.dtype)
    key = _whole_key("sparse_", tensor, generator, key, window)
    values = NORMAL.call(None, key, (rows, columns), (0.0, std), tensor.dtype, tensor.device)
    with unlisted():
        ranks = randperm(rows, device=tensor.device, key=split(key, columns))
    return _write("sparse_", tensor, key, values.masked_fill_(zeros > ranks.T, 0))
