"""Hugging Face's Trainer, with the same run for any batch size, accumulation and ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from torch import Tensor, nn

from .._arguments.errors import bad_type, bad_value
from ..data import DataLoader

__all__ = ["InvariantTrainer"]

_NAME = "InvariantTrainer"
_SAMPLES = "torchrand_samples"  # the key under which they travel with their batch


class _Loader(DataLoader):
    """Gives the batches that Trainer expects, from where Trainer believes that it is."""

    trainer: transformers.Trainer
    skipped = 0  # batches of the next epoch

    def set_epoch(self, epoch: int) -> None:
        # Trainer saves this dict in each checkpoint, and has just loaded any that it resumes from.
        stored: Any = self.trainer.state.stateful_callbacks
        self.seek(0)
        self.load_state_dict(stored.setdefault(_NAME, self.state_dict()))
        self.seek(epoch * self.steps_per_epoch + self.skipped // self.batches_per_step)
        self.skipped = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch, samples in super().__iter__():
            if not isinstance(batch, Mapping):
                raise bad_type(_NAME, "the collator's batch", "a dict", batch)
            position = self.sampler.position
            yield {**batch, _SAMPLES: samples}
            self.sampler.position = position  # a callback may have looked at a batch meanwhile


class InvariantTrainer(transformers.Trainer):
    """A `transformers.Trainer` that trains from `torchrand.data.DataLoader`, inside `per_sample`.

    Runs with the same seed and total batch size take the same steps, and any of them can resume
    from another's checkpoint. The seed is `args.data_seed` if that is set, and otherwise
    `args.seed`. As the first base of a class it serves Trainer's subclasses too:
    `class Mine(InvariantTrainer, SFTTrainer)`.

    Attributes:
        per_sample_collate: As for the loader. Set it to False for a collator that mixes samples.
    """

    per_sample_collate = True

    def _check_arguments(self) -> None:
        args = self.args
        if self.train_dataset is None:
            raise bad_value(_NAME, "train_dataset", "be given for training", None)
        if args.train_sampling_strategy not in ("random", "sequential"):
            needs = 'be "random" or "sequential", since the seed decides the order'
            raise bad_value(_NAME, "train_sampling_strategy", needs, args.train_sampling_strategy)
        if args.n_gpu > 1:
            needs = "be at most 1, since nn.DataParallel's threads are outside per_sample"
            raise bad_value(_NAME, "the GPUs of one process", needs, args.n_gpu)
        if (ranks := self.get_tp_size() * self.get_cp_size() * self.get_sp_size()) > 1:
            raise bad_value(_NAME, "the ranks that share one batch", "be 1", ranks)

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
            rank=args.process_index,
            num_replicas=args.world_size,
            per_sample_collate=self.per_sample_collate,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        loader.trainer = self
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> DataLoader:
        dataloader.skipped = num_batches
        return dataloader

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Tensor:
        if _SAMPLES not in inputs:
            needs = "come from this class's get_train_dataloader"
            raise bad_value(_NAME, "a training batch", needs, f"one with {list(inputs)}")
        with inputs[_SAMPLES]:
            own = {name: value for name, value in inputs.items() if name != _SAMPLES}
            return super().training_step(model, own, *args, **kwargs)
