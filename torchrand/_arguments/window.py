"""Windows: a block of a larger draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._torch.compiler import is_known
from .errors import bad_type, bad_value
from .shapes import Shape, Sizes, as_index, as_shape, check_broadcasts


class Window(NamedTuple):
    """A block of a larger draw. Pass it as `window=` to draw that block and nothing else.

    A generator advances as for the whole. `size`, tensor parameters and batched keys describe the
    block, and `mask_shape` the whole. Only elementwise draws take one.

    Args:
        shape: The shape of the whole draw.
        start: The index in it of the block's first element.

    Example:
        >>> key = tr.key(0)
        >>> block = tr.randn(2, 3, key=key, window=tr.Window((10, 10), (4, 5)))
        >>> torch.equal(block, tr.randn(10, 10, key=key)[4:6, 5:8])
        True
    """

    shape: Sequence[int]
    start: Sequence[int]


def unpack_window(function: str, window: object) -> tuple[Shape, Shape] | tuple[None, None]:
    """The operators' window_shape and window_start."""
    if window is None:
        return None, None
    if not isinstance(window, Window):
        raise bad_type(function, "window", "a torchrand.Window", window)
    return (
        as_shape(function, "window.shape", window.shape),
        as_index(function, "window.start", window.start),
    )


def check_inside(
    function: str, block: Sequence[int], shape: Sizes | None, start: Sizes | None
) -> None:
    if shape is None and start is None:
        return
    if (
        shape is None
        or start is None
        or not len(shape) == len(start) == len(block)
        or any([s < 0 or s + block[i] > shape[i] for i, s in enumerate(start)])
    ):
        needs = f"hold a block of shape {tuple(block)}"
        raise bad_value(function, "window", needs, f"shape {shape} and start {start}")


def mask_rows(
    function: str,
    shape: Sequence[int],
    mask: Sizes | None,
    whole: Sizes | None,
    start: Sizes | None,
) -> Sequence[int]:
    """Checks the window and the mask, and returns the shape of this block's part of the mask."""
    check_inside(function, shape, whole, start)
    if mask is None:
        return shape
    check_broadcasts(function, "mask_shape", mask, whole or shape)
    extra = len(shape) - len(mask)
    pairs = zip(mask, shape[extra:], strict=True)
    return [1 if is_known(own == 1) and not is_known(size == 0) else size for own, size in pairs]
