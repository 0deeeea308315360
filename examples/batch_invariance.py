"""Trains one masked language model under three batchings, with stock and with torchrand.

Both sides see the same samples in each step. Stock's masks change with the batch, so its runs part.
Give a file's name to get a plot of how far they do, which needs matplotlib.
"""

from __future__ import annotations

import contextlib
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchrand as tr

VOCABULARY, WIDTH, GLOBAL_BATCH, EPOCHS = 20, 16, 8, 10
PAD, MASK = 0, 1
TEXTS = [(torch.arange(4 + i % 9) + i) % (VOCABULARY - 2) + 2 for i in range(30)]
BATCH_SIZES = 8, 2, 1


def collate(texts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pads the texts, and hides some of their tokens."""
    tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=PAD)
    hidden = (torch.rand(tokens.shape) < 0.3) & (tokens != PAD)
    return tokens.masked_fill(hidden, MASK), tokens.masked_fill(~hidden, -100)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.2, batch_first=True)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """The summed loss, since a mean over a batch's tokens would depend on the batching."""
        logits = self.head(self.layer(self.words(tokens), src_key_padding_mask=tokens == PAD))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def train(batch_size: int, is_invariant: bool) -> Tensor:
    """The loss of each step."""
    torch.manual_seed(0)
    model = Model().double()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    # For stock's side, the loader gives only the order, and the loop collates.
    loader = tr.data.DataLoader(
        TEXTS,
        batch_size,
        seed=0,
        global_batch_size=GLOBAL_BATCH,
        collate_fn=collate if is_invariant else list,
    )
    losses = torch.zeros(EPOCHS * loader.steps_per_epoch, dtype=torch.float64)
    for _ in range(EPOCHS):
        for batch, samples in loader:
            with samples if is_invariant else contextlib.nullcontext():
                loss = model(*batch if is_invariant else collate(batch)) / GLOBAL_BATCH
            loss.backward()
            losses[samples.step] += loss.item()
            if samples.ends_step:
                optimiser.step()
                optimiser.zero_grad()
    return losses


def plot(runs: dict[str, Tensor], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
    for own, (name, losses) in zip(axes, runs.items(), strict=True):
        for size, curve, style in zip(BATCH_SIZES, losses, ("-", "--", ":"), strict=True):
            own.plot(curve, style, label=f"{GLOBAL_BATCH // size} x {size} samples")
        own.set(title=name, xlabel="step")
    axes[0].set_ylabel("loss")
    axes[1].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    runs = {
        name: torch.stack([train(size, name == "torchrand") for size in BATCH_SIZES])
        for name in ("stock", "torchrand")
    }
    gaps = {name: float((losses - losses[0]).abs().max()) for name, losses in runs.items()}
    for name, gap in gaps.items():
        print(f"With {name}, the losses of batch sizes {BATCH_SIZES} differ by up to {gap:.1e}.")
    if sys.argv[1:]:
        plot(runs, sys.argv[1])
    if gaps["torchrand"] > 1e-10:
        raise SystemExit("a run depended on its batching")
    print("With torchrand, the three batchings gave one run.")


if __name__ == "__main__":
    main()
