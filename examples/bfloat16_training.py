"""Fine-tunes distilgpt2 in float32, in bfloat16 rounded to nearest, and rounded stochastically.

bfloat16 has 8 bits of precision, so rounding to nearest loses any update below about 1/512 of a
weight. Stochastic rounding keeps such updates on average, in the same memory. Any optimiser will
do: choose one with --optimiser. It needs `transformers`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrand as tr

MODEL = "distilbert/distilgpt2"
TEXT = "A seed names a stream, and a stream gives every weight its own coin at every step of a run."
OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": partial(torch.optim.SGD, lr=3e-5, momentum=0.9),
    "Muon": partial(torch.optim.Muon, lr=2e-4),
    "AdamW": partial(torch.optim.AdamW, lr=1e-5),  # of which tr.optim.AdamW is a faster form
}
WAYS = {  # each with its dtype, and whether it is rounded stochastically
    "float32": (torch.float32, False),
    "bfloat16, to nearest": (torch.bfloat16, False),
    "bfloat16, torchrand": (torch.bfloat16, True),
}


def fine_tune(way: str, name: str, tokens: Tensor, steps: int) -> tuple[list[float], int]:
    """The loss before each step, and the bytes of the weights, gradients and states."""
    dtype, is_stochastic = WAYS[way]
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)  # with dropout off
    params = [x for x in model.parameters() if x.dim() == 2 or name != "Muon"]
    optimiser, losses = OPTIMISERS[name](params), []
    if is_stochastic:
        tr.optim.stochastic(optimiser)  # the one line
    for _ in range(steps):
        optimiser.zero_grad()
        # Many CPUs multiply bfloat16 very slowly. On a GPU, call the model as it is.
        wide = {name: weight.float() for name, weight in model.named_parameters()}
        loss = torch.func.functional_call(model, wide, tokens, {"labels": tokens}).loss
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    held: list[Any] = [
        x for p, state in optimiser.state.items() for x in (p, p.grad, *state.values())
    ]
    return losses, sum(x.nbytes for x in held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--optimiser", choices=OPTIMISERS, default="SGD")
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    gains = []
    for way in WAYS:
        losses, held = fine_tune(way, options.optimiser, tokens, options.steps)
        shown = " ".join(f"{loss:.2f}" for loss in losses)
        print(f"{way:22}{held / 2**20:5.0f} MiB   losses {shown}", flush=True)
        gains.append(losses[0] - losses[-1])
    exact, nearest, ours = gains
    if not abs(ours - exact) < abs(nearest - exact) / 2:
        raise SystemExit("stochastic rounding did not follow float32")
    print("Stochastic rounding kept the small updates, in half of float32's memory.")


if __name__ == "__main__":
    main()
