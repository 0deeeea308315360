"""Taking a fresh key from one of torch's generators, or from a list of any."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments.errors import bad_type
from .._arguments.tensors import Device
from .._kernels import cuda
from .._kernels.native import key_takers
from .._torch import compiler, private
from .generator import Generator
from .gpu_keys import check_shared_generator, has_own_generator, key_from_gpu
from .keys import split
from .overrides import warn_of_default_source
from .replay import before_use
from .samples import Samples, refuse_samples
from .tracing import compiled_key, draw_default_key, random_key

Generators = Generator | torch.Generator | Sequence[Generator | torch.Generator]


def _serves(generator: torch.Generator, device: torch.device) -> bool:
    """Whether it draws on this device. torch.Generator("cuda") names no GPU, and serves any."""
    own = generator.device
    return own.type == device.type and own.index in (None, device.index)


def key_from_torch(
    generator: torch.Generator | None, device: Device = "cpu", mapped: bool = True
) -> Tensor:
    if generator is None and compiler.is_compiling():
        return compiled_key(draw_default_key, mapped)
    if generator is not None and generator is not torch.default_generator:
        before_use(generator)
    if generator is not None and not _serves(generator, torch.device(device)):
        device = generator.device
    if mapped:
        return random_key(generator, device)
    with private.outside_transforms():
        return random_key(generator, device)


def _take_from_torch(
    generator: torch.Generator, positions: int, device: int, capturing: bool
) -> Tensor | None:
    """A torch.Generator's key as the entry asks for it, or None if the entry could not use one."""
    if generator.device.type == "cpu":
        return None if capturing else key_from_torch(generator)
    gpu = torch.device("cuda", max(device, 0))
    return key_from_torch(generator, gpu) if device >= 0 and _serves(generator, gpu) else None


key_takers[torch.Generator] = _take_from_torch


def check_generator(function: str, generator: object) -> None:
    for each in generator if isinstance(generator, (list, tuple)) else [generator]:
        if not isinstance(each, Generator | torch.Generator | Samples):
            needs = "a torchrand.Generator, a torch.Generator or a list of them"
            raise bad_type(function, "generator", needs, each)


def stack_keys(keys: list[Tensor]) -> Tensor:
    if not keys:
        return torch.empty(0, 2, dtype=torch.int64, device="cpu")
    device = ([each for each in keys if not each.is_cpu] or keys)[0].device
    return torch.stack([cuda.moved("draw_key", each, device) for each in keys])


def draw_key(generator: Generators | None = None) -> Tensor:
    """Draws a fresh key, which is good for a draw of any size.

    Args:
        generator: A `Generator`, which advances by 8, a `torch.Generator`, or a list of them. By
            default the key follows `torch.manual_seed`.

    Returns:
        A key, or for a list a batch with one for each generator.

    Example:
        >>> key = tr.draw_key()
        >>> torch.equal(tr.rand(5, key=key), tr.rand(5, key=key))
        True
    """
    refuse_samples("draw_key", generator, "a key has no batch axis")
    if generator is None:
        warn_of_default_source("draw_key")
        capturing = cuda.is_capturing(torch.device("cuda"))
        return key_from_torch(None, "cuda" if capturing else "cpu")
    check_generator("draw_key", generator)
    if isinstance(generator, Generator):
        return split(generator.reserve(8), 1)[0]
    if isinstance(generator, torch.Generator):
        return key_from_torch(generator)
    return stack_keys([draw_key(each) for each in generator])


def default_key(function: str, device: torch.device, mapped: bool) -> Tensor:
    """Takes the key of a draw on this device that names no generator and no key."""
    if cuda.is_capturing(device):
        # only torch's CUDA generator moves on between the replays of a graph
        return key_from_torch(None, device, mapped)
    if has_own_generator(device):
        return key_from_gpu(function, device, mapped)
    if not (torch.compiler.is_compiling() or private.dispatch_modes()):  # it may be a fake GPU
        check_shared_generator(device)
    return key_from_torch(None, "cpu", mapped)
