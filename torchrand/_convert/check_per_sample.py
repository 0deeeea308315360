"""Finds the draws that fit a batch by chance, by comparing the draws of several batches."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from .._arguments.errors import SourceMismatch, bad_type, bad_value
from .._record.draw import Draw
from .._record.record import record
from .._sources.global_generators import foreign_states
from .._sources.keys import as_int64, key
from .._sources.overrides import in_stock_block
from .._torch import frames
from .per_sample import per_sample

Ids = TypeVar("Ids", Tensor, Sequence[int])
_FUNCTION = "check_per_sample"


def _failure(text: str) -> ValueError:
    return ValueError(f"torchrand.{_FUNCTION}: {text}")


def _named(draw: Draw) -> str:
    return f"{draw.function} at {draw.place}"


def _is_alike(whole: Draw, part: Draw, rows: list[int]) -> bool:
    """Whether each of these rows of the whole batch had the same key and positions in the part."""
    if whole.key is None or part.key is None or whole._positions != part._positions:
        return False
    ours, theirs = (
        draw.key.reshape(-1, 2).tolist() for draw in (whole, part) if draw.key is not None
    )
    if len(ours) == 1:
        return ours == theirs
    run, rest = divmod(len(theirs), len(rows))  # a user's own keys may be several for a sample
    return rest == 0 and theirs == [each for row in rows for each in ours[row * run :][:run]]


def _compare(whole: record, size: int, part: record, rows: list[int]) -> None:
    for ours, theirs in zip(whole, part, strict=False):
        if (ours.function, ours.place) != (theirs.function, theirs.place):
            raise _failure(
                f"the batch decides which draws are made: {_named(ours)}, of shape "
                f"{tuple(ours.shape)}, for {size} samples, and in its turn {_named(theirs)}, of "
                f"shape {tuple(theirs.shape)}, for {len(rows)}"
            )
        if not _is_alike(ours, theirs, rows):
            raise _failure(
                f"{_named(ours)} is not the sample's own. Its shape is {tuple(ours.shape)} for "
                f"{size} samples and {tuple(theirs.shape)} for {len(rows)}, and a sample's values "
                "differ between the two. Is its batch axis `dim`, and does it name no generator?"
            )


def _place_of(error: Exception) -> str:
    stack = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if frames.is_users(f)]
    return f"{stack[-1][0].f_code.co_filename}:{stack[-1][1]}" if stack else "<torch>:0"


def check_per_sample(function: Callable[[Ids], object], ids: Ids, *, dim: int = 0) -> record:
    """Checks that a function's draws belong to its samples, which `per_sample` takes on trust.

    It calls the function in `per_sample` blocks, for all the ids and for smaller batches in other
    orders, and raises a `ValueError` for the first draw that gives a sample other values in one of
    them. Draws inside `torchrand.stock` are not checked.

    Args:
        function: What runs the model, in training mode, on a batch of these ids. It must pad every
            batch to the same length.
        ids: A list or tensor of integers, for samples that differ as real ones do.
        dim: The batch axis, as for `per_sample`.

    Returns:
        The `record` of the whole batch. A draw with a single key is shared by all the samples.

    Example:
        >>> x = torch.ones(4, 4, 8)
        >>> len(tr.check_per_sample(lambda ids: tr.dropout(x[:, ids]), [0, 1, 2, 3], dim=1))
        1
        >>> tr.check_per_sample(lambda ids: tr.dropout(x[:, ids]), [0, 1, 2, 3])
        Traceback (most recent call last):
        ValueError: torchrand.check_per_sample: the draw at ... (4, 3, 8) ...
    """
    if not callable(function):
        raise bad_type(_FUNCTION, "function", "callable", function)
    numbers = as_int64(_FUNCTION, "ids", ids, key(0).device)
    if numbers.dim() != 1 or len(numbers) == 0:
        raise bad_value(_FUNCTION, "ids", "be one row, not empty", f"shape {tuple(numbers.shape)}")
    # A batch of one would take a shared draw as its own, so too few ids are repeated.
    size: int = max(len(numbers), 3)
    batches = [[*range(size)], [*range(size - 1, 0, -1)], [size - 1, 0], [*range(1, size), 0]]
    shown, whole = record(), None

    for rows in batches:
        chosen = [row % len(numbers) for row in rows]
        some = ids[chosen] if isinstance(ids, Tensor) else numbers[chosen].tolist()
        part, refusal, states = record(), None, foreign_states()
        part._log.is_wanted = lambda: not in_stock_block()
        try:
            with per_sample(key(0), some, dim=dim), part, shown if whole is None else record():
                function(some)
        except SourceMismatch as error:
            refusal = error
        whole = part if whole is None else whole
        _compare(whole, size, part, rows)
        if refusal is not None:
            reason = str(refusal).removeprefix("torchrand.per_sample: ")
            raise _failure(f"the draw at {_place_of(refusal)} is refused: {reason}") from refusal
        if len(whole) != len(part):
            extra = max(whole, part, key=len)[min(len(whole), len(part))]
            raise _failure(
                f"the batch decides how many draws are made: {_named(extra)}, of shape "
                f"{tuple(extra.shape)}, is made for only one of {size} and {len(rows)} samples"
            )
        for name, state in foreign_states().items():
            if state != states[name]:
                raise _failure(f"the function draws from {name}, which per_sample does not reach")
    return shown
