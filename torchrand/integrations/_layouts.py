"""Finds the options of `per_sample` that suit the batches of Hugging Face's and trl's collators."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.errors import bad_type
from .._sources.layouts import STACKED, ExactLengths

NAME = "InvariantTrainer"
LENGTHS = "torchrand_lengths"  # the key of a flattened batch's dict that holds its items' lengths
# trl's trainers and collators that put all the chosen texts first, and then all the rejected.
_PAIRED = "DPOTrainer", "RewardTrainer", "DataCollatorForPreference"


def is_paired(*objects: object) -> bool:
    kinds = [kind for each in objects for kind in type(each).__mro__]
    return any(kind.__module__.startswith("trl.") and kind.__name__ in _PAIRED for kind in kinds)


def options_for(
    batch: Mapping[str, Any],
    count: int,
    lengths: list[int] | None,
    paired: bool,
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The options for a batch of `count` samples, which has `lengths` if it is flattened.

    A padded batch gets lengths too, for models that put its rows end to end, as OPT does.
    """
    tokens = batch.get("input_ids")
    options = {"layout": STACKED if paired else None, **given}
    if not (isinstance(tokens, Tensor) and tokens.dim() == 2 and options.get("dim", 0) == 0):
        return {"lengths": lengths, **options}
    rows, width = tokens.shape
    rows_per_sample = 2 if paired and options["layout"] is not None else 1
    if lengths is not None:  # padding continues the last sample
        lengths = ExactLengths([*lengths[:-1], width - sum(lengths[:-1])])
    elif rows == count * rows_per_sample:
        # Lengths of 0 match no draw, so a shared one is never mistaken for a row for each token.
        lengths = ExactLengths([0 if options.get("shared") else width] * rows)
    return {"lengths": lengths, **options}


def is_padded_on_the_left(batch: Mapping[str, Any]) -> bool:
    mask = batch.get("attention_mask")
    return isinstance(mask, Tensor) and mask.dim() == 2 and bool((mask[:, :1] == 0).any())


def has_dropout(model: Any) -> bool:
    """Whether any rate is above 0. A block counts a dropout as a draw even if none is."""
    return any(
        isinstance(value, float) and value > 0 and (name == "p" or "drop" in name)
        for module in model.modules()
        for name, value in vars(module).items()
    )


class LengthsCollator:
    """A collator that adds its items' lengths to any batch that it has flattened.

    The batch alone cannot tell them, since its positions restart at each document of a packed item.
    """

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, items: Any) -> Mapping[str, Any]:
        tokens = _tokens_of(items)  # before the collator can change the items
        batch = self.collate(items)
        if not isinstance(batch, Mapping):
            raise bad_type(NAME, "the collator's batch", "a dict", batch)
        if len(tokens) > 1 and _is_flattened(batch, tokens):
            return {**batch, LENGTHS: [len(each) for each in tokens]}
        return batch


def _tokens_of(items: object) -> list[Any]:
    if not isinstance(items, Sequence):
        return []
    tokens = [item.get("input_ids") if isinstance(item, Mapping) else None for item in items]
    return tokens if all(hasattr(each, "__len__") for each in tokens) else []


def _is_flattened(batch: Mapping[str, Any], tokens: list[Any]) -> bool:
    """Whether the batch is one row in which each item starts where its length says."""
    row, positions = batch.get("input_ids"), batch.get("position_ids")
    *starts, total = itertools.accumulate(map(len, tokens), initial=0)
    if not (isinstance(row, Tensor) and row.shape[:-1] == (1,) and total <= row.shape[1]):
        return False
    if isinstance(positions, Tensor) and positions.shape == row.shape:  # some tokens may be masked
        return bool((positions[0, [at for at in starts if at < total]] == positions[0, 0]).all())
    joined = torch.cat([torch.as_tensor(each, dtype=row.dtype, device="cpu") for each in tokens])
    return torch.equal(row[0, :total].cpu(), joined)
