"""Windows: a block of a larger draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _checks
from ._checks import Shape


class Window(NamedTuple):
    """The block at `start`, an index for each dimension, of the draw of the whole `shape`."""

    shape: Sequence[int]
    start: Sequence[int]


Window.__module__ = "torchrand"


def unpack(function: str, window: object) -> tuple[Shape, Shape] | tuple[None, None]:
    """The operators' window_shape and window_start."""
    if window is None:
        return None, None
    if not isinstance(window, Window):
        raise _checks.bad_type(function, "window", "a torchrand.Window", window)
    return (
        _checks.as_shape(function, "window.shape", window.shape),
        _checks.as_index(function, "window.start", window.start),
    )


def check_inside(function: str, block: Sequence[int], shape: Any, start: Any) -> None:
    if shape is None and start is None:
        return
    fits = shape is not None and start is not None and len(shape) == len(start) == len(block)
    if not fits or any([s < 0 or s + block[i] > shape[i] for i, s in enumerate(start)]):
        needs = f"hold a block of shape {tuple(block)}"
        raise _checks.bad_value(function, "window", needs, f"shape {shape} and start {start}")


def mask_rows(
    function: str, shape: Sequence[int], mask: Any, whole: Any, start: Any
) -> Sequence[int]:
    """Checks the geometry, and returns the shape of this block's part of the mask."""
    check_inside(function, shape, whole, start)
    if mask is None:
        return shape
    _checks.check_broadcasts(function, "mask_shape", mask, whole or shape)
    extra = len(shape) - len(mask)
    return [
        1 if size == 1 and shape[extra + i] else shape[extra + i] for i, size in enumerate(mask)
    ]
