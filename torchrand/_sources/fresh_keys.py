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
from .keys import split
from .overrides import generator_without_rows
from .replay import before_use
from .samples import Samples, refuse_samples
from .tracing import compiled_key, draw_default_key, draw_gpu_key, random_key, saved_key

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
key_takers[type(None)] = lambda _, __, gpu, ___: random_key(None, torch.device("cuda", gpu))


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
            default it is that of any `override` around the call, or else torch's on the CPU.

    Returns:
        A key, or for a list a batch with one for each generator.

    Example:
        >>> key = tr.draw_key()
        >>> torch.equal(tr.rand(5, key=key), tr.rand(5, key=key))
        True
    """
    refuse_samples("draw_key", generator, "a key has no batch axis")
    generator = generator_without_rows("draw_key") if generator is None else generator
    if generator is None:
        capturing = cuda.is_capturing(torch.device("cuda"))
        return key_from_torch(None, "cuda" if capturing else "cpu")
    check_generator("draw_key", generator)
    if isinstance(generator, Generator):
        return split(generator.reserve(8), 1)[0]
    if isinstance(generator, torch.Generator):
        return key_from_torch(generator)
    return stack_keys([draw_key(each) for each in generator])


def default_key(device: torch.device, mapped: bool) -> Tensor:
    """Takes the key of a draw that names no source, from the generator that stock's would use."""
    if not compiler.is_gpu(device):
        return key_from_torch(None, "cpu", mapped)
    if compiler.is_compiling() or private.transforming():
        return saved_key(draw_gpu_key, mapped, device)
    return random_key(None, device)
