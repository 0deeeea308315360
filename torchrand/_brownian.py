"""Brownian motion that is a pure function of a key and of time. docs/stream.md defines it.

By Lévy's construction, the path is a line plus a tent on every interval of a binary tree, and each
of those has a standard normal for its height. So an increment is a weighted sum of keyed normals.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._arguments.devices import Device, as_device, kernels_device
from ._arguments.dtypes import FLOATING, as_dtype
from ._arguments.errors import bad_value
from ._arguments.numbers import as_number
from ._arguments.shapes import as_shape
from ._sources.keys import as_key, check_key_batch, fold_in
from ._updates.noise import add_noise_

_FUNCTION = "BrownianMotion"
_LEVELS = 24
# A float32 time may pass an end by this share of the span's larger end, as exp(log(t1)) does.
_FLOAT32_SLACK = 2**-21


def _weights(time: float) -> dict[int, float]:
    """The weight of each node's normal in the path at a time in [0, 1]. Node 0 is the line."""
    found = {0: time}
    for level in range(_LEVELS):
        interval, within = divmod(time * 2**level, 1)
        if within:
            found[2**level + int(interval)] = min(within, 1 - within) / math.sqrt(2**level)
    return found


class BrownianMotion:
    """A Brownian motion whose increments depend on no earlier query, and which stores nothing.

    `motion(a, b)` is the increment from time `a` to time `b`, and `motion(a)` is that from `t0`.
    Increments add up to rounding. torchsde's solvers take it as `bm`, unless they need Lévy areas.

    Its resolution is `(t1 - t0) / 2**24`. Its law is exact at multiples of that, and between them
    the path is a straight line. So an increment's variance falls short by at most half of that.

    Args:
        t0: The first time.
        t1: The last time, which is later.
        size: The shape of an increment, whose elements are independent.
        key: A key, or a batch of keys that gives each row of `size` its own path.
        dtype: A floating dtype, which is by default torch's.
        device: The device, which is by default torch's.

    Example:
        >>> motion = tr.BrownianMotion(0, 1, (2, 3), key=tr.key([5, 6]))
        >>> torch.allclose(motion(0.2) + motion(0.2, 0.7), motion(0.7), atol=1e-6)
        True
        >>> torch.equal(motion(0.7)[1], tr.BrownianMotion(0, 1, 3, key=tr.key(6))(0.7))
        True
    """

    levy_area_approximation = "none"  # which torchsde reads, with `shape`

    def __init__(
        self,
        t0: float | Tensor,
        t1: float | Tensor,
        size: int | Sequence[int],
        *,
        key: Tensor,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
    ) -> None:
        self.t0, self.t1 = as_number(_FUNCTION, "t0", t0), as_number(_FUNCTION, "t1", t1)
        if not 0 < self.t1 - self.t0 < math.inf:
            raise bad_value(_FUNCTION, "t0 and t1", "be finite, with t0 < t1", (self.t0, self.t1))
        self.shape = torch.Size(as_shape(_FUNCTION, "size", size))
        self.key = as_key(_FUNCTION, "key", key).clone()
        check_key_batch(_FUNCTION, self.key.shape, self.shape)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        self.dtype = as_dtype(_FUNCTION, "dtype", dtype, FLOATING)
        device = torch.get_default_device() if device is None else device
        self.device = as_device(_FUNCTION, "device", device)

    def _fraction(self, name: str, time: float | Tensor) -> float:
        """Where a time lies in the span, from 0 to 1."""
        number, is_narrow = as_number(_FUNCTION, name, time), getattr(time, "itemsize", 8) == 4
        slack = _FLOAT32_SLACK * max(abs(self.t0), abs(self.t1)) if is_narrow else 0
        if not self.t0 - slack <= number <= self.t1 + slack:
            raise bad_value(_FUNCTION, name, f"be a time in [{self.t0}, {self.t1}]", number)
        return min(max((number - self.t0) / (self.t1 - self.t0), 0.0), 1.0)

    def __call__(
        self,
        a: float | Tensor,
        b: float | Tensor | None = None,
        return_U: bool = False,
        return_A: bool = False,
    ) -> Tensor:
        """Returns the increment from `a` to `b`, in either order, or else from `t0` to `a`.

        The two flags are torchsde's requests for Lévy areas, and must be False.
        """
        if return_U or return_A:
            raise bad_value(
                _FUNCTION, "return_U and return_A", "be False: it has no Lévy areas", True
            )
        first = self._fraction("a", a)
        ends = (0.0, first) if b is None else (first, self._fraction("b", b))
        start, end = map(_weights, ends)
        changes = {node: end.get(node, 0) - start.get(node, 0) for node in sorted(start | end)}
        nodes = [node for node, change in changes.items() if change]
        root = math.sqrt(self.t1 - self.t0)
        scales = [root * changes[node] for node in nodes]
        result = torch.zeros(self.shape, dtype=self.dtype, device=kernels_device(self.device))
        if nodes and result.numel():
            weights = torch.tensor(scales, dtype=torch.float64, device="cpu")
            keys = fold_in(self.key.reshape(-1, 1, 2), nodes)
            rows = result.view(len(keys), *self.shape[self.key.dim() - 1 :])
            for row, own in zip(rows, keys, strict=True):
                add_noise_(row, weights, key=own, rounding="nearest")
        return result.to(self.device)

    def __repr__(self) -> str:
        return f"BrownianMotion({self.t0}, {self.t1}, {tuple(self.shape)}, dtype={self.dtype})"
