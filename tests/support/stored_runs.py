"""Runs whose checkpoints are in tests/fixtures/runs-0.3.0, which this script wrote under 0.3.0.

Each fits a line to noisy items for nine steps, of which an epoch then had three.
"""

import json
import sys
from pathlib import Path

import lightning
import torch
import transformers
from data_sets import Noisy
from whole_runs import QUIET

import torchrand as tr
from torchrand.integrations.lightning import InvariantCallback
from torchrand.integrations.transformers import InvariantTrainer

SAVED_AT = 4


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def forward(self, x):
        guesses = torch.nn.functional.dropout(x[:, 1:]) @ self.weight
        return {"loss": (guesses - x[:, 0]).square().mean()}

    def training_step(self, item):
        with item[1]:
            return self(item[0])

    def configure_optimizers(self):
        optimiser = torch.optim.SGD(self.parameters(), 0.1)
        steps = self.trainer.max_epochs * 3
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.1, steps)
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]


def in_trainer(folder, batch_size, checkpoint=None):
    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=8 // batch_size,
        optim="sgd",
        learning_rate=0.1,
        save_steps=SAVED_AT,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = InvariantTrainer(Line(), args, lambda items: {"x": torch.stack(items)}, Noisy())
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model.weight.tolist()


def in_lightning(folder, batch_size, checkpoint=None):
    def save(trainer, module, outputs, item, index):
        if item[1].ends_step and trainer.global_step == SAVED_AT:
            trainer.save_checkpoint(folder / "lightning.ckpt")

    saving = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=save)
    options = {"accelerator": "cpu", "precision": "64-true", **QUIET}
    trainer = lightning.Trainer(max_epochs=3, callbacks=[InvariantCallback(), saving], **options)
    loader = tr.data.DataLoader(Noisy(), batch_size, seed=5, global_batch_size=8)
    trainer.fit(line := Line(), loader, ckpt_path=checkpoint)
    return line.weight.tolist()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    weights = {run.__name__: run(folder, 4) for run in (in_trainer, in_lightning)}
    (folder / "weights.json").write_text(json.dumps(weights) + "\n")
