"""What a batch-invariant run costs, on one thread: `make bench-runs`."""

from __future__ import annotations

import itertools
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchsde
import transformers
from harness.conversions import best_in_turns
from harness.results import Table
from harness.timing import best_times
from workloads.programs import SMALL_GPT2, augment, training_step

import torchrand as tr

# In a new interpreter, since the first call is the one that is measured.
STARTING = """
import re, time, torch, torchrand as tr
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
torch.set_num_threads(1)
dataset, options = {}, dict({})
for step in 0, 10**12:
    open("/proc/self/clear_refs", "w").write("5")  # which resets the peak
    before, start = peak(), time.perf_counter()
    if step == 0:
        loader = tr.data.DataLoader(dataset, 256, seed=0, **options)
    loader.seek(step)
    next(iter(loader))
    print((time.perf_counter() - start) * 1e3, peak() - before)
"""
MIXTURE = "tr.data.Mixture([range(10**10), range(10**7), range(999)], [7, 2, 1], length=10**10)"
# The data set, and the loader's options.
STARTS = {
    "10^10 samples": ("range(10**10)", ""),
    "a mixture of 10^10 samples": (MIXTURE, ""),
    "10^7 items with weights": ("range(10**7)", "weights=torch.rand(10**7)"),
    "10^7 items with a list of lengths": (
        "range(10**7)",
        "lengths=[5 + i % 196 for i in range(10**7)]",
    ),
}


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


def gpt2_in_per_sample() -> float:
    step: Any = training_step(SMALL_GPT2)[1]
    of_samples = partial(step, partial(tr.per_sample, tr.key(0), torch.arange(4)))
    best = best_in_turns({"peer": ("enable", step), "ours": ("stock", of_samples)})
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


def brownian_increments() -> float:
    """The tree has diffusers' settings, and each query is one of a sampler's 30 steps."""
    size, times = (4, 128, 128), torch.linspace(14.6, 0.03, 31).tolist()

    def sample(motion: Callable[[float, float], object]) -> None:
        for later, earlier in itertools.pairwise(times):
            motion(earlier, later)

    options = {"entropy": 0, "tol": 1e-6, "pool_size": 24, "halfway_tree": True}
    jobs = {
        "tree": lambda: sample(
            torchsde.BrownianInterval(0.0, 15.0, size, torch.float32, **options)
        ),
        "ours": lambda: sample(tr.BrownianMotion(0, 15, size, key=tr.key(0))),
    }
    best = best_times(jobs)
    return best["tree"] / best["ours"]


def padding(is_grouped: bool) -> float:
    """The percentage of an epoch's tokens that are padding."""
    lengths = tr.randint(5, 201, (40_000,), key=tr.key(0))
    loader = tr.data.DataLoader(lengths, 8, seed=0, lengths=lengths if is_grouped else None)
    return 100 - 100 * int(lengths.sum()) / sum(8 * int(batch.max()) for batch, _ in loader)


RATIOS: dict[str, Callable[[], float]] = {
    "augmenting 32 x 32 images, against torch's loader": loading,
    "dropout both ways on a flattened (1, 8192, 768), against padded": flattened_dropout,
    "a Brownian increment of (4, 128, 128), against torchsde's tree": brownian_increments,
    "a step of the GPT-2 of width 128 in per_sample, against enable": gpt2_in_per_sample,
}


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    table = Table("Starting a loader", "work", "ms", "MB", judged=())
    for name, (dataset, options) in STARTS.items():
        program = STARTING.format(dataset, options)
        lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
        for row, line in zip(["the first batch of", "a seek in"], lines, strict=True):
            table.add(f"{row} {name}", *map(float, line.split()))
    table = Table("Padding", "lengths from 5 to 200, in steps of 8", "% of the tokens", ratios=())
    table.add("shuffled", padding(False))
    table.add("with lengths", padding(True))
    table = Table("Runs", "work", "the peer's time over ours")
    for name, measure in RATIOS.items():
        table.add(name, measure())


if __name__ == "__main__":
    main()
