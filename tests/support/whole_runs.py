"""Trains a tiny BERT in a plain loop, Trainer and Lightning: `whole_runs.py folder run...`.

A run is named "loop-batch_size-what". "fresh" trains to the end, "killed" stops at KILLED_AT and
leaves only its checkpoint, and "resumed" goes on from that. Each saves its last weights.
"""

import contextlib
import os
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import torchrand as tr
from torchrand.integrations.lightning import InvariantCallback
from torchrand.integrations.transformers import InvariantTrainer

GLOBAL_BATCH, EPOCHS, KILLED_AT = 8, 3, 4  # an epoch has three steps, and 3 texts come twice
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmno"]
TEXTS = [{"input_ids": tr.randint(5, 20, (6 + i % 7,), key=tr.key(i)).tolist()} for i in range(21)]
RANKS = int(os.environ.get("WORLD_SIZE", 1))
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class Killed(Exception):
    pass


def parts():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=20, num_attention_heads=2, **sizes)
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    return transformers.BertForMaskedLM(config).double().train(), collator


def optimiser_of(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def summed(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def loss_of(model, batch, samples):
    """The mean over the batch's samples, which unlike that over its tokens adds up."""
    with samples:
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return summed(logits, batch["labels"]) / len(logits)


def loader_of(batch_size, collator, **options):
    options |= {"global_batch_size": GLOBAL_BATCH, "collate_fn": collator}
    return tr.data.DataLoader(TEXTS, batch_size, seed=1, **options)


def plain(folder, batch_size, what):
    (model, collator), path = parts(), folder / "plain.pt"
    loader = loader_of(batch_size, collator, num_workers=int(what == "killed"))
    saved = model, (optimiser := optimiser_of(model)), loader
    if what == "resumed":
        for each, state in zip(saved, torch.load(path), strict=True):
            each.load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    while loader.state_dict()["step"] < EPOCHS * loader.steps_per_epoch:
        for batch, samples in loader:
            (loss_of(wrapped, batch, samples) / loader.batches_per_step).backward()
            if samples.ends_step:
                optimiser.step(), optimiser.zero_grad()
            if what == "killed" and samples.ends_step and samples.step + 1 == KILLED_AT:
                if RANKS == 1 or dist.get_rank() == 0:
                    torch.save([each.state_dict() for each in saved], path)
                raise Killed
    return model


def trainer(folder, batch_size, what):
    class Killing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if what == "resumed":
                next(iter(train_dataloader))
            if what == "killed" and state.global_step > KILLED_AT:
                raise Killed

    class Other(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            assert set(inputs) == {"input_ids", "attention_mask", "labels"}
            return super().training_step(model, inputs, num_items_in_batch)

    class Mine(InvariantTrainer, Other):
        pass

    model, collator = parts()
    args = transformers.TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=GLOBAL_BATCH // (batch_size * RANKS),
        num_train_epochs=EPOCHS,
        save_strategy="steps" if what == "killed" else "no",
        save_steps=KILLED_AT,
        use_cpu=True,
        seed=2 if what == "reseeded" else 1,
        disable_tqdm=True,
    )
    Mine(
        model,
        args,
        collator,
        [text | {"unused": "x"} for text in TEXTS],
        compute_loss_func=lambda out, labels, num_items_in_batch: (
            summed(out.logits, labels) / num_items_in_batch
        ),
        callbacks=[Killing()],
        optimizers=(optimiser_of(model), None),
    ).train(resume_from_checkpoint=what in ("resumed", "reseeded"))
    return model


def in_lightning(folder, batch_size, what, stop=(KILLED_AT, True), **options):
    """It is killed at the first batch after which global_step and ends_step are `stop`."""
    (model, collator), path = parts(), folder / "lightning.ckpt"

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            if what == "killed" and ("in", batch[1].step, batch[1].ends_step) == stop:
                self.trainer.save_checkpoint(path)
                raise Killed
            return loss_of(self.model, *batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if what == "killed" and (self.global_step, batch[1].ends_step) == stop:
                self.trainer.save_checkpoint(path)
                raise Killed

        def on_train_epoch_end(self):
            if what == "killed" and self.current_epoch == stop:
                self.trainer.save_checkpoint(path)
                raise Killed

        def configure_optimizers(self):
            return optimiser_of(model)

        def train_dataloader(self):
            loader = loader_of(batch_size, collator)
            next(iter(loader))  # as a tuner of the learning rate would
            return loader

    fitter = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=EPOCHS,
        precision="64-true",
        callbacks=[InvariantCallback()],
        **QUIET,
        **options,
    )
    fitter.fit(Module(), ckpt_path=path if what == "resumed" else None)
    if what == "killed":  # by max_steps
        fitter.save_checkpoint(path)
        raise Killed
    return model


LOOPS = {"plain": plain, "trainer": trainer, "lightning": in_lightning}


def weights(loop, folder, batch_size, what, **options):
    with contextlib.suppress(Killed):
        model = LOOPS[loop](folder, batch_size, what, **options)
        assert what != "killed"
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for run in sys.argv[2:]:
        loop, batch_size, what = run.split("-")
        found = weights(loop, Path(sys.argv[1]), int(batch_size), what)
        torch.save(found, Path(sys.argv[1], f"{run}-{dist.get_rank()}.pt"))
        dist.barrier()
    dist.destroy_process_group()
