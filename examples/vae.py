"""A variational autoencoder of noisy bar patterns. Its gradients pass through tr.normal."""

from __future__ import annotations

import torch
from torch import Tensor, nn

import torchrand as tr

SIDE, LATENT = 8, 16


def bars(n: int, generator: tr.Generator) -> Tensor:
    """Flattened images in which each row and column is lit with probability 0.15."""
    rows, columns = tr.bernoulli(0.15, (2, n, SIDE), generator=generator)
    lit = torch.maximum(rows[:, :, None], columns[:, None, :])
    return tr.bernoulli(0.01 + 0.98 * lit, generator=generator).flatten(1)


class Autoencoder(nn.Module):
    def __init__(self, generator: tr.Generator) -> None:
        super().__init__()
        self.generator = generator
        self.encode = nn.Sequential(nn.Linear(SIDE**2, 128), nn.ReLU(), nn.Linear(128, 2 * LATENT))
        self.decode = nn.Sequential(nn.Linear(LATENT, 128), nn.ReLU(), nn.Linear(128, SIDE**2))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                tr.init.xavier_uniform_(layer.weight, generator=generator)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        """The evidence lower bound, for an image."""
        mean, log_std = self.encode(images).chunk(2, dim=1)
        logits = self.decode(tr.normal(mean, log_std.exp(), generator=self.generator))
        misfit = nn.functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        divergence = ((mean**2 + (2 * log_std).exp() - 1) / 2 - log_std).sum()
        return -(misfit + divergence) / len(images)


def main() -> None:
    generator = tr.Generator(0)
    model = Autoencoder(generator)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003, maximize=True)
    bounds = []
    for step in range(1201):
        bound = model(bars(128, generator))
        optimiser.zero_grad()
        bound.backward()
        optimiser.step()
        if step % 300 == 0:
            bounds.append(bound.item())
            print(f"step {step:4}  bound {bounds[-1]:6.1f}")
    if bounds[-1] < -25:
        raise SystemExit("the autoencoder did not learn")
    print(f"The bound rose by {bounds[-1] - bounds[0]:.1f}. New images:")

    images = model.decode(tr.randn(6, LATENT, generator=generator)).view(-1, SIDE, SIDE) > 0
    for line in images.transpose(0, 1):
        print("  ".join("".join("#" if lit else "." for lit in row) for row in line))


if __name__ == "__main__":
    main()
