"""Where each element of a draw lies in its sample's stream. docs/stream.md defines it.

A sample's part of a padded draw is `(run, *rest)`, at the origin of a whole whose sizes depend on
no batch. Adjacent runs are a window of that whole. In any other layout each row gets its own key:
its sample's, with the offset moved on to where the row would begin in the padded draw.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._arguments.memory import as_initialiser
from .._arguments.shapes import Shape, Sizes
from .._arguments.window import Window
from .._torch.compiler import is_known
from .layouts import (
    COPIES,
    ROW_OF_TOKENS,
    RUNS,
    SHARED,
    STACKED,
    TOKENS,
    WEIGHTS,
    Fit,
    Layout,
    Segments,
    batch_first,
)
from .placement import Placement

T = TypeVar("T")

# By a draw's number of dimensions, the bits of a position that each has, but for the batch axis. A
# sample's run along that has what is left of 62.
_BITS = {1: 0, 2: 31, 3: 21, 4: 17, 5: 13, 6: 11, 7: 9, 8: 8}


class SamplePlacement(Placement):
    """A draw whose batch axis comes first. For adjacent runs, that becomes `(samples, run)`."""

    def of_draw(self, shape: Sizes, dim: int) -> SamplePlacement:
        """Takes the draw's shape as its caller has it, and its batch axis in that."""
        self.draw_shape, self.dim = shape, dim
        self.is_split = len(self.shape) > len(shape)
        return self

    def view(self, x: T) -> T:
        if not isinstance(x, Tensor) or x.dim() == 0:
            return x
        missing, length = len(self.draw_shape) - x.dim(), self.draw_shape[self.dim]
        own = x[(None,) * missing] if missing > 0 else x
        own = own.movedim(self.dim, 0) if self.dim else own
        if self.is_split:
            own = torch.unflatten(own, 0, self.shape[:2] if own.shape[0] == length else (1, 1))
        return own  # type: ignore[return-value]

    def restore(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1) if self.is_split else x
        return x.movedim(0, self.dim) if self.dim else x

    def without_unit_runs(self) -> Placement:
        mask, whole, start = self.geometry
        if not (
            self.is_split and mask is None and whole and start and is_known(self.shape[1] == 1)
        ):
            return self
        shape, whole, start = [(x[0], *x[2:]) for x in (self.shape, whole, start)]
        other = SamplePlacement(self.function, self.key, shape, None, whole, start)
        return other.of_draw(self.draw_shape, self.dim)

    def filling(self, target: Tensor) -> contextlib.AbstractContextManager[object]:
        return as_initialiser(target)


def place(
    function: str,
    layout: Layout,
    fit: Fit,
    shape: Sizes,
    mask: Sizes | None,
    take_keys: Callable[[], Tensor],
    deliver: Callable[[Tensor], Tensor],
) -> Placement:
    """`take_keys` gives one for each sample, and `deliver` sends the final keys to the draw."""
    sizes, is_bare = batch_first(shape, fit.dim), fit.holds == TOKENS
    whole = _whole(function, layout, fit, shape)
    # An axis along which the mask is shared takes up no positions.
    shown = None if mask is None else batch_first(mask, fit.dim)
    spans = whole if shown is None else _spans(whole, (1, *shown) if is_bare else shown)
    keys = take_keys()
    batch: Shape
    if fit.holds in (RUNS, SHARED):
        count = layout.count if fit.holds == RUNS else 1
        batch, sizes = (count,), (count, sizes[0] // max(count, 1), *sizes[1:])
    else:
        keys = _keys_of_rows(keys, layout, fit, sizes, spans)
        batch, kept = tuple(keys.shape[:-1]), keys.dim() - 1 + is_bare
        whole, spans = whole[kept:], spans[kept:]
        if fit.holds == WEIGHTS:  # a query's row spans all the samples' tokens
            whole = sizes[-1:]
            spans = whole if shown is None else shown[-1:]
    geometry = None if mask is None else [*batch, *spans], (*batch, *whole), [0] * len(sizes)
    return SamplePlacement(function, deliver(keys), sizes, *geometry).of_draw(shape, fit.dim)


@functools.lru_cache(maxsize=256)
def geometry_of_rows(shape: Shape, mask: Shape | None) -> tuple[Window, Shape | None] | None:
    """The window and the mask of a draw that has one row for each sample, along its first axis.

    Such a draw needs no other view of its operands. The result is None if `place` must judge it.
    """
    if len(shape) not in _BITS or max(shape[1:], default=0) > 2 ** _BITS[len(shape)]:
        return None
    whole = shape[0], *[2 ** _BITS[len(shape)]] * (len(shape) - 1)
    window = Window(whole, (0,) * len(shape))
    if mask is None:
        return window, None
    fits = len(mask) == len(shape) and all(n in (1, shape[i]) for i, n in enumerate(mask))
    return (window, _spans(whole, mask)) if fits and mask[0] == shape[0] else None


def _spans(whole: Shape, mask: Sizes) -> Shape:
    return tuple([1 if size == 1 else whole[i] for i, size in enumerate(mask)])


def _whole(function: str, layout: Layout, fit: Fit, shape: Sizes) -> Shape:
    """The sizes of a sample's whole, which its part of the draw is checked against."""
    size, *rest = batch_first(shape, fit.dim)
    rest = [size, *rest] if fit.holds == TOKENS else rest
    if len(rest) + 1 not in _BITS:
        raise layout.misfit(function, shape, f"has more than {len(_BITS)} dimensions")
    bits = _BITS[len(rest) + 1]
    most_rows, most = 2 ** (62 - bits * len(rest)), 2**bits
    if layout.segments is not None and fit.holds in (TOKENS, ROW_OF_TOKENS, WEIGHTS):
        size = layout.segments.starts.shape[0] * fit.heads
        for axis in (-2, -1) if fit.holds == WEIGHTS else (0,):
            rest[axis] = layout.segments.longest if rest[axis] > most else rest[axis]
    run = size if fit.holds == SHARED else size // max(layout.count, 1)
    if run > most_rows or any([n > most for n in rest]):
        raise layout.misfit(function, shape, f"has a run above {most_rows} or a size above {most}")
    return most_rows, *[most] * len(rest)


def _moved_on(keys: Tensor, positions: Tensor) -> Tensor:
    offsets = keys[..., 1] + positions
    return torch.stack([keys[..., 0].expand_as(offsets), offsets], -1)


def _positions(sizes: Sizes, strides: Sizes) -> Tensor:
    """The position of each index of a block, counted from its origin."""
    found = torch.zeros((), dtype=torch.int64, device="cpu")
    for i, size in enumerate(sizes):
        found = found.unsqueeze(-1) + torch.arange(size, device="cpu") * strides[i]
    return found


def _keys_of_padded_rows(keys: Tensor, order: str | None, rows: int, stride: int) -> Tensor:
    """A key for each row of a padded batch, where a sample's next row begins `stride` later."""
    if rows == keys.shape[0]:
        return keys
    runs = _moved_on(keys.unsqueeze(1), _positions([rows // keys.shape[0]], [stride]))
    return (runs.transpose(0, 1) if order == STACKED else runs).flatten(0, 1)


def _keys_of_rows(keys: Tensor, layout: Layout, fit: Fit, sizes: Shape, spans: Shape) -> Tensor:
    """A key for each row of a stacked batch, each token, or each query of each head."""
    strides = [math.prod(spans[i + 1 :]) for i in range(len(spans))]
    segments, between_rows = layout.segments, strides[0] * fit.heads
    if fit.holds == COPIES or segments is None:
        rows = _keys_of_padded_rows(keys, STACKED, sizes[0] // fit.heads, between_rows)
        return _moved_on(rows.unsqueeze(1), _positions([fit.heads], strides)).flatten(0, 1)
    rows = _keys_of_padded_rows(keys, layout.order, segments.starts.shape[0], between_rows)
    strides = [strides[0], *[0 if n == 1 else strides[i] for i, n in enumerate(spans) if i]]
    if fit.holds == WEIGHTS:
        return _keys_of_tokens(rows, segments, sizes[:-1], strides, strides[-2] + strides[-1])
    if fit.holds == TOKENS:
        return _keys_of_tokens(rows, segments, sizes[:1], strides[1:], strides[1])
    return _keys_of_tokens(rows, segments, sizes[:2], strides, strides[1])


def _keys_of_tokens(
    rows: Tensor, segments: Segments, batch: Shape, strides: Sizes, per_token: int
) -> Tensor:
    """Keys for a batch whose last axis has the tokens. Padding continues the last row.

    Each row's key first goes back by the tokens before it, so that its own first is at its origin.
    """
    padding = batch[-1] - segments.row_of_token.shape[0]
    row_of_token = F.pad(segments.row_of_token, (0, padding), value=rows.shape[0] - 1)
    origins = _moved_on(rows, segments.starts * -per_token).index_select(0, row_of_token)
    return _moved_on(origins, _positions(batch, strides))
