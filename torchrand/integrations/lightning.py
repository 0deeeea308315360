"""Lightning's Trainer, with the same run for any batch size, accumulation and ranks."""

from __future__ import annotations

import functools
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from .._arguments.errors import bad_type, bad_value
from ..data import DataLoader, EvalLoader

__all__ = ["InvariantCallback"]

_NAME = "InvariantCallback"


class InvariantCallback(Callback):
    """Keeps Lightning's steps in line with those of a `torchrand.data.DataLoader`.

    It sets `accumulate_grad_batches` from the loader's global batch size, as soon as Lightning has
    the loader, so `estimated_stepping_batches` is right. It moves the loader to the first step that
    has not been trained, so any checkpoint resumes, with any batch size and ranks. `training_step`
    gets `(batch, samples)`, and runs the model inside `with samples:`.
    """

    def __init__(self) -> None:
        self._state: dict[str, int] = {}  # the loader's, as it was after the last whole step
        self._accumulation = 1  # what this callback last gave the Trainer

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A checkpoint has no gradients, so one from inside a step goes back to its start."""
        fit = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        for state in fit.get("combined_loader", []):
            if "offset" in state:
                state["offset"], self._state = 0, state  # unless this callback saved its own

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if batches := trainer.overfit_batches:  # type: ignore[attr-defined]
            needs = "be 0, since it replaces the loader's order. Use a smaller data set"
            raise bad_value(_NAME, "overfit_batches", needs, batches)
        if stage == "fit" and trainer.global_step == 0:
            self._state = {}
        # No hook comes between Lightning's making a loader and its counting that loader's steps.
        trainer.strategy.process_dataloader = functools.partial(self._process_dataloader, trainer)  # type: ignore[method-assign]

    def _process_dataloader(self, trainer: Trainer, loader: Any) -> object:
        ranks = trainer.distributed_sampler_kwargs
        is_ours = isinstance(loader, DataLoader | EvalLoader)
        if ranks and is_ours and loader.sampler.ranks == (None, None):
            loader.sampler.ranks = ranks["num_replicas"], ranks["rank"]
        if trainer.training and isinstance(loader, DataLoader):
            self._configure_from(trainer, loader)
        return type(trainer.strategy).process_dataloader(trainer.strategy, loader)

    def _configure_from(self, trainer: Trainer, loader: DataLoader) -> None:
        """Settles the loader's length, and the batches in a step."""
        if self._state:
            loader.load_state_dict(self._state)
        count, given = loader.batches_per_step, trainer.accumulate_grad_batches
        if trainer.strategy.handles_gradient_accumulation and given != count:
            needs = f"be the loader's {count}, since {type(trainer.strategy).__name__} has read it"
            raise bad_value(_NAME, "accumulate_grad_batches", needs, given)
        if given not in (1, count, self._accumulation):
            needs = f"be left out, or be the loader's {count}"
            raise bad_value(_NAME, "accumulate_grad_batches", needs, given)
        if trainer.lightning_module.automatic_optimization:
            trainer.accumulate_grad_batches = self._accumulation = count

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, DataLoader):
            raise bad_type(_NAME, "the training loader", "one torchrand.data.DataLoader", loader)
        counted = len(loader)
        self._configure_from(trainer, loader)
        if len(loader) != counted:  # as when a strategy loads its checkpoint after the optimisers
            needs = "be True, as it was in the checkpoint's run"
            raise bad_value(_NAME, "the loader's drop_last", needs, None)
        if not self._state:
            loader.seek(0)
            self._state = loader.state_dict()
        _set_progress(trainer, loader, self._state["step"])
        self.on_train_epoch_start(trainer, module)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        loader: Any = trainer.train_dataloader
        count, batches = loader.batches_per_step, trainer.num_training_batches
        if batches % count and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            needs = f"leave whole steps, of {count} batches each"
            raise bad_value(_NAME, "limit_train_batches", needs, f"{batches} batches")
        first = trainer.current_epoch * loader.steps_per_epoch  # a limit skips the rest of an epoch
        self._state["step"] = max(self._state["step"], first)
        loader.load_state_dict(self._state)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        loader: Any = trainer.train_dataloader
        count, given = loader.batches_per_step, trainer.accumulate_grad_batches
        if given != count and module.automatic_optimization:
            raise bad_value(_NAME, "accumulate_grad_batches", f"stay the loader's {count}", given)
        expected = self._state["step"], (batch_idx + 1) % count == 0
        if (batch[1].step, batch[1].ends_step) != expected:
            raise RuntimeError(f"torchrand.{_NAME}: something else has read from the loader")

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._state["step"] += batch[1].ends_step

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning expects each validation to start afresh, though a sanity check stops early."""
        for loader in CombinedLoader(trainer.val_dataloaders).flattened:
            if isinstance(loader, DataLoader):
                loader.seek(0)


def _set_progress(trainer: Trainer, loader: DataLoader, step: int) -> None:
    """Has Lightning's counts of epochs and batches say that `step` is next.

    A checkpoint counts batches of its own size, and takes an epoch that max_steps cut for whole.
    """
    fit: Any = trainer.fit_loop
    epochs, loop = fit.epoch_progress.current, fit.epoch_loop
    count, steps = loader.batches_per_step, loader.steps_per_epoch
    finished = step // steps + (step % steps * count >= trainer.num_training_batches)
    if epochs.processed > finished:
        epochs.processed = epochs.completed = finished
    done = max(step - epochs.processed * steps, 0) * count
    loop.restarting |= 0 < done < trainer.num_training_batches
    batches = loop.batch_progress.current
    batches.ready = batches.started = batches.processed = done
    batches.completed = done - loop.restarted_on_train_batch_end  # which Lightning then adds
    loop.batch_progress.is_last_batch = done == trainer.num_training_batches
