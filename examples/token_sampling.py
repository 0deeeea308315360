"""Batched sampling, in which a request's text depends on its own seed and not on its batch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

import torchrand as tr

TEXT = b"the quick brown fox jumps over the lazy dog while the other foxes doze in the warm sun "


class Request(NamedTuple):
    seed: int
    temperature: float


def bigram_logits() -> Tensor:
    """A stand-in for a language model. A pair that the text lacks is masked with -inf."""
    tokens = torch.tensor(list(TEXT))
    pairs = torch.bincount(tokens * 256 + tokens.roll(-1), minlength=256 * 256)
    return pairs.view(256, 256).log()


def generate(model: Tensor, requests: list[Request], length: int = 40) -> list[str]:
    keys = tr.key([request.seed for request in requests])
    temperatures = torch.tensor([request.temperature for request in requests])
    tokens = [torch.full((len(requests),), TEXT[0])]
    for step in range(length):
        logits = model[tokens[-1]]
        tokens.append(tr.categorical(logits, temperature=temperatures, key=tr.fold_in(keys, step)))
    return [bytes(row).decode() for row in torch.stack(tokens, dim=1).tolist()]


def main() -> None:
    model = bigram_logits()
    requests = [Request(1, 1.0), Request(2, 1.0), Request(3, 0.5), Request(4, 0.0)]
    together = generate(model, requests)
    for request, text in zip(requests, together, strict=True):
        print(f"seed {request.seed}, temperature {request.temperature}: {text!r}")

    alone = [generate(model, [request])[0] for request in requests]
    crowded = generate(model, [Request(9, 2.0)] * 60 + requests[::-1])[:-5:-1]
    if not together == alone == crowded:
        raise SystemExit("a request depended on its batch")
    print("Each request gives the same text alone, and reordered in a batch of 64.")


if __name__ == "__main__":
    main()
