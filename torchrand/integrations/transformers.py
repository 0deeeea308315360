"""Hugging Face's Trainer, with the same run for any batch size, accumulation and ranks."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from .._arguments.errors import SourceMismatch, bad_value
from .._arguments.warning import warn_once
from .._sources.keys import key
from ..data import DataLoader, Mixture, Samples, seeded
from ._evaluation import (
    MeanLoss,
    TrainersEvalLoader,
    counted_labels,
    repeated_for_samples,
    temporary_attribute,
)
from ._layouts import (
    LENGTHS,
    NAME,
    LengthsCollator,
    has_dropout,
    is_padded_on_the_left,
    is_paired,
    options_for,
)
from ._training import SAMPLES, TrainersLoader

__all__ = ["InvariantTrainer"]

_STRATEGIES = "random", "sequential", "group_by_length"


class InvariantTrainer(transformers.Trainer):
    """A `transformers.Trainer` that trains from `torchrand.data.DataLoader`, inside `per_sample`.

    Runs with the same seed and total batch size take the same steps, and any of them can resume
    from another's checkpoint. The seed is `args.data_seed` if that is set, and otherwise
    `args.seed`. As the first base of a class it serves Trainer's subclasses too:
    `class Mine(InvariantTrainer, SFTTrainer)`.

    It finds the layout of flattened and packed batches, and of the pairs of trl's DPO and reward
    trainers. A base that orders the data itself, as GRPO's does, is refused.

    `evaluate` and `predict` read an `EvalLoader`, and run the model inside `per_sample` too. Their
    loss is the mean over all the labels that count, or over all the items if there are no labels.

    Attributes:
        per_sample_collate: As for the loader. Set it to False for a collator that mixes samples.
        samples: Those of the batch that is being trained or evaluated on, or None before the first.
    """

    per_sample_collate: bool | dict[str, Any] = True
    samples: Samples | None = None
    _resumed: dict[str, int] | None = None  # the loader's state in the checkpoint of this `train`

    @functools.cached_property
    def per_sample_options(self) -> dict[str, Any]:
        """A dict of options of `per_sample`, such as `shared`. They replace any that are found."""
        return {}

    @functools.cached_property
    def _left_padded_widths(self) -> set[int]:
        """The widths of the training batches so far that were padded on the left."""
        return set()

    def _check_bases(self, sampler: str, loader: str) -> None:
        """Refuses a class that overrides these methods of Trainer's, whose order would be lost."""
        kinds = type(self).__mro__
        for kind in [x for x in kinds if x not in (InvariantTrainer, transformers.Trainer)]:
            is_hidden = kinds.index(kind) > kinds.index(InvariantTrainer)
            for name in [sampler, loader] if is_hidden else [sampler]:
                if name in vars(kind):
                    raise TypeError(
                        f"torchrand.{NAME} cannot serve {kind.__name__}, which orders the data "
                        f"itself in {name}. Here the seed must decide the order. Use "
                        f"{kind.__name__} alone, under torchrand.enable()"
                    )

    def _check_arguments(self) -> None:
        self._check_bases("_get_train_sampler", "get_train_dataloader")
        if self.train_dataset is None:
            raise bad_value(NAME, "train_dataset", "be given for training", None)
        if (strategy := self.args.train_sampling_strategy) not in _STRATEGIES:
            needs = f"be one of {_STRATEGIES}, since the seed decides the order"
            raise bad_value(NAME, "train_sampling_strategy", needs, strategy)

    def _loader_options(self, dataset: Any, description: str) -> dict[str, Any]:
        """The arguments that the training loader and the evaluation loader share."""
        args, collate = self.args, self.data_collator
        if args.n_gpu > 1:
            needs = "be at most 1, since nn.DataParallel's threads are outside per_sample"
            raise bad_value(NAME, "the GPUs of one process", needs, args.n_gpu)
        if (ranks := self.get_tp_size() * self.get_cp_size() * self.get_sp_size()) > 1:
            raise bad_value(NAME, "the ranks that share one batch", "be 1", ranks)
        if hasattr(dataset, "remove_columns"):  # as a Hugging Face data set does
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        return {
            "dataset": dataset,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "rank": args.process_index,
            "num_replicas": args.world_size,
            "per_sample_collate": self.per_sample_collate,
            "collate_fn": LengthsCollator(collate),
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
        }

    def _lengths(self, dataset: Any) -> list[int]:
        """The items' lengths, from where Trainer's `group_by_length` takes them."""
        if isinstance(dataset, Mixture):
            return [length for source in dataset.datasets for length in self._lengths(source)]
        if (column := self.args.length_column_name) in getattr(dataset, "column_names", ()):
            return list(dataset.with_format(None)[column])
        name = getattr(self.processing_class, "model_input_names", ["input_ids"])[0]
        with seeded(key(0)):  # so that items that draw have the same lengths on every rank
            if not (isinstance(dataset[0], Mapping) and name in dataset[0]):
                needs = f'have a column "{column}", or items with "{name}", to group by length'
                raise bad_value(NAME, "train_dataset", needs, type(dataset).__name__)
            return [len(dataset[i][name]) for i in range(len(dataset))]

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
        args, strategy = self.args, self.args.train_sampling_strategy
        loader = TrainersLoader(
            **self._loader_options(self.train_dataset, "Training"),
            batch_size=self._train_batch_size,
            global_batch_size=self.get_total_train_batch_size(args),
            shuffle=strategy != "sequential",
            drop_last=args.dataloader_drop_last,
            lengths=self._lengths(self.train_dataset) if strategy == "group_by_length" else None,
            persistent_workers=args.dataloader_persistent_workers,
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
        if SAMPLES not in inputs:
            needs = "come from this class's get_train_dataloader"
            raise bad_value(NAME, "a training batch", needs, f"one with {list(inputs)}")
        own = dict(inputs)
        samples = own.pop(SAMPLES)
        with self._block(samples, own, own.pop(LENGTHS, None)):
            loss = super().training_step(model, own, *args, **kwargs)
        self._check_left_padding(inputs, self._left_padded_widths, bool(samples._tally.drawn))
        return loss

    def _eval_loader(self, dataset: Any, description: str) -> Any:
        """An iterable data set has no indices, so it is left to Trainer's own loader."""
        self._check_bases("_get_eval_sampler", "get_eval_dataloader")
        if isinstance(dataset, IterableDataset):
            message = f"torchrand.{NAME}: an iterable data set's evaluation depends on the batching"
            warn_once("an iterable's evaluation", message)
            return super().get_test_dataloader(dataset)
        if len(dataset) == 0:
            return super().get_test_dataloader(dataset)
        args = self.args
        if args.eval_use_gather_object and args.eval_do_concat_batches and args.world_size > 1:
            needs = "be False with eval_use_gather_object, or Trainer would drop some results"
            raise bad_value(NAME, "eval_do_concat_batches", needs, True)
        options = self._loader_options(dataset, description)
        return TrainersEvalLoader(self.accelerator, **options, batch_size=self.args.eval_batch_size)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        dataset = own[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if dataset is None and own is None:
            raise bad_value(NAME, "eval_dataset", "be given for evaluation", None)
        return self._eval_loader(own if dataset is None else dataset, "Evaluation")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._eval_loader(test_dataset, "test")

    def terms_of_loss(self, inputs: Mapping[str, Any], count: int) -> Tensor | int:
        """Returns what the loss of an evaluated batch of `count` samples was divided by.

        By default that is the number of labels other than -100, or else `count`. Override it for a
        loss that divides by something else, such as the sum of its classes' weights.
        """
        labels = counted_labels(inputs, self._loss_shifts_labels)
        is_ctc = hasattr(getattr(self.model, "config", None), "ctc_loss_reduction")
        return count if labels is None or is_ctc else labels

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, TrainersEvalLoader):
            return super().evaluation_loop(*arguments)
        mean, predict, widths = MeanLoss(), self.prediction_step, set[int]()

        # This wraps the instance's method, so a subclass's override runs inside the block too.
        def prediction_step(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            count = len(dataloader.samples.ids)
            terms = self.terms_of_loss(inputs, count)
            self._check_left_padding(inputs, widths, False)
            with self._block(dataloader.samples, inputs, dataloader.lengths):
                loss, *rest = predict(model, inputs, *args, **kwargs)
            if loss is None:
                return None, *rest
            mean.add(loss, 0 if dataloader.is_filler else terms)
            return repeated_for_samples(loss, count), *rest

        with (
            temporary_attribute(self, "prediction_step", prediction_step),
            # Each batch's loss must be its own mean.
            temporary_attribute(self.args, "average_tokens_across_devices", False),
        ):
            output = super().evaluation_loop(*arguments)
        if mean.sums is not None and output.metrics is not None:
            losses, terms = self.accelerator.gather(mean.sums[None]).sum(0)
            output.metrics[f"{metric_key_prefix}_loss"] = float(losses / terms)
        return output

    @contextlib.contextmanager
    def _block(
        self, samples: Samples, batch: Mapping[str, Any], lengths: list[int] | None
    ) -> Iterator[None]:
        self.samples, paired = samples, is_paired(self, self.data_collator)
        options = options_for(batch, len(samples.ids), lengths, paired, self.per_sample_options)
        try:
            with samples.block(**options):
                yield
        except SourceMismatch as error:
            cure = f"torchrand.{NAME} takes these options in the dict trainer.per_sample_options"
            raise SourceMismatch(f"{error}\n{cure}") from error

    def _check_left_padding(
        self, batch: Mapping[str, Any], widths: set[int], has_drawn: bool
    ) -> None:
        """Padding on the left moves a text's masks, unless the width is fixed."""
        masks_tokens = getattr(self.data_collator, "mlm", False)
        if not ((masks_tokens or has_drawn) and is_padded_on_the_left(batch)):
            return
        widths.add(batch["attention_mask"].shape[1])
        if len(widths) > 1 and (masks_tokens or has_dropout(self.model)):
            raise ValueError(
                f"torchrand.{NAME}: the batches are padded on the left, to {sorted(widths)} "
                "tokens, so their masks depend on the batch. Set the tokenizer's padding_side to "
                '"right", or pad every batch to one length'
            )
