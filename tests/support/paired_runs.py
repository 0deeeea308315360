"""Trains the example's tiny Llama on pairs. As a script, it runs DPO on two ranks."""

import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl
from helpers import ROOT

from torchrand.integrations.transformers import InvariantTrainer

sys.path.append(str(ROOT / "examples"))
import flattened_batches as example


def words(tokens):
    return "".join(f" {example.WORDS[token]}" for token in tokens)


def pairs():
    chosen = [words(text) for text in example.TEXTS]
    columns = {"prompt": [words(text[:2]) for text in example.TEXTS], "chosen": chosen}
    return datasets.Dataset.from_dict(columns | {"rejected": chosen[3:] + chosen[:3]})


def trainer(name, folder, batch_size, ranks=1, base=InvariantTrainer):
    kind = type("Mine", (base, getattr(trl, f"{name}Trainer")), {})
    settings = example.settings(folder, batch_size, ranks)
    args = getattr(trl, f"{name}Config")(disable_dropout=False, **settings)
    scoring = transformers.LlamaForSequenceClassification
    parts = example.parts(scoring, task_type="SEQ_CLS") if name == "Reward" else example.parts()
    return kind(args=args, train_dataset=pairs(), **parts)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    adapter = example.adapter_after(trainer("DPO", folder, 1, ranks=2))
    torch.save(adapter, folder / f"{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
