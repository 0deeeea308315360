"""The loader from which Hugging Face's Trainer trains."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import transformers

from ..data import DataLoader
from ._layouts import NAME

SAMPLES = "torchrand_samples"  # the key of a batch's dict under which its Samples travel


class TrainersLoader(DataLoader):
    """Gives the batches that Trainer expects, from the epoch and the batch that Trainer names."""

    trainer: transformers.Trainer
    skipped = 0  # the batches that a resume skips, at the start of the next epoch

    def set_epoch(self, epoch: int) -> None:
        stored: Any = self.trainer.state.stateful_callbacks  # which goes into each checkpoint
        self.seek(0)
        stored[NAME] = self.state_dict()
        self.seek(epoch * self.steps_per_epoch + self.skipped // self.batches_per_step)
        self.skipped = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch, samples in super().__iter__():
            yield {**batch, SAMPLES: samples}
