"""Trains one transformer under three batchings, and prints how far the runs part.

Stock's dropout masks change with the batch. Inside `tr.per_sample` they belong to the sample, and
the runs differ by rounding alone.
"""

from __future__ import annotations

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchrand as tr

SAMPLES, VOCABULARY, WIDTH, STEPS = 12, 20, 16, 10
LENGTHS = tr.randint(3, 12, (SAMPLES,), key=tr.key(0))
TEXTS = tr.randint(VOCABULARY, (SAMPLES, 16), key=tr.key(1))

# The micro-batches of a step, and the length that each is padded to, or None for its longest text.
BATCHINGS: dict[str, tuple[tuple[Tensor, ...], int | None]] = {
    "one batch, padded to 16": (torch.arange(SAMPLES).split(SAMPLES), 16),
    "shuffled batches of 5": (tr.randperm(SAMPLES, key=tr.key(2)).split(5), None),
    "one sample at a time": (torch.arange(SAMPLES).split(1), None),
}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.2, batch_first=True)

    def forward(self, tokens: Tensor, padding: Tensor) -> Tensor:
        """The summed loss of giving each token back."""
        logits = self.head(self.layer(self.words(tokens), src_key_padding_mask=padding))
        return F.cross_entropy(logits[~padding], tokens[~padding], reduction="sum")


def train(batches: tuple[Tensor, ...], padded: int | None, is_per_sample: bool) -> Tensor:
    torch.manual_seed(0)
    model = Model().double()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.005)
    for step in range(STEPS):
        key = tr.fold_in(tr.key(3), step)
        for ids in batches:
            length = padded or int(LENGTHS[ids].max())
            with tr.per_sample(key, ids) if is_per_sample else contextlib.nullcontext():
                loss = model(TEXTS[ids, :length], torch.arange(length) >= LENGTHS[ids, None])
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def distances(is_per_sample: bool) -> list[float]:
    first, *others = (train(*batching, is_per_sample) for batching in BATCHINGS.values())
    return [float((other - first).abs().max()) for other in others]


def main() -> None:
    first, *names = BATCHINGS
    stock, ours = distances(False), distances(True)
    print(f"The largest difference in a weight after {STEPS} steps, from {first}:")
    for name, theirs, own in zip(names, stock, ours, strict=True):
        print(f"{name:24} stock {theirs:.1e}   per_sample {own:.1e}")
    if max(ours) > 1e-12:
        raise SystemExit("a run depended on its batching")
    print("With per_sample, the three batchings gave one run.")


if __name__ == "__main__":
    main()
