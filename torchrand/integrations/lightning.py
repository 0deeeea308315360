"""Lightning's Trainer, with the same run for any batch size, accumulation and ranks."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from .._arguments.errors import bad_type, bad_value
from ..data import DataLoader

__all__ = ["InvariantCallback"]

_NAME = "InvariantCallback"


class InvariantCallback(Callback):
    """Keeps Lightning's steps in line with those of a `torchrand.data.DataLoader`.

    It sets `accumulate_grad_batches` from the loader's global batch size, and lets a checkpoint
    resume with another batch size or number of ranks. `training_step` gets `(batch, samples)`, and
    runs the model inside `with samples:`.
    """

    def __init__(self) -> None:
        self._loader: DataLoader | None = None
        self._stored: dict[str, int] | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A checkpoint has no gradients, so one from inside a step goes back to its start."""
        fit = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        for state in fit.get("combined_loader", []):
            if "offset" in state:
                state["offset"], self._stored = 0, state

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, DataLoader):
            raise bad_type(_NAME, "the training loader", "one torchrand.data.DataLoader", loader)
        count, own = loader.batches_per_step, self._loader and self._loader.batches_per_step
        if trainer.accumulate_grad_batches not in (1, count, own):
            needs = f"be left out, or be the loader's {count}"
            raise bad_value(
                _NAME, "accumulate_grad_batches", needs, trainer.accumulate_grad_batches
            )
        if module.automatic_optimization:
            trainer.accumulate_grad_batches = count
        if self._stored is not None:  # Lightning does not load one from the end of an epoch
            loader.load_state_dict(self._stored)
        self._loader, self._stored = loader, None

        # A checkpoint counts the epoch's batches in the batch size that it was saved with.
        progress = trainer.fit_loop.epoch_loop.batch_progress
        done = loader.state_dict()["step"] % loader.steps_per_epoch * count
        if progress.is_last_batch:
            done = int(trainer.num_training_batches)
        if trainer.ckpt_path is not None:
            progress.current.increment_by(done - progress.current.ready)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        """A loader that has been made again goes on from where the last one was."""
        loader: Any = trainer.train_dataloader
        if self._loader is not None and loader is not self._loader:
            loader.load_state_dict(self._loader.state_dict())
            self._loader = loader
