"""A LightningModule that keeps its batches. As a script, it checks the trainers on two ranks."""

import accelerate
import lightning
import pytest
import torch
from helpers import assert_same
from lightning.pytorch.strategies import ModelParallelStrategy
from loaders import RUN, loader, rows
from whole_runs import QUIET

from torchrand.integrations.lightning import InvariantCallback


class Module(lightning.LightningModule):
    """It has a loader of the next batch size for each epoch, and keeps what it was given."""

    estimates = True  # which has Lightning make the loader early, and not load its state

    def __init__(self, *batch_sizes, stop=None, **options):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.batch_sizes, self.stop, self.options, self.seen = batch_sizes, stop, options, []

    def train_dataloader(self):
        return loader(self.batch_sizes[self.current_epoch % len(self.batch_sizes)], **self.options)

    def configure_optimizers(self):
        self.estimate = self.estimates and self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, item):
        self.seen.append(item[0].cpu())
        return self.weight.sum()

    def on_train_batch_end(self, outputs, item, index):
        if self.stop is not None and len(self.seen) == self.stop[0]:
            self.trainer.save_checkpoint(self.stop[1])


def fit(module, has_callback=True, checkpoint=None, **options):
    options = {"max_epochs": 2, "accelerator": "cpu", **QUIET, **options}
    trainer = lightning.Trainer(callbacks=[InvariantCallback()] * has_callback, **options)
    trainer.fit(module, ckpt_path=checkpoint)
    return trainer.global_step, torch.cat(module.seen)


class Sharded(Module):
    def configure_model(self):
        """The strategy demands this method."""


if __name__ == "__main__":
    accelerator = accelerate.Accelerator(cpu=True)
    own = RUN.unflatten(0, (-1, 2, 2))[:, accelerator.process_index].flatten(0, 1)
    assert_same(rows(accelerator.prepare(loader(2))), own)

    for data, tensor, expected in (1, 2, RUN), (2, 1, own):
        strategy = ModelParallelStrategy(data_parallel_size=data, tensor_parallel_size=tensor)
        steps, seen = fit(Sharded(2), strategy=strategy, devices=2)
        assert steps == 8
        assert_same(seen, expected[:, :6])
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    with pytest.raises(RuntimeError, match="other ranks"):
        fit(Sharded(4), False, strategy=strategy, devices=2)
    torch.distributed.destroy_process_group()
