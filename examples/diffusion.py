"""Trains a tiny diffusion model and samples from it, and nothing depends on the batching.

It needs diffusers. Give a file's name to get a picture of its samples, with a row for each caption.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from diffusers.utils import numpy_to_pil
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import torchrand as tr

SIDE, GLOBAL_BATCH, TIMESTEPS = 8, 16, 1000
CAPTIONS = "", "rows", "columns", "a square"
NOISING: Any = diffusers.DDPMScheduler(TIMESTEPS)


class Drawings(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Each item has a caption's number, and a drawing that is shifted at random."""

    def __len__(self) -> int:
        return 150

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        caption, line = 1 + index % 3, torch.arange(SIDE) + torch.randint(4, (2, 1))
        rows, columns = line[0, :, None], line[1, None, :]
        square = (abs(rows - 5) < 2) & (abs(columns - 5) < 2)
        lit = (rows % 4 < 2, columns % 4 < 2, square)[caption - 1]
        return lit.expand(1, SIDE, SIDE).double() * 2 - 1, caption


def new_model() -> Any:
    torch.manual_seed(0)
    model: Any = diffusers.UNet2DModel(
        SIDE,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
        dropout=0.05,
        num_class_embeds=len(CAPTIONS),
    )
    return model.double()


def summed_loss(model: Any, images: Tensor, captions: Tensor) -> Tensor:
    """It is ordinary code. Inside `with samples:`, each of its draws belongs to an image."""
    noise, times = torch.randn_like(images), torch.randint(TIMESTEPS, (len(images),))
    captions = captions.masked_fill(torch.rand(len(images)) < 0.1, 0)
    guess = model(NOISING.add_noise(images, noise, times), times, captions).sample
    return (guess - noise).square().mean((1, 2, 3)).sum()


def train(batch_size: int, epochs: int) -> Any:
    model = new_model()
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    loader = tr.data.DataLoader(Drawings(), batch_size, seed=0, global_batch_size=GLOBAL_BATCH)
    for _ in range(epochs):
        for batch, samples in loader:
            with samples:
                loss = summed_loss(model, *batch) / GLOBAL_BATCH
            loss.backward()
            if samples.ends_step:
                optimiser.step()
                optimiser.zero_grad()
    return model.eval()


@torch.no_grad()
def validate(model: Any, batch_size: int) -> float:
    total = 0.0
    for batch, samples in tr.data.EvalLoader(Drawings(), batch_size, seed=1):
        with samples:
            total += summed_loss(model, *batch).item()
    return total / len(Drawings())


@torch.no_grad()
def denoise(model: Any, scheduler: Any, ids: Tensor) -> Tensor:
    """Image `i` starts from its own noise, and has any further noise that the scheduler draws."""
    with tr.per_sample(tr.key(2), ids):
        x = torch.randn(len(ids), 1, SIDE, SIDE, dtype=torch.float64) * scheduler.init_noise_sigma
        for time in scheduler.timesteps:
            guess = model(scheduler.scale_model_input(x, time), time, 1 + ids % 3).sample
            x = scheduler.step(guess, time, x).prev_sample
    return x


def ancestral(model: Any, ids: Tensor) -> Tensor:
    scheduler: Any = diffusers.DDPMScheduler(TIMESTEPS)
    scheduler.set_timesteps(50)
    return denoise(model, scheduler, ids)


def by_sde(model: Any, ids: Tensor) -> Tensor:
    scheduler: Any = diffusers.DPMSolverSDEScheduler(
        TIMESTEPS, 1e-4, 0.02, timestep_spacing="leading"
    )
    scheduler.set_timesteps(20)
    size, keys = (len(ids), 1, SIDE, SIDE), tr.fold_in(tr.key(3), ids)
    motion = tr.BrownianMotion(0, scheduler.sigmas.max(), size, key=keys, dtype=torch.float64)
    scheduler.noise_sampler = lambda a, b: motion(a, b) / abs(b - a) ** 0.5
    return denoise(model, scheduler, ids)


def require_same(what: str, first: Any, other: Any) -> None:
    gap = float(abs(torch.as_tensor(first - other)).max())
    print(f"{what} differ by {gap:.0e}.")
    if not gap < 1e-6:
        raise SystemExit("that depended on the batching")


def save(images: Tensor, path: str) -> None:
    """The images are in the order of their ids, which take the captions in turn."""
    framed = torch.nn.functional.pad(images[:, 0], (1, 1, 1, 1)).unflatten(0, (-1, 3))
    grid = framed.permute(1, 2, 0, 3).flatten(2).flatten(0, 1).clamp(-1, 1) / 2 + 0.5
    numpy_to_pil(grid.kron(torch.ones(6, 6))[..., None].numpy())[0].save(path)


def main() -> None:
    first, other = (parameters_to_vector(train(n, 1).parameters()).detach() for n in (16, 2))
    require_same("The weights from batches of 16 and of 2", first, other)

    model = train(GLOBAL_BATCH, 40)
    before, after = validate(new_model().eval(), 64), validate(model, 64)
    print(f"The validation loss fell from {before:.3f} to {after:.3f}.")
    if not after < before / 5:
        raise SystemExit("the model did not learn")
    require_same("Its values from batches of 64 and of 7", after, validate(model, 7))

    pictures, ids = [], torch.arange(12)
    samplers: dict[str, Callable[[Any, Tensor], Tensor]] = {"ancestral": ancestral, "SDE": by_sde}
    for name, sample in samplers.items():
        pictures.append(sample(model, ids))
        alone = sample(model, ids[7:8])
        require_same(f"The {name} sampler's image 7, alone and in a batch,", alone, pictures[-1][7])
    if sys.argv[1:]:
        save(torch.cat(pictures), sys.argv[1])
    print("Training, validation and sampling were each the same for any batching.")


if __name__ == "__main__":
    main()
