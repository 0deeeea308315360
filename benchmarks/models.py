"""Whole programs under stock and each way to convert them, on one thread: `make bench-models`.

All but distilgpt2 are built from configurations. Words on the command line pick the programs
whose names contain them, and "compiled" the compiled step. torchvision joins in if it is installed.
"""

from __future__ import annotations

import contextlib
import importlib.util
import math
import runpy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness.results import Table
from harness.timing import Job, best_times
from harness.worker import Worker
from torch import nn

import torchrand as tr

Program = tuple[Any, Job]  # the model to patch, if there is one, and what to time
Size = tuple[int, int]
VOCABULARY = 1000
WAYS = "enable", "drop_in=False", "patch"


def _llama() -> Any:
    sizes: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config)


def _gpt2(**sizes: Any) -> Any:
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def training_step(
    make: Callable[[], Any], words: int = VOCABULARY, size: Size = (4, 128)
) -> Program:
    """The job takes any block in which to run forward."""
    model, tokens = make().train(), torch.randint(words, size)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step(block: Callable[[], Any] = contextlib.nullcontext) -> None:
        with block():
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return model, step


def vision_step(rate: float) -> Program:
    """ConvNeXt's blocks, with dropout of both elements and channels."""

    def block() -> list[nn.Module]:
        mixing = nn.Conv2d(64, 64, 7, padding=3, groups=64), nn.Conv2d(64, 256, 1), nn.GELU()
        return [*mixing, nn.Dropout(rate), nn.Conv2d(256, 64, 1), nn.Dropout2d(rate)]

    model: Any = nn.Sequential(nn.Conv2d(3, 64, 4, 4), *block(), *block(), *block())
    model.to(memory_format=torch.channels_last)
    images = torch.rand(8, 3, 96, 96).to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        (model(images) - 1).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return model, step


def gpt2_step(rate: float) -> Program:
    return training_step(partial(SMALL_GPT2, resid_pdrop=rate, embd_pdrop=rate, attn_pdrop=rate))


def generation() -> Program:
    model, prompt = _llama().eval(), torch.randint(VOCABULARY, (1, 8))
    settings = {"do_sample": True, "min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}
    return model, partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), **settings
    )


def _grey(image: torch.Tensor) -> torch.Tensor:
    red, green, blue = image.unbind(-3)
    return (0.299 * red + 0.587 * green + 0.114 * blue).unsqueeze(-3)


def augment(image: torch.Tensor) -> torch.Tensor:
    """The seven draws of torchvision's RandomCrop, RandomHorizontalFlip and ColorJitter."""
    top, left = (int(torch.randint(0, 9, (1,))) for _ in range(2))
    image = F.pad(image, (4, 4, 4, 4))[..., top : top + 32, left : left + 32]
    image = image.flip(-1) if torch.rand(1) < 0.5 else image
    # Brightness, contrast and saturation each blend the image with another, in a random order.
    others = torch.zeros_like, lambda image: _grey(image).mean(), _grey
    order, shares = torch.randperm(3), [float(torch.empty(1).uniform_(0.6, 1.4)) for _ in others]
    for i in order:
        image = (shares[i] * image + (1 - shares[i]) * others[i](image)).clamp(0, 1)
    return image


def augmentation(transform: Callable[[torch.Tensor], object]) -> Program:
    images = torch.rand(16, 3, 32, 32)
    return None, lambda: [transform(image) for image in images]


def with_torchvision(hue: float) -> Program:
    T = importlib.import_module("torchvision.transforms")
    steps = T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4, hue)
    return augmentation(T.Compose(steps))


def idle_dropout(layer: torch.nn.Dropout) -> Program:
    """A thousand calls that draw nothing."""
    x = torch.ones(4, 128, 128, requires_grad=True)
    return layer, lambda: [layer(x) for _ in range(1000)]


SMALL_GPT2 = partial(_gpt2, n_embd=128, n_layer=4, n_head=4, vocab_size=VOCABULARY)
PROGRAMS: dict[str, Callable[[], Program]] = {
    "Llama of width 128: a training step": partial(training_step, _llama),
    "its generate, with sampling": generation,
    "crops, flips and jitter of 32 x 32 images": partial(augmentation, augment),
    "1,000 dropouts in eval": partial(idle_dropout, torch.nn.Dropout(0.1).eval()),
    "1,000 dropouts with p=0": partial(idle_dropout, torch.nn.Dropout(0.0)),
    "GPT-2 of width 128: a training step": partial(training_step, SMALL_GPT2),
    "a vision model in channels_last: a training step": partial(vision_step, 0.1),
    "making a GPT-2 of 103M parameters": lambda: (None, partial(_gpt2, n_layer=9)),
}
CEILINGS = {
    "GPT-2 of width 128": gpt2_step,
    "a vision model in channels_last": vision_step,
}
if importlib.util.find_spec("torchvision"):
    PROGRAMS["the images, through torchvision"] = partial(with_torchvision, 0)
    PROGRAMS["the images, through torchvision, with hue"] = partial(with_torchvision, 0.1)


@contextlib.contextmanager
def converted(way: str, model: Any) -> Iterator[None]:
    """A program with no model to patch runs under `override` instead."""
    with contextlib.ExitStack() as stack:
        if way in ("enable", "drop_in=False"):
            tr.enable(drop_in=way == "enable")
            stack.callback(tr.disable)
        elif way == "patch" and model is None:
            stack.enter_context(tr.override())
        elif way == "patch":
            stack.callback(tr.patch(model).undo)
        yield


def best_in_turns(jobs: dict[str, tuple[str, Job]], turns: int = 30) -> dict[str, float]:
    """The best time of each job, which runs under the way that is given with it."""
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(turns):
        for name, (way, job) in jobs.items():
            with converted(way, None):
                best[name] = min(best[name], best_times({name: job}, rounds=0)[name])
    return best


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
    table = Table("distilgpt2", "way", "seconds", "MiB kept for backward", judged=())
    for way, own in runs.items():
        table.add(way, min(own)[0], min(own)[1] / 2**20)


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
