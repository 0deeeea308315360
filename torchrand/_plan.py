"""Describes a CPU draw in bytes, once for each combination of layouts, for _shortcut.py."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _checks, _keys, _memory, _native, _window

# draw(description, values) and accepts(description, values): see csrc/ops/packed.h.
_library = ctypes.CDLL(str(_native.CPU_LIBRARY))
draw, accepts = _library.torchrand_draw, _library.torchrand_accepts

# A tensor's dtype, shape and strides. A number's layout is its code in a struct format.
Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]
ONE_KEY: Layout = torch.int64, (2,), (1,)
_MOST_DIMENSIONS = 16  # fewer than kMaxAxes


class Plan(NamedTuple):
    description: bytes
    pack: Callable[..., bytes]  # takes a mask for the key, and each operand's address or number
    positions: int  # how many it covers


def _words(layout: Layout | str) -> tuple[int, ...]:
    if isinstance(layout, str):
        return (-1,)
    dtype, shape, strides = layout
    return _native.ops._dtype_code(dtype), len(shape), *shape, *strides


@functools.lru_cache(1024)
def plan(sampler: str, window: Any, mask: Any, out: Layout, key: Layout, *rest: Any) -> Plan | None:
    """None unless the geometry is valid, and its output clearly does not overlap itself.

    `rest` are the layouts of the inputs and parameters.
    """
    shape = out[1]
    try:
        whole, start = _window.unpack(sampler, window and _window.Window(*window))
        _keys.check_batch(sampler, key[1], _window.mask_rows(sampler, shape, mask, whole, start))
        for layout in rest:
            if not isinstance(layout, str):
                _checks.check_broadcasts(sampler, "a tensor", layout[1], shape)
    except ValueError:
        return None
    if (
        key[0] is not torch.int64
        or key[1][-1:] != (2,)
        or len(shape) > _MOST_DIMENSIONS
        or (mask is not None and len(mask) != len(shape))
        or not _memory.nests([axis for axis in zip(out[2], shape, strict=True) if axis[1] > 1], 1)
    ):
        return None

    whole, start = mask or whole or (), start or ()
    words = [len(whole), *whole, len(start), *start, len(rest)]
    words += [word for layout in (out, key, *rest) for word in _words(layout)]
    codes = "".join(layout if isinstance(layout, str) else "q" for layout in rest)
    return Plan(
        struct.pack(f"={len(words)}q", *words) + sampler.encode(),
        struct.Struct(f"=3q{codes}").pack,
        math.prod(whole or shape),
    )
