"""The usual call of attention, which needs no conversion of its operands and no dispatcher.

As with the entry, a call is first offered here. One that is declined has moved nothing, and goes
through all of function.py, which words any error.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._arguments.dtypes import FLOATING
from .._arguments.limits import MOST_ATTENDED
from .._arguments.memory import MOST_UNTRIED
from .._arguments.shapes import Shape
from .._kernels import cuda
from .._kernels.native import entry, key_takers
from .._sources.sample_keys import SampleKeys
from .._sources.source import AnyGenerator
from .copies import private_copies
from .derivatives import attend_directly
from .operands import MOST_SCALE, autocast_dtype
from .problem import Problem

_ORIGIN = 0, 0, 0, 0


@functools.lru_cache(maxsize=256)
def _shape_of_weights(q: Shape, k: Shape, v: Shape, mask: Shape | None, gqa: bool) -> Shape | None:
    """The shape, if the operands have one batch dimension, broadcast nothing and are not empty."""
    if not (len(q) == len(k) == len(v) == 4 and 0 not in q + k + v and k[:3] == v[:3]):
        return None
    shape, has_groups = (*q[:3], k[2]), q[1] % k[1] == 0 if gqa else q[1] == k[1]
    if not (has_groups and q[0] == k[0] and q[3] == k[3] and max(*k[2:], v[3]) <= MOST_ATTENDED):
        return None
    if q[0] * q[1] * q[2] * v[3] > MOST_UNTRIED:
        return None
    fits = mask is None or (len(mask) == 4 and all(n in (1, shape[i]) for i, n in enumerate(mask)))
    return shape if fits else None


def offer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    p: object,
    is_causal: object,
    scale: object,
    gqa: object,
    generator: AnyGenerator,
) -> Tensor | None:
    """Attention with dropout from a generator or from torch's seed, or None."""
    if not (type(p) is float and 0 < p <= 1 and type(is_causal) is type(gqa) is bool):
        return None
    if scale is not None and not (type(scale) is float and abs(scale) <= MOST_SCALE):
        return None
    if not (entry.can_read(q, k, v) if mask is None else entry.can_read(q, k, v, mask)):
        return None
    dtype, gpu = q.dtype, q.get_device()
    if not (dtype is k.dtype is v.dtype is autocast_dtype(q) and dtype in FLOATING):
        return None
    if not gpu == k.get_device() == v.get_device():
        return None
    if mask is not None and (
        is_causal or mask.dtype not in (torch.bool, dtype) or mask.get_device() != gpu
    ):
        return None
    shape = _shape_of_weights(q.shape, k.shape, v.shape, None if mask is None else mask.shape, gqa)
    if shape is None:
        return None

    whole: Any = shape
    take = key_takers.get(type(generator))
    if type(generator) is SampleKeys and (found := generator.geometry_for_entry(shape, None, True)):
        take, whole = SampleKeys.take, found[0].shape
    if take is None:
        return None
    operands = private_copies(q, k, v, mask)
    positions, capturing = shape[0] * shape[1] * shape[2] * shape[3], False
    if gpu >= 0:
        capturing = cuda.is_capturing(q.device)
    if (key := take(generator, positions, gpu, capturing)) is None:
        return None
    return attend_directly(Problem(*operands, key, p, is_causal, scale, whole, _ORIGIN), key)
