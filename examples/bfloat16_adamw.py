"""Fine-tunes distilgpt2 in float32, in bfloat16 rounded to nearest, and with tr.optim.AdamW.

bfloat16 has 8 bits of precision, so rounding to nearest loses any update below about 1/512 of a
weight. Stochastic rounding keeps such updates on average, in the same memory. It needs
`transformers`.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrand as tr

MODEL = "distilbert/distilgpt2"
TEXT = "A seed names a stream, and a stream gives every weight its own coin at every step of a run."
WAYS = {
    "float32": (torch.float32, torch.optim.AdamW),
    "bfloat16, to nearest": (torch.bfloat16, torch.optim.AdamW),
    "bfloat16, torchrand": (torch.bfloat16, tr.optim.AdamW),
}


def fine_tune(way: str, tokens: Tensor, steps: int, lr: float) -> tuple[list[float], int]:
    """The loss before each step, and the bytes of the weights, gradients and moments."""
    dtype, kind = WAYS[way]
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)  # with dropout off
    optimiser, losses = kind(model.parameters(), lr=lr), []
    for _ in range(steps):
        optimiser.zero_grad()
        # Many CPUs multiply bfloat16 very slowly. On a GPU, call the model as it is.
        wide = {name: weight.float() for name, weight in model.named_parameters()}
        loss = torch.func.functional_call(model, wide, tokens, {"labels": tokens}).loss
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    held = [x for p, state in optimiser.state.items() for x in (p, p.grad, *state.values())]
    return losses, sum(x.nbytes for x in held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--lr", type=float, default=1e-5)
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    gains = []
    for way in WAYS:
        losses, held = fine_tune(way, tokens, options.steps, options.lr)
        shown = " ".join(f"{loss:.2f}" for loss in losses)
        print(f"{way:22}{held / 2**20:5.0f} MiB   losses {shown}", flush=True)
        gains.append(losses[0] - losses[-1])
    exact, nearest, ours = gains
    if not abs(ours - exact) < abs(nearest - exact) / 2:
        raise SystemExit("stochastic rounding did not follow float32")
    print("Stochastic rounding kept the small updates, in half of float32's memory.")


if __name__ == "__main__":
    main()
