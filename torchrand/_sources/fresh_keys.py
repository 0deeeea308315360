"""Taking a fresh key from one of torch's generators, or from a list of any."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.devices import Device
from .._arguments.errors import bad_type
from .._kernels import cuda
from .._kernels.native import entry, key_takers
from .._operators.launch import Key
from .._torch import compiler, private
from . import replay
from .generator import FIRST_GENERATOR, Generator
from .keys import split
from .named_generators import as_in_forward, is_default
from .overrides import generator_without_rows
from .sample_keys import SampleKeys, named_generator_error, refuse_samples, samples_of
from .tracing import draw_default_key, draw_gpu_key, random_key, recall_default_key, saved_key

Generators = Generator | torch.Generator | Sequence[Generator | torch.Generator]


def _serves(generator: torch.Generator, device: torch.device) -> bool:
    """Whether it draws on this device. torch.Generator("cuda") names no GPU, and serves any."""
    own = generator.device
    return own.type == device.type and own.index in (None, device.index)


def _random_key(generator: torch.Generator | None, device: Device, mapped: bool) -> Tensor:
    if mapped:
        return random_key(generator, device)
    with private.outside_transforms():
        return random_key(generator, device)


def _default_cpu_key(mapped: bool, positions: int | None) -> Tensor:
    if compiler.is_compiling():
        return saved_key(draw_default_key, mapped)
    key = _random_key(None, "cpu", mapped)
    if not entry.may_be_replayed():
        return key
    replay.touch()
    if type(key) is not Tensor or private.jit_tracing() or private.is_mapping():
        return key
    fresh: Any = struct.unpack("qq", private.bytes_of(private.innermost(key)))
    if (recalled := recall_default_key(fresh, positions)) == fresh:
        return key
    with private.no_dispatch_modes():  # a selective checkpoint counts the operators that it sees
        return torch.tensor(recalled, device="cpu")


def _default_gpu_key(device: torch.device) -> Tensor:
    """A checkpoint restores the GPU's generator, so only its settings and blocks are replayed."""
    replay.touch()
    return random_key(None, device)


def key_from_torch(
    generator: torch.Generator,
    device: Device = "cpu",
    mapped: bool = True,
    positions: int | None = None,
) -> Tensor:
    if not _serves(generator, torch.device(device)):
        device = generator.device
    if generator is torch.default_generator and torch.compiler.is_compiling():
        return _random_key(generator, device, mapped)
    if is_default(generator):
        return _default_cpu_key(mapped, positions)
    replay.follow_checkpoints()
    replay.refuse_unfollowed(*FIRST_GENERATOR)
    return as_in_forward(generator, lambda: _random_key(generator, device, mapped))


def _take_from_torch(
    generator: torch.Generator, positions: int, device: int, capturing: bool
) -> Tensor | None:
    """A torch.Generator's key as the entry asks for it, or None if the entry could not use one."""
    if generator.device.type == "cpu":
        return None if capturing else key_from_torch(generator, positions=positions)
    gpu = torch.device("cuda", max(device, 0))
    return key_from_torch(generator, gpu) if device >= 0 and _serves(generator, gpu) else None


def _take_default(_: None, positions: int, gpu: int, capturing: bool) -> Key:
    if gpu < 0:
        return recall_default_key(entry.default_cpu_key(), positions)
    return _default_gpu_key(torch.device("cuda", gpu))


key_takers[torch.Generator] = _take_from_torch
key_takers[type(None)] = _take_default


def check_generator(function: str, generator: object) -> None:
    for each in generator if isinstance(generator, (list, tuple)) else [generator]:
        if not isinstance(each, Generator | torch.Generator | SampleKeys):
            needs = "a torchrand.Generator, a torch.Generator or a list of them"
            raise bad_type(function, "generator", needs, each)
    if generator is not torch.default_generator:
        replay.follow_checkpoints()  # so that a layer's first forward is followed too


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
        if cuda.is_capturing(torch.device("cuda")):
            return random_key(None, "cuda")
        return _default_cpu_key(True, None)
    check_generator("draw_key", generator)
    if samples_of() is not None:
        raise named_generator_error("draw_key")
    if isinstance(generator, Generator):
        return split(generator.reserve(8), 1)[0]
    if isinstance(generator, torch.Generator):
        return key_from_torch(generator)
    return stack_keys([draw_key(each) for each in generator])


def default_key(device: torch.device, mapped: bool, positions: int) -> Tensor:
    """Takes the key of a draw that names no source, from the generator that stock's would use."""
    if not compiler.is_gpu(device):
        return _default_cpu_key(mapped, positions)
    if compiler.is_compiling() or private.transforming():
        return saved_key(draw_gpu_key, mapped, device, on=device)
    return _default_gpu_key(device)
