"""Hugging Face's Trainer, with the same run for any batch size, accumulation and ranks."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from .._arguments.errors import SourceMismatch, bad_value
from ..data import DataLoader, Samples
from ._layouts import NAME, Measuring, has_dropout, is_padded_on_the_left, is_paired, options_for

__all__ = ["InvariantTrainer"]

_SAMPLES = "torchrand_samples"  # the key under which they travel with their batch


class _Loader(DataLoader):
    """Gives the batches that Trainer expects, from where Trainer believes that it is."""

    trainer: transformers.Trainer
    skipped = 0  # batches of the next epoch

    def set_epoch(self, epoch: int) -> None:
        stored: Any = self.trainer.state.stateful_callbacks  # which goes into each checkpoint
        self.seek(0)
        stored[NAME] = self.state_dict()
        self.seek(epoch * self.steps_per_epoch + self.skipped // self.batches_per_step)
        self.skipped = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch, samples in super().__iter__():
            yield {**batch, _SAMPLES: samples}


class InvariantTrainer(transformers.Trainer):
    """A `transformers.Trainer` that trains from `torchrand.data.DataLoader`, inside `per_sample`.

    Runs with the same seed and total batch size take the same steps, and any of them can resume
    from another's checkpoint. The seed is `args.data_seed` if that is set, and otherwise
    `args.seed`. As the first base of a class it serves Trainer's subclasses too:
    `class Mine(InvariantTrainer, SFTTrainer)`.

    It finds the layout of flattened and packed batches, and of the pairs of trl's DPO and reward
    trainers. A base that orders the data itself, as GRPO's does, is refused.

    Attributes:
        per_sample_collate: As for the loader. Set it to False for a collator that mixes samples.
        samples: Those of the batch that is being trained on, or None before the first.
    """

    per_sample_collate: bool | dict[str, Any] = True
    samples: Samples | None = None
    _resumed: dict[str, int] | None = None  # the loader's state in the checkpoint of this `train`
    _width = 0  # of the batches that were padded on the left

    @functools.cached_property
    def per_sample_options(self) -> dict[str, Any]:
        """A dict of options of `per_sample`, such as `shared`. They replace any that are found."""
        return {}

    def _check_bases(self) -> None:
        kinds = type(self).__mro__
        for kind in [
            each for each in kinds if each not in (InvariantTrainer, transformers.Trainer)
        ]:
            is_hidden = kinds.index(kind) > kinds.index(InvariantTrainer)
            for name in ["_get_train_sampler", *["get_train_dataloader"] * is_hidden]:
                if name in vars(kind):
                    raise TypeError(
                        f"torchrand.{NAME} cannot serve {kind.__name__}, which orders the data "
                        f"itself in {name}. Here the seed must decide the order. Train with "
                        f"{kind.__name__} alone, under torchrand.enable()"
                    )

    def _check_arguments(self) -> None:
        self._check_bases()
        args = self.args
        if self.train_dataset is None:
            raise bad_value(NAME, "train_dataset", "be given for training", None)
        if args.train_sampling_strategy not in ("random", "sequential"):
            needs = 'be "random" or "sequential", since the seed decides the order'
            raise bad_value(NAME, "train_sampling_strategy", needs, args.train_sampling_strategy)
        if args.n_gpu > 1:
            needs = "be at most 1, since nn.DataParallel's threads are outside per_sample"
            raise bad_value(NAME, "the GPUs of one process", needs, args.n_gpu)
        if (ranks := self.get_tp_size() * self.get_cp_size() * self.get_sp_size()) > 1:
            raise bad_value(NAME, "the ranks that share one batch", "be 1", ranks)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Reads the loader's state first, since that decides how many steps an epoch has."""
        self._check_arguments()
        folder: Any = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        self._resumed = None
        if folder and os.path.isfile(path := os.path.join(folder, TRAINER_STATE_NAME)):
            stored: Any = transformers.TrainerState.load_from_json(path).stateful_callbacks
            self._resumed = stored.get(NAME)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        self._check_arguments()
        args, collate = self.args, self.data_collator
        dataset: Any = self.train_dataset
        if hasattr(dataset, "remove_columns"):  # as a Hugging Face data set does
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="Training")
        loader = _Loader(
            dataset,
            self._train_batch_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            global_batch_size=self.get_total_train_batch_size(args),
            shuffle=args.train_sampling_strategy == "random",
            drop_last=args.dataloader_drop_last,
            rank=args.process_index,
            num_replicas=args.world_size,
            per_sample_collate=self.per_sample_collate,
            collate_fn=Measuring(collate),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        loader.trainer = self
        if self._resumed is not None:
            loader.load_state_dict(self._resumed)
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> DataLoader:
        dataloader.skipped = num_batches
        return dataloader

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Tensor:
        if _SAMPLES not in inputs:
            needs = "come from this class's get_train_dataloader"
            raise bad_value(NAME, "a training batch", needs, f"one with {list(inputs)}")
        own = dict(inputs)
        samples = own.pop(_SAMPLES)
        is_shifted = is_padded_on_the_left(own)  # which is read before the batch goes to a GPU
        with self._block(samples, own):
            loss = super().training_step(model, own, *args, **kwargs)
        if is_shifted and samples._tally.drawn:
            self._check_width(inputs["attention_mask"].shape[1])
        return loss

    @contextlib.contextmanager
    def _block(self, samples: Samples, batch: dict[str, Any]) -> Iterator[None]:
        self.samples, paired = samples, is_paired(self, self.data_collator)
        options = options_for(batch, len(samples.ids), paired, self.per_sample_options)
        try:
            with samples.block(**options):
                yield
        except SourceMismatch as error:
            cure = f"torchrand.{NAME} takes these options in the dict trainer.per_sample_options"
            raise SourceMismatch(f"{error}\n{cure}") from error

    def _check_width(self, width: int) -> None:
        """Padding on the left moves a text's masks, unless the width is fixed."""
        self._width = self._width or width
        if width != self._width and has_dropout(self.model):
            raise ValueError(
                f"torchrand.{NAME}: the batches are padded on the left, to {self._width} and to "
                f"{width} tokens, so the model's draws depend on the batch. Set the tokenizer's "
                'padding_side to "right", or pad every batch to one length'
            )
