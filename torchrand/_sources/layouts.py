"""The options of `per_sample` that say which rows of a draw belong to which sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.errors import SourceMismatch, bad_value
from .._arguments.limits import MOST_INTEGERS, check_count
from .._arguments.numbers import as_integer, check_flag
from .._arguments.shapes import Shape, Sizes
from .._torch import frames
from .keys import Integers, as_int64

ADJACENT, STACKED = "adjacent", "stacked"

# What a draw's batch axis holds.
SHARED = "nothing that belongs to a sample"
RUNS = "an equal run of rows for each sample in turn"
COPIES = "the whole batch several times"
TOKENS = "the samples' tokens end to end"
ROW_OF_TOKENS = "one row, whose next axis has those tokens"
WEIGHTS = "one row of attention's weights, whose last two axes have those tokens"


def refusal(function: str, reason: str) -> SourceMismatch:
    place = "" if is_dynamo_compiling() else f" at {frames.users_place()}"
    return SourceMismatch(
        f"torchrand.per_sample: {function}{place} cannot be the sample's own: {reason}. (If no "
        "block should be open here, Ctrl-C has left one open, and Python needs a restart.)"
    )


def batch_first(sizes: Sizes, dim: int) -> Shape:
    return sizes[dim], *sizes[:dim], *sizes[dim + 1 :]


class ExactLengths(list[int]):
    """`lengths` from a trainer, which has seen the batch: it has these rows, and no more tokens."""


class Segments:
    """Where each row of a padded batch lies once its tokens are put end to end.

    Compiled code reads only the tensors, so that other lengths need no other graph.
    """

    def __init__(self, lengths: list[int], is_exact: bool) -> None:
        self.is_exact = is_exact
        self.lengths, self.longest = lengths, max([0, *lengths])
        sizes = torch.tensor(lengths, dtype=torch.int64, device="cpu")
        self.starts = sizes.cumsum(0) - sizes
        self.row_of_token = torch.repeat_interleave(sizes, output_size=sum(lengths))

    def fit(self, tokens: int) -> bool:
        total = self.row_of_token.shape[0]
        return tokens == total if self.is_exact else tokens >= total


class Fit(NamedTuple):
    """How one draw fits a layout. `dim` is its batch axis, counted from the first."""

    holds: str
    dim: int
    heads: int = 1  # the rows that each of the batch's rows has become


class Layout:
    """A batch of `count` samples. `order` is the option that users know as `layout`."""

    def __init__(
        self,
        count: int,
        dim: int,
        order: str | None,
        segments: Segments | None,
        shared: bool,
        heads: int | None = None,
    ) -> None:
        self.count, self.dim, self.order = count, dim, order
        self.segments, self.shared = segments, shared
        # It is None except in attention, whose weights may have the heads in their first axis.
        self.heads = heads

    def along(self, dim: int, heads: int | None = None) -> Layout:
        return Layout(self.count, dim, self.order, self.segments, self.shared, heads)

    def options(self) -> dict[str, Any]:
        """The keywords of `per_sample` that give this layout."""
        lengths = self.segments and self.segments.lengths
        return {"dim": self.dim, "layout": self.order, "lengths": lengths, "shared": self.shared}

    def fit(self, function: str, shape: Sizes, mask: Sizes | None = None) -> Fit:
        """Finds how a draw that has dimensions fits, or raises. A mask has as many."""
        rank = len(shape)
        if not -rank <= self.dim < rank:
            if self.shared:
                return Fit(SHARED, 0)
            cure = "Pass another dim, or shared=True if the draw is the same for all samples"
            raise self.misfit(function, shape, f"has no dimension {self.dim}. {cure}")
        dim, count = self.dim % rank, self.count
        heads = self.heads if self.heads is not None and rank == 3 else 1
        if self.segments is not None:
            holds = self._find_tokens(function, self.segments, batch_first(shape, dim), heads)
            if holds is not None:
                return Fit(holds, dim, heads)
        size = (shape if mask is None else mask)[dim]
        if size == count * heads:
            return Fit(RUNS, dim)
        if count and self.order == ADJACENT and size % count == 0:
            return Fit(RUNS, dim)
        if count and self.order == STACKED and size % (count * heads) == 0:
            known = self.segments
            if known is None or not known.is_exact or size == known.starts.shape[0] * heads:
                return Fit(COPIES, dim, heads)
        if self.shared:
            return Fit(SHARED, dim)
        found = f"{'has' if mask is None else 'has a mask of'} size {size} along dimension {dim}"
        raise self.misfit(function, shape, f"{found}. {self._cure(shape, size // heads)}")

    def _find_tokens(
        self, function: str, segments: Segments, sizes: Shape, heads: int
    ) -> str | None:
        """How the draw holds a flattened batch, or None if it should be read by rows."""
        rows = segments.starts.shape[0]
        if rows == 0 or (rows == 1 and sizes[0] == heads):  # one row is the padded batch already
            return None
        if sizes[0] == heads and len(sizes) > 1:
            may_be_weights = len(sizes) == 4 or self.heads is not None
            if may_be_weights and sizes[-1] == sizes[-2] and segments.fit(sizes[-1]):
                return WEIGHTS
            if self.heads is None and segments.fit(sizes[1]):
                return ROW_OF_TOKENS
        if self.heads is not None or not segments.fit(sizes[0]):
            return None
        if sizes[0] != rows:
            return TOKENS
        if segments.longest > 1:
            fault = "may have a row for each token or for each sample. Leave out the empty samples"
            raise self.misfit(function, sizes, fault)
        return None

    def _cure(self, shape: Sizes, rows: int) -> str:
        """Names the options under which the draw would fit."""
        cures = []
        if self.heads is None:
            axes = [i for i, size in enumerate(shape) if size == self.count]
            cures += [f"dim={i} if that is the batch axis" for i in axes]
        if rows > self.count > 0 and rows % self.count == 0:
            cures += [f'layout="{ADJACENT}" if it holds {RUNS}']
            cures += [f'layout="{STACKED}" if it holds {COPIES}']
        if self.segments is None or self.segments.is_exact:
            cures += [f"lengths if it holds {TOKENS}"]
        else:
            total = self.segments.row_of_token.shape[0]
            cures += [f"other lengths than these, which add up to {total}, if it holds {TOKENS}"]
        return f"Pass {', '.join(cures)}, or shared=True if it is the same for all samples"

    def misfit(self, function: str, shape: Sizes, fault: str) -> SourceMismatch:
        batch = f"the batch has {self.count} samples"
        return refusal(function, f"{batch}, and its shape {tuple(shape)} {fault}")

    def rows_by_sample(self, rows: int, order: str | None) -> list[range]:
        """Each sample's rows in a padded batch that has this many."""
        run = rows // self.count
        if order == STACKED:
            return [range(i, rows, self.count) for i in range(self.count)]
        return [range(i * run, (i + 1) * run) for i in range(self.count)]

    def parts(self, x: Tensor, fit: Fit, has_keys: bool = True) -> list[Tensor]:
        """Each sample's elements of a tensor that fits in this way, in one row.

        Attention's result fits as its weights do, but does not have the keys in its last axis.
        """
        x = x.movedim(fit.dim, 0)
        rows: Sequence[Tensor] = x.unflatten(0, (len(x) // fit.heads, fit.heads)).unbind()
        if self.segments is not None and fit.holds not in (RUNS, COPIES):
            axes = {TOKENS: [0], ROW_OF_TOKENS: [1], WEIGHTS: [-2, -1][: 1 + has_keys]}[fit.holds]
            rows = [x] * len(self.segments.lengths)
            for axis in axes:
                spans = zip(self.segments.starts.tolist(), self.segments.lengths, strict=True)
                rows = [row.narrow(axis, *span) for row, span in zip(rows, spans, strict=True)]
        own = self.rows_by_sample(len(rows), ADJACENT if fit.holds == RUNS else self.order)
        return [torch.cat([rows[i].flatten() for i in each]) for each in own]


def as_layout(
    function: str, count: int, dim: int, layout: str | None, lengths: Integers | None, shared: bool
) -> Layout:
    """Checks the options for a batch of `count` samples."""
    dim = as_integer(function, "dim", dim)
    check_flag(function, "shared", shared)
    if not (layout is None or (isinstance(layout, str) and layout in (ADJACENT, STACKED))):
        raise bad_value(function, "layout", f'be None, "{ADJACENT}" or "{STACKED}"', repr(layout))
    if lengths is None:
        return Layout(count, dim, layout, None, shared)
    checked = as_int64(function, "lengths", lengths, torch.device("cpu"), False)
    rows = checked.shape[0] if checked.dim() == 1 else None
    if rows != count and not (layout is not None and rows and count and rows % count == 0):
        needs = f"have one number for each of the {count} ids, or with a layout for each row"
        raise bad_value(function, "lengths", needs, f"shape {tuple(checked.shape)}")
    numbers = [int(n) for n in lengths] if isinstance(lengths, list) else checked.tolist()
    if min([0, *numbers]) < 0:
        raise bad_value(function, "lengths", "not be negative", min(numbers))
    check_count(function, "lengths' sum", sum(numbers), MOST_INTEGERS)
    return Layout(count, dim, layout, Segments(numbers, isinstance(lengths, ExactLengths)), shared)
