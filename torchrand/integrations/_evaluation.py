"""Evaluation in Hugging Face's Trainer, over every item once and with one loss for any batching."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..data import EvalLoader, Samples
from ..data._accelerate import AcceleratorLink
from ._layouts import LENGTHS

_IGNORED = -100  # the label of a token that has no loss


class TrainersEvalLoader(EvalLoader):
    """Trainer gathers each batch's results, so every rank must have as many batches, of one size.

    The last round may therefore have fillers. Accelerate drops their results, as it does its own.
    """

    _always_gathers = True
    samples: Samples  # these three describe the batch that was last handed out
    lengths: list[int] | None
    is_filler: bool

    def __init__(self, accelerator: Any, **options: Any) -> None:
        super().__init__(**options)
        self._accelerator_link = AcceleratorLink(accelerator, moves_batches=True)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        schedule = self._schedule()
        for batch, samples in super().__iter__():
            self.samples, self.is_filler = samples, schedule.is_filler(samples.ends_step)
            self.lengths = batch.pop(LENGTHS) if LENGTHS in batch else None
            yield batch


def counted_labels(batch: Mapping[str, Any], shifts_labels: bool) -> Tensor | None:
    labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, Tensor):
        return None
    is_shifted = shifts_labels and "shift_labels" not in batch
    return ((labels[..., 1:] if is_shifted else labels) != _IGNORED).sum()


class MeanLoss:
    """The mean over all the terms. Trainer's own is over the batches, and so depends on them."""

    def __init__(self) -> None:
        self.sums: Tensor | None = None  # of the losses and of the terms

    def add(self, loss: Tensor, terms: Tensor | int) -> None:
        loss = loss.cpu() if loss.is_mps else loss  # which has no float64, and no other ranks
        weight = torch.as_tensor(terms).to(loss.device).double()
        total = torch.where(weight > 0, loss.mean() * weight, 0)  # a mean of no terms is NaN
        own = torch.stack([total, weight])
        self.sums = own if self.sums is None else self.sums + own


def repeated_for_samples(loss: Tensor, count: int) -> Any:
    """Trainer repeats a loss by its batch size, for `compute_metrics`. A short batch has fewer."""
    return types.SimpleNamespace(repeat=lambda _: loss.repeat(count))


@contextlib.contextmanager
def temporary_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an object an attribute of its own for a while."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    try:
        vars(owner)[name] = value
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)
