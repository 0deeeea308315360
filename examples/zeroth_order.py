"""Fine-tunes distilgpt2 with no backward pass, and then rebuilds it from seeds and scalars.

The method is MeZO (Malladi et al., "Fine-tuning language models with just forward passes", 2023).
It needs `transformers`.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrand as tr

MODEL, WORDS = "distilbert/distilgpt2", [" terrible", " great"]
REVIEWS = {
    "A dull and lifeless film.": 0,
    "I wanted my money back.": 0,
    "The plot makes no sense.": 0,
    "A warm and funny film.": 1,
    "I would watch it again.": 1,
    "The acting is a joy.": 1,
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--epsilon", type=float, default=1e-4, help="the size of a perturbation")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = tokenizer([f"{text} It was" for text in REVIEWS], return_tensors="pt").input_ids
    words = [tokenizer(word).input_ids[0] for word in WORDS]
    answers = torch.tensor([words[label] for label in REVIEWS.values()])
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)

    def loss() -> float:
        return F.cross_entropy(model(prompts, logits_to_keep=1).logits[:, 0], answers).item()

    # The model is perturbed from this copy, since subtracting the noise leaves rounding behind.
    weights, first = [x.clone() for x in model.parameters()], loss()
    seeds, scales = list(range(options.steps)), []
    for seed in seeds:
        sides = []
        for epsilon in options.epsilon, -options.epsilon:
            tr.add_noise_(model.parameters(), epsilon, key=tr.key(seed), base=weights)
            sides.append(loss())
        scales.append(-options.lr * (sides[0] - sides[1]) / (2 * options.epsilon))
        tr.add_noise_(weights, scales[-1], key=tr.key(seed))
        print(f"step {seed:3}  loss {sum(sides) / 2:.3f}", flush=True)

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tr.add_noise_(model.parameters(), scales, key=tr.key(seeds))  # every step, in one pass
    print(f"The loss went from {first:.3f} to {(last := loss()):.3f}.")
    if last >= first or not all(map(torch.equal, model.parameters(), weights)):
        raise SystemExit("the loss did not fall, or the weights were not rebuilt")
    print(f"{len(seeds)} seeds and scalars rebuilt the same weights.")


if __name__ == "__main__":
    main()
