"""Finds the draws that fit a batch by chance, by comparing the values of several batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch, bad_type, bad_value
from .._record.draw import Draw
from .._record.record import record
from .._sources.draw_count import Tally
from .._sources.keys import Integers, as_int64, key
from .._sources.layouts import ADJACENT, SHARED, STACKED, Fit, Layout, as_layout
from .._sources.overrides import in_stock_block
from .._sources.stray_draws import StrayDraw
from .._torch import private
from .block import new_block
from .comparison import Batch, can_compare, differences, parts_agree

Ids = TypeVar("Ids", Tensor, Sequence[int])
_FUNCTION = "check_per_sample"


def _failure(text: str) -> ValueError:
    return ValueError(f"torchrand.{_FUNCTION}: {text}")


class _Seen(NamedTuple):
    """A draw. It has each sample's values if the block gave it the samples' keys."""

    draw: Draw
    parts: list[Tensor] | None

    def __str__(self) -> str:
        return f"{self.draw.function} at {self.draw.place}, of shape {tuple(self.draw.shape)},"


class _Trial:
    """One call of the function, for some of the samples."""

    def __init__(self, ids: Any, places: list[int], options: dict[str, Any]) -> None:
        self.ids, self.block = ids, new_block(_FUNCTION, key(0), ids, Tally(), **options)
        self.batch = Batch(places, self.block.samples.layout)
        self.seen: list[_Seen] = []
        self.fits: list[Fit] = []
        self.record, self.result = record(), None
        self.refusal: Exception | None = None

    def run(self, function: Callable[[Any], Any]) -> None:
        self.block.samples.fits, self.record._log.on_draw = self.fits, self._note
        try:
            with torch.compiler.set_stance("force_eager"), self.block, self.record:
                self.result = function(self.ids)
        except (SourceMismatch, StrayDraw) as error:
            self.refusal = error
        finally:
            self.record._log.on_draw = None

    def _note(self, draw: Draw, result: Tensor) -> None:
        fit, parts = self.fits.pop() if self.fits else None, None
        self.fits.clear()
        if in_stock_block():
            return
        if fit is not None and fit.holds != SHARED:
            with private.no_function_modes():
                is_weights = draw.function != "scaled_dot_product_attention"
                parts = self.batch.layout.parts(result.detach(), fit, is_weights)
        self.seen.append(_Seen(draw, parts))


def _has_same_keys(first: Draw, other: Draw, places: list[int]) -> bool:
    """For a draw that all the samples share, or that has keys of the user's."""
    if first.key is None or other.key is None or first._positions != other._positions:
        return False
    ours, theirs = first.key.reshape(-1, 2).tolist(), other.key.reshape(-1, 2).tolist()
    if len(ours) == 1:
        return ours == theirs
    run, rest = divmod(len(theirs), len(places))  # a user's own keys may be several for a sample
    return rest == 0 and theirs == [each for at in places for each in ours[at * run :][:run]]


def _advice(layout: Layout) -> str:
    """The likely causes of values that differ, though their shapes fit."""
    causes = [f"its batch axis is not dim={layout.dim}"]
    if layout.order is not None:
        other = STACKED if layout.order == ADJACENT else ADJACENT
        causes.insert(0, f'it needs layout="{other}" in place of "{layout.order}"')
    if layout.segments is not None:
        causes.insert(0, "the lengths are not its tokens'")
    return f"Either {', or '.join(causes)}, or its input depends on the batch"


def _compare_draws(first: _Trial, other: _Trial) -> None:
    places = other.batch.places
    size, count = len(first.batch.places), len(places)
    for ours, theirs in zip(first.seen, other.seen, strict=False):
        if (ours.draw.function, ours.draw.place) != (theirs.draw.function, theirs.draw.place):
            found = f"{ours} for {size} samples, and in its turn {theirs} for {count}"
            raise _failure(f"the batch decides which draws are made: {found}")
        if ours.parts is None or theirs.parts is None:
            is_own = _has_same_keys(ours.draw, theirs.draw, places)
        else:
            is_own = parts_agree(ours.parts, theirs.parts, places)
        if not is_own:
            raise _failure(
                f"{ours} is not the sample's own. A sample's values differ between that batch of "
                f"{size} and one of {count}, where the shape is {tuple(theirs.draw.shape)}. "
                f"{_advice(first.batch.layout)}"
            )
    if other.refusal is not None:
        raise _failure(str(other.refusal).removeprefix("torchrand.per_sample: ")) from other.refusal
    if len(first.seen) != len(other.seen):
        extra = max(first.seen, other.seen, key=len)[min(len(first.seen), len(other.seen))]
        found = f"{extra} is made for only one of {size} and {count} samples"
        raise _failure(f"the batch decides how many draws are made: {found}")


def _options_for(layout: Layout, chosen: list[int]) -> dict[str, Any]:
    """The options of a batch of these samples, which has only their lengths."""
    options = layout.options()
    if (lengths := options["lengths"]) is not None:
        own = layout.rows_by_sample(len(lengths), layout.order)
        rows = [own[i] for i in chosen]
        in_order = zip(*rows, strict=True) if layout.order == STACKED else rows
        options["lengths"] = [lengths[row] for each in in_order for row in each]
    return options


def check_per_sample(
    function: Callable[[Ids], object],
    ids: Ids,
    *,
    dim: int = 0,
    layout: str | None = None,
    lengths: Integers | None = None,
    shared: bool = False,
) -> record:
    """Checks that a function's draws and result belong to its samples, in the layout that is given.

    It calls the function in `per_sample` blocks, for all the ids and for smaller batches in other
    orders. It raises a `ValueError` for the first draw that gives a sample other values in one of
    them, or else for a result that does. Draws inside `torchrand.stock` are not checked, and
    compiled code runs eagerly.

    Args:
        function: What runs the model, in training mode, on a batch of these ids. Unless it flattens
            the batch, it must pad every batch to the same length. Have it return each sample's
            output, since a total such as a loss can be compared only for another order. Objects
            other than tensors, arrays and numbers inside the result are not compared.
        ids: A list or tensor of integers, for samples that differ as real ones do.
        dim: As for `per_sample`.
        layout: As for `per_sample`.
        lengths: As for `per_sample`, for the batch of all the ids.
        shared: As for `per_sample`.

    Returns:
        The `record` of the whole batch. A draw with a single key is shared by all the samples.

    Example:
        >>> x = torch.rand(4, 8)
        >>> def twice(ids):
        ...     return tr.dropout(torch.cat([x[ids], x[ids]]))
        >>> len(tr.check_per_sample(twice, [0, 1, 2, 3], layout="stacked"))
        1
        >>> tr.check_per_sample(twice, [0, 1, 2, 3], layout="adjacent")
        Traceback (most recent call last):
        ValueError: torchrand.check_per_sample: dropout at ... needs layout="stacked" ...
    """
    if not callable(function):
        raise bad_type(_FUNCTION, "function", "callable", function)
    numbers = as_int64(_FUNCTION, "ids", ids, key(0).device)
    if numbers.dim() != 1 or len(numbers) == 0:
        raise bad_value(_FUNCTION, "ids", "be one row, not empty", f"shape {tuple(numbers.shape)}")
    given = as_layout(_FUNCTION, len(numbers), dim, layout, lengths, shared)
    # A batch of one would take a shared draw as its own, so too few ids are repeated.
    size: int = max(len(numbers), 3)
    trials: list[_Trial] = []
    for places in [*range(size)], [*range(size - 1, 0, -1)], [size - 1, 0], [*range(1, size), 0]:
        chosen = [place % len(numbers) for place in places]
        some = ids[chosen] if isinstance(ids, Tensor) else numbers[chosen].tolist()
        trials.append(_Trial(some, places, _options_for(given, chosen)))
        trials[-1].run(function)
        _compare_draws(trials[0], trials[-1])
    results, batches = [each.result for each in trials], [each.batch for each in trials]
    if not (results[0] is None or can_compare(results[0])):
        needs = "None, a tensor, an array, or a collection or dataclass of those"
        raise bad_type(_FUNCTION, "the function's result", needs, results[0])
    for name in differences(results, batches, "result"):
        raise _failure(
            f"the function's {name} depends on the batch. Does it mix its samples, as batch "
            "normalisation and MixUp do, or take a draw's rows in another layout than this one?"
        )
    return trials[0].record
