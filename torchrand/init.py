"""The random initialisers of torch.nn.init, with its signatures plus `key` and `window`.

With a window, fans are those of the whole shape.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dtensor, _memory, _window
from ._continuous import NORMAL, TRUNC_NORMAL, UNIFORM
from ._keys import split
from ._law import Into, Law
from ._permute import randperm
from ._source import Source, take_key
from ._window import Window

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


def _fill(name: str, law: Law, tensor: Tensor, params: tuple[float, ...], *source: Any) -> Tensor:
    generator, key, window = source
    with torch.no_grad():
        return law.draw(params, Into(tensor), None, None, generator, key, window, f"init.{name}")


def _shape(name: str, tensor: Tensor, window: object, most: float = math.inf) -> tuple[int, ...]:
    _checks.check_tensor(f"init.{name}", "tensor", tensor, _checks.FLOATING)
    shape = _window.unpack(f"init.{name}", window)[0] or tuple(tensor.shape)
    if not 2 <= len(shape) <= most:
        needs = "have 2 dimensions" + " or more" * (most > 2)
        raise _checks.bad_value(f"init.{name}", "tensor", needs, f"shape {shape}")
    return shape


def _fans(name: str, tensor: Tensor, window: object) -> dict[str, int]:
    outputs, inputs, *field = _shape(name, tensor, window)
    return {
        "fan_in": max(inputs * math.prod(field), 1),
        "fan_out": max(outputs * math.prod(field), 1),
    }


def _xavier_std(name: str, tensor: Tensor, gain: float, window: object) -> float:
    gain = _checks.NON_NEGATIVE.check(f"init.{name}", "gain", gain)
    return gain * math.sqrt(2 / sum(_fans(name, tensor, window).values()))


def _kaiming_std(
    name: str, tensor: Tensor, a: float, mode: str, nonlinearity: Any, window: object
) -> float:
    fans = _fans(name, tensor, window)
    a = _checks.FINITE.check(f"init.{name}", "a", a)
    if str(mode).lower() not in fans:
        raise _checks.bad_value(f"init.{name}", "mode", "be 'fan_in' or 'fan_out'", repr(mode))
    return torch.nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fans[mode.lower()])


def uniform_(
    tensor: Tensor,
    a: float = 0.0,
    b: float = 1.0,
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Uniform on [a, b)."""
    return _fill("uniform_", UNIFORM, tensor, (a, b), generator, key, window)


def normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Normal."""
    return _fill("normal_", NORMAL, tensor, (mean, std), generator, key, window)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Normal, given that it lies in [a, b]."""
    return _fill("trunc_normal_", TRUNC_NORMAL, tensor, (mean, std, a, b), generator, key, window)


def xavier_uniform_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Uniform, with variance 2 gain^2 / (fan_in + fan_out)."""
    bound = math.sqrt(3) * _xavier_std("xavier_uniform_", tensor, gain, window)
    return _fill("xavier_uniform_", UNIFORM, tensor, (-bound, bound), generator, key, window)


def xavier_normal_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Normal, with variance 2 gain^2 / (fan_in + fan_out)."""
    std = _xavier_std("xavier_normal_", tensor, gain, window)
    return _fill("xavier_normal_", NORMAL, tensor, (0.0, std), generator, key, window)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Uniform, with variance gain^2 / fan for the nonlinearity's gain."""
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity, window)
    return _fill("kaiming_uniform_", UNIFORM, tensor, (-bound, bound), generator, key, window)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Normal, with variance gain^2 / fan for the nonlinearity's gain."""
    std = _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity, window)
    return _fill("kaiming_normal_", NORMAL, tensor, (0.0, std), generator, key, window)


def _whole_key(name: str, tensor: Tensor, generator: Any, key: Any, window: object) -> Tensor:
    """One key, for an initialiser whose elements depend on each other."""
    _dtensor.refuse(f"init.{name}", window)
    _memory.check_writable(f"init.{name}", tensor, ())
    return take_key(f"init.{name}", generator, key, (), tensor.shape, tensor.device)


def _write(name: str, tensor: Tensor, whole: Tensor) -> Tensor:
    """Every rank has computed the whole, and keeps its block of a DTensor."""
    with torch.no_grad():
        if not _dtensor.is_dtensor(tensor):
            return tensor.copy_(whole)
        block = _dtensor.Block(f"init.{name}", tensor)
        block.tensor.to_local().copy_(block.local("values", whole))
        return block.written()


def orthogonal_(
    tensor: Tensor,
    gain: float = 1,
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """A uniformly random matrix with orthonormal rows or columns, times `gain`.

    It goes through torch's QR factorisation, whose last bits differ between devices and builds.
    """
    shape, gain = (
        _shape("orthogonal_", tensor, None),
        _checks.FINITE.check("init.orthogonal_", "gain", gain),
    )
    key = _whole_key("orthogonal_", tensor, generator, key, window)
    rows, columns = shape[0], math.prod(shape[1:])
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    matrix = NORMAL.call(None, key, (rows, columns), (0.0, 1.0), dtype, tensor.device)
    q, r = torch.linalg.qr(matrix.T if rows < columns else matrix)
    q = torch.where(r.diagonal() < 0, -q, q) * gain  # the signs make it uniform (Mezzadri, 2007)
    return _write("orthogonal_", tensor, (q.T if rows < columns else q).reshape(shape))


def sparse_(
    tensor: Tensor,
    sparsity: float,
    std: float = 0.01,
    generator: Source | None = None,
    *,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Normal, with the share `sparsity` of each column, rounded up, set to 0."""
    rows, columns = _shape("sparse_", tensor, None, most=2)
    zeros = math.ceil(_checks.PROBABILITY.check("init.sparse_", "sparsity", sparsity) * rows)
    std = _checks.NON_NEGATIVE.check("init.sparse_", "std", std, tensor.dtype)
    key = _whole_key("sparse_", tensor, generator, key, window)
    values = NORMAL.call(None, key, (rows, columns), (0.0, std), tensor.dtype, tensor.device)
    ranks = randperm(rows, device=tensor.device, key=split(key, columns))
    return _write("sparse_", tensor, values.masked_fill_(zeros > ranks.T, 0))
