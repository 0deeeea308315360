"""Fine-tunes a tiny Llama with trl and LoRA in many ways, and gets the same adapter from each.

The runs have padded and flattened batches of three sizes, and one or two ranks. One resumes on one
rank what two began. The model has LoRA's dropout and attention's. It needs trl and peft.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from torch import Tensor

import torchrand as tr
from torchrand.integrations.transformers import InvariantTrainer

GLOBAL_BATCH, STEPS, SAVED_AT = 4, 6, 4  # an epoch has three steps
WORDS = ["<pad>", "<end>", *"abcdefghijklmnopqr"]
TEXTS = [tr.randint(2, len(WORDS), (4 + i % 7,), key=tr.key(i)).tolist() for i in range(10)]


class Trainer(InvariantTrainer, trl.SFTTrainer):
    """This is all that a program adds."""


def parts(kind: Any = transformers.LlamaForCausalLM, **lora: Any) -> dict[str, Any]:
    """The model, and what else a trainer needs."""
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    numbers = {word: i for i, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_attention_heads=2, attention_dropout=0.2, **sizes
    )
    config.num_labels = 1  # for a model that gives scores
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=4, lora_dropout=0.2, target_modules="all-linear", **lora)
    return {"model": peft.get_peft_model(kind(config), adapters), "processing_class": tokenizer}


def settings(folder: Path, batch_size: int, ranks: int = 1) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": GLOBAL_BATCH // (batch_size * ranks),
        "max_steps": STEPS,
        "save_steps": SAVED_AT,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_length": None,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }


def adapter_after(trainer: Any, checkpoint: Path | None = None) -> Tensor:
    """Trains, and gives how far each weight of the adapter is from where it began."""
    weights = [each for each in trainer.model.parameters() if each.requires_grad]
    before = torch.nn.utils.parameters_to_vector(weights).detach()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return torch.nn.utils.parameters_to_vector(weights).detach() - before


def fine_tune(
    folder: Path,
    batch_size: int,
    padding_free: bool,
    ranks: int = 1,
    checkpoint: Path | None = None,
    kind: Any = Trainer,
) -> Tensor:
    args = trl.SFTConfig(padding_free=padding_free, **settings(folder, batch_size, ranks))
    texts = datasets.Dataset.from_dict({"input_ids": TEXTS})
    return adapter_after(kind(args=args, train_dataset=texts, **parts()), checkpoint)


def gap(adapter: Tensor, expected: Tensor) -> float:
    return float((adapter - expected).norm() / expected.norm())


def main(folder: Path) -> None:
    stock = [fine_tune(folder, size, False, kind=trl.SFTTrainer) for size in (4, 2)]
    print(f"With stock, the adapters of batches of 4 and 2 differ by {gap(*stock):.0%}.")
    runs = {
        f"{'flattened' if is_flat else 'padded'} batches of {size}": fine_tune(
            folder, size, is_flat
        )
        for is_flat in (False, True)
        for size in (4, 2, 1)
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, __file__, str(folder / "two")], check=True)
    runs["flattened batches of 2, on two ranks"] = torch.load(folder / "two" / "adapter.pt")
    checkpoint = folder / "two" / f"checkpoint-{SAVED_AT}"
    runs["padded batches of 1, resumed from those"] = fine_tune(folder, 1, False, 1, checkpoint)

    gaps = {name: gap(adapter, runs["padded batches of 4"]) for name, adapter in runs.items()}
    for name, each in gaps.items():
        print(f"{name:40} differ from the first by {each:.0e}")
    if not max(gaps.values()) < 1e-5 < gap(*stock):
        raise SystemExit("a run depended on its batching, or stock's did not")
    print("With torchrand, every run gave the same adapter.")


def on_one_of_two_ranks(folder: Path) -> None:
    adapter = fine_tune(folder, 2, True, ranks=2)
    if torch.distributed.get_rank() == 0:
        torch.save(adapter, folder / "adapter.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:]:
        on_one_of_two_ranks(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
