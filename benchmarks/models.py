"""Whole programs under stock and each way to convert them, on one thread: `make bench-models`.

Words on the command line pick the programs whose names contain them, and "compiled" picks the
compiled step.
"""

from __future__ import annotations

import contextlib
import math
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from harness.conversions import best_in_turns, converted
from harness.results import Table
from harness.timing import best_times
from harness.worker import Worker
from workloads.programs import CEILINGS, PROGRAMS, SMALL_GPT2, training_step

import torchrand as tr

WAYS = "enable", "drop_in=False", "patch"


def report_fine_tuning() -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/fine_tune.py"))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"])
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    runs: dict[str, list[tuple[float, int]]] = {"stock": [], "enable": []}
    for way in [*runs] * 2:
        with converted(way, None):
            runs[way].append(
                example["step"](model, optimiser, torch.randint(50_000, (1, 1024)))[1:]
            )
    table = Table("distilgpt2", "way", "seconds", "MiB kept for backward", "speed over stock's")
    for way, own in runs.items():
        table.add(way, min(own)[0], min(own)[1] / 2**20, min(runs["stock"])[0] / min(own)[0])


class CompiledStep:
    """In a process of its own, since `enable` and `disable` make torch.compile start again."""

    def prepare(self, way: str) -> None:
        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        if way == "enable":
            tr.enable()
        self.step = training_step(lambda: torch.compile(SMALL_GPT2()))[1]
        self.step()

    def time(self) -> float:
        return best_times({"step": self.step}, rounds=0)["step"]


def report_compiled(name: str) -> None:
    with contextlib.ExitStack() as stack:
        workers = {way: Worker(CompiledStep) for way in ("stock", "enable")}
        for way, worker in workers.items():
            stack.callback(worker.close)
            worker.send("prepare", way)
        for worker in workers.values():
            worker.receive(limit=900)
        turns = [[worker.call("time") for worker in workers.values()] for _ in range(30)]
    stock, ours = map(min, zip(*turns, strict=True))
    Table("Compiled", "under torch.compile", "stock, ms", "enable").add(
        name, stock * 1e3, stock / ours
    )


def is_chosen(name: str) -> bool:
    return any(word in name for word in sys.argv[1:] or [""])


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    table = Table("Programs", "program", "stock, ms", *WAYS, judged=["enable"], ratios=WAYS)
    for name in filter(is_chosen, PROGRAMS):
        (model, job), best = PROGRAMS[name](), dict.fromkeys(["stock", *WAYS], math.inf)
        for turn in range(20):
            for way in best if turn < 2 or best["stock"] < 1 else ():
                with converted(way, model):
                    best[way] = min(best[way], best_times({way: job}, rounds=0)[way])
        table.add(name, best["stock"] * 1e3, *[best["stock"] / best[way] for way in WAYS])
    if is_chosen("compiled"):
        report_compiled("GPT-2 of width 128: a training step")
    if is_chosen("distilgpt2"):
        report_fine_tuning()
    table = Table("Against no dropout", "a training step", "stock", "enable")
    for name in filter(is_chosen, CEILINGS):
        rates = {"stock": 0.1, "enable": 0.1, "ceiling": 0.0}
        best = best_in_turns({way: (way, CEILINGS[name](rate)[1]) for way, rate in rates.items()})
        table.add(name, *[best["ceiling"] / best[way] for way in ("stock", "enable")])


if __name__ == "__main__":
    main()
