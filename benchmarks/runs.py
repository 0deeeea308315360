"""What a batch-invariant run costs, on one thread: `make bench-runs`."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from harness.results import Table
from harness.timing import best_times
from models import SMALL_GPT2, augment, best_in_turns, training_step

import torchrand as tr

# In a new interpreter, since the first call is the one that is measured.
FIRST_BATCH = """
import re, time, torchrand as tr
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
def measured(function):
    before, start = peak(), time.perf_counter()
    function()
    print((time.perf_counter() - start) * 1e3, peak() - before)
def first(step):
    loader = tr.data.DataLoader(range(10**10), 256, seed=0)
    loader.seek(step)
    next(iter(loader))
measured(lambda: first(0))
measured(lambda: first(10**12))
"""


class Images(torch.utils.data.Dataset[torch.Tensor]):
    images = torch.rand(256, 3, 32, 32)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> torch.Tensor:
        return augment(self.images[index])


def loading() -> float:
    loaders = {
        "torch": torch.utils.data.DataLoader(Images(), 64, shuffle=True),
        "ours": tr.data.DataLoader(Images(), 64, seed=0),
    }
    best = best_times({name: partial(list, loader) for name, loader in loaders.items()}, 30)
    return best["torch"] / best["ours"]


def _tiny_bert() -> Any:
    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=50, num_attention_heads=2, **sizes)
    return transformers.BertForMaskedLM(config)


def in_per_sample(step: Callable[..., object], peer: str) -> float:
    of_samples = partial(step, partial(tr.per_sample, tr.key(0), torch.arange(4)))
    best = best_in_turns({"peer": (peer, step), "ours": ("stock", of_samples)})
    return best["peer"] / best["ours"]


def flattened_dropout() -> float:
    """The padded batch has the same tokens in 16 rows, and wastes none."""
    x = torch.rand(1, 8192, 768, requires_grad=True)
    ids, lengths = torch.arange(16), [312, 712] * 8

    def both_ways(x: torch.Tensor, **options: Any) -> None:
        with tr.per_sample(tr.key(0), ids, **options):
            y = torch.nn.functional.dropout(x, 0.1)
        torch.autograd.grad(y, x, y.detach())

    jobs = {
        "padded": partial(both_ways, x.view(16, 512, 768)),
        "flattened": partial(both_ways, x, lengths=lengths),
    }
    best = best_times(jobs, 30)
    return best["padded"] / best["flattened"]


RATIOS: dict[str, tuple[float, Callable[[], float]]] = {
    "augmenting 32 x 32 images, against torch's loader": (0.85, loading),
    "dropout both ways on a flattened (1, 8192, 768), against padded": (0.77, flattened_dropout),
    "a step of the GPT-2 of width 128 in per_sample, against enable": (
        0.95,
        lambda: in_per_sample(training_step(SMALL_GPT2)[1], "enable"),
    ),
    "a step of a BERT of width 16 in per_sample, against stock": (
        0.6,
        lambda: in_per_sample(training_step(_tiny_bert, 50, 16)[1], "stock"),
    ),
}


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    table = Table("Starting a loader", "work", "ms", "MB")
    lines = subprocess.check_output([sys.executable, "-c", FIRST_BATCH], text=True).splitlines()
    for name, line in zip(("the first batch of 10^10 samples", "a seek"), lines, strict=True):
        time, memory = map(float, line.split())
        table.add(name, time, memory, target=50, is_met=time < 50 and memory < 20)
    table = Table("Runs", "work", "the peer's time over ours")
    for name, (target, measure) in RATIOS.items():
        table.add(name, ratio := measure(), target=target, is_met=ratio >= target)


if __name__ == "__main__":
    main()
