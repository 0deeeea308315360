"""Evaluates in Trainer and Lightning. As a script, it stores what two ranks find."""

import itertools
import json
import sys
from pathlib import Path

import accelerate
import lightning
import paired_runs
import torch
import transformers
from paired_runs import example
from whole_runs import QUIET, RANKS, TEXTS, parts, summed

import torchrand as tr
from torchrand.integrations.lightning import InvariantCallback
from torchrand.integrations.transformers import InvariantTrainer


def masked_trainer(folder, batch_size, **options):
    """BERT averages over its batch's masked tokens, of which a short text may have none."""

    def metrics(found):
        labelled = found.label_ids != -100
        right = (found.predictions.argmax(-1) == found.label_ids)[labelled].sum()
        counts = len(found.label_ids), len(found.losses), labelled.sum(), right
        return dict(zip(("items", "losses", "labels", "right"), counts, strict=True))

    model, collator = parts()
    args = transformers.TrainingArguments(
        str(folder),
        per_device_eval_batch_size=batch_size,
        include_for_metrics=["loss"],
        use_cpu=True,
        disable_tqdm=True,
    )
    options = {"eval_dataset": TEXTS, "compute_metrics": metrics} | options
    return InvariantTrainer(model, args, collator, **options)


def in_trainer(folder, batch_size):
    found = masked_trainer(folder, batch_size).evaluate()
    return [found[f"eval_{name}"] for name in ("loss", "items", "losses", "labels", "right")]


def in_trl(folder, batch_size):
    def loss(trainer, dataset):
        trainer.args.per_device_eval_batch_size = batch_size
        return trainer.evaluate(dataset.select(range(9)))["eval_loss"]

    trainers = [paired_runs.trainer(name, folder, 1, RANKS) for name in ("DPO", "Reward")]
    for is_flat in False, True:
        args = example.trl.SFTConfig(padding_free=is_flat, **example.settings(folder, 1, RANKS))
        texts = example.datasets.Dataset.from_dict({"input_ids": example.TEXTS})
        trainers.append(example.Trainer(args=args, train_dataset=texts, **example.parts()))
    for i, weight in enumerate(trainers[0].model.parameters()):  # or DPO's loss is always log 2
        tr.add_noise_(weight, 0.3 * weight.requires_grad, key=tr.key(i))
    return [loss(each, each.train_dataset) for each in trainers]


def in_lightning(folder, batch_size, on_step=False, **options):
    model, collator = parts()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def configure_model(self):
            """Some strategies demand this method."""

        def validation_step(self, item):
            batch, samples = item
            logits = self.model(batch["input_ids"], batch["attention_mask"]).logits
            with samples:
                loss = summed(logits, batch["labels"]) + torch.rand(len(logits)).sum()
            self.log(
                "loss", loss / len(logits), on_step=on_step, batch_size=len(logits), sync_dist=True
            )

    options = {"accelerator": "cpu", "devices": RANKS, "precision": "64-true", **QUIET, **options}
    trainer = lightning.Trainer(callbacks=[InvariantCallback()], **options)
    loader = tr.data.EvalLoader(TEXTS, batch_size, seed=1, collate_fn=collator)
    return [trainer.validate(Module(), loader, verbose=False)[0]["loss"]]


def check_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    for length, batch_size in itertools.product((2, 12, 13), (1, 3, 4, 16)):
        loader = accelerator.prepare(tr.data.EvalLoader(range(length), batch_size, seed=0))
        gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch, _ in loader])
        total = accelerator.reduce(sum(batch.sum() for batch, _ in loader))
        assert gathered.tolist() == [*range(length)] and total == gathered.sum()


LOOPS = in_trainer, in_trl, in_lightning

if __name__ == "__main__":
    import pytest

    folder = Path(sys.argv[1])
    found = {loop.__name__: [loop(folder, size) for size in (1, 4, 32)] for loop in LOOPS}
    sharding = lightning.pytorch.strategies.ModelParallelStrategy
    found["in_lightning"].append(in_lightning(folder, 4, strategy=sharding(1, 2), precision=32))
    with pytest.raises(RuntimeError, match="only 1 of 2 ranks would have a last batch"):
        in_lightning(folder, 5, strategy=sharding(2, 1), precision=32)
    with pytest.raises(RuntimeError, match="on_step=True"):
        in_lightning(folder, 5, on_step=True)
    check_accelerate()
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
