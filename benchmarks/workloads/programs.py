"""Small whole programs, built from configurations. torchvision joins in if it is installed."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness.timing import Job
from torch import nn

Program = tuple[Any, Job]  # the model to patch, if there is one, and what to time
Size = tuple[int, int]
VOCABULARY = 1000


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
