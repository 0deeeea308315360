"""Describes a CPU draw in bytes, once for each combination of layouts, for _shortcut.py.

A plan is None unless the call's geometry and dtypes are valid. `rest` are the layouts of the
inputs and parameters. `source` is the window, as None or (shape, start), and the key's layout.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import _checks, _keys, _memory, _native, _window

if TYPE_CHECKING:
    from ._effect import Effect
    from ._law import Law

# draw(description, values) and accepts(description, values): see csrc/ops/packed.h.
_library = ctypes.CDLL(str(_native.CPU_LIBRARY))
draw, accepts = _library.torchrand_draw, _library.torchrand_accepts

# A tensor's dtype, shape and strides. A number's layout is its code in a struct format.
Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]
ONE_KEY: Layout = torch.int64, (2,), (1,)
_MOST_DIMENSIONS = 16  # fewer than kMaxAxes
_MOST_ELEMENTS = 2**40  # in a new tensor, which can then only fail for want of memory
_remembered = functools.lru_cache(1024)


class Plan(NamedTuple):
    description: bytes
    pack: Callable[..., bytes]  # takes a mask for the key, and each operand's address or number
    positions: int  # how many it covers
    out: Layout
    near: range  # of the key's address less the output's, in which the two may overlap


def _words(layout: Layout | str) -> tuple[int, ...]:
    if isinstance(layout, str):
        return (-1,)
    dtype, shape, strides = layout
    return _native.ops._dtype_code(dtype), len(shape), *shape, *strides


def _span(layout: Layout) -> int:
    dtype, shape, strides = layout
    return dtype.itemsize * (
        1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    )


def _plan(sampler: str, out: Layout, mask: Any, source: Any, rest: Any) -> Plan | None:
    shape, (window, key) = out[1], source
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
        out,
        range(1 - _span(key), _span(out)),
    )


@_remembered
def for_target(law: Law, out: Layout, source: Any, rest: Any) -> Plan | None:
    return _plan(law.name, out, None, source, rest) if out[0] in law.dtypes else None


@_remembered
def for_new(law: Law, size: Any, dtype: Any, _default: Any, source: Any, rest: Any) -> Plan | None:
    """`_default` is torch's default dtype, on which the result can depend."""
    layouts = [layout for layout in rest if not isinstance(layout, str)]
    tensors = [torch.empty(shape, dtype=own, device="meta") for own, shape, _ in layouts]
    if size is None:
        try:
            size = _checks.broadcast("", {str(i): each.shape for i, each in enumerate(tensors)})
        except ValueError:
            return None
    if any(each.dtype not in law.param_dtypes for each in tensors):
        return None
    dtype = dtype or law.dtype_of(tensors)
    if dtype not in law.dtypes or min(size, default=1) < 1 or math.prod(size) > _MOST_ELEMENTS:
        return None
    strides = tuple(math.prod(size[i + 1 :]) for i in range(len(size)))
    return _plan(law.name, (dtype, size, strides), None, source, rest)


@_remembered
def for_effect(
    effect: Effect, out: Any, inputs: Any, constants: int, mask: Any, source: Any
) -> Plan | None:
    """`out` is the result's dtype and strides."""
    if any(layout[0] not in effect.input_dtypes for layout in inputs):
        return None
    layout = out[0], inputs[0][1], out[1]
    return _plan(effect.sampler, layout, mask, source, (*inputs, *"d" * constants))
