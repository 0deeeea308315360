"""Where a draw's key comes from: the caller, a generator, or torch's default generator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch, bad_type, bad_value
from .._arguments.tensors import Device
from .._kernels import cuda
from .._kernels.native import key_takers
from .._torch import compiler, private
from . import draw_count
from .cuda_graphs import beside_draw
from .generator import Generator
from .gpu_keys import check_shared_generator, has_own_generator, key_from_gpu
from .keys import as_key, check_key_batch, split
from .overrides import warn_of_default_source
from .replay import before_use
from .samples import Samples, refuse_samples, samples_of
from .tracing import compiled_default_key, random_key

Source = Generator | torch.Generator | Sequence[Generator | torch.Generator]
# The keywords that every draw takes: generator, key and window.
SourceKeywords = tuple[Any, Any, Any]


def _from_torch(
    generator: torch.Generator | None, device: Device = "cpu", mapped: bool = True
) -> Tensor:
    if generator is None and (torch.compiler.is_compiling() or compiler.is_tracing()):
        return compiled_default_key(mapped)
    if generator is not None and generator is not torch.default_generator:
        before_use(generator)
    device = device if generator is None else generator.device
    if mapped:
        return random_key(generator, device)
    with private.outside_transforms():
        return random_key(generator, device)


def _take_from_torch(
    generator: torch.Generator, positions: int, device: int, capturing: bool
) -> Tensor | None:
    """A torch.Generator's key as the entry asks for it, or None if the entry could not use one."""
    where = generator.device
    usable = (
        not capturing if where.type == "cpu" else where.type == "cuda" and where.index == device
    )
    return _from_torch(generator) if usable else None


key_takers[torch.Generator] = _take_from_torch


def check_generator(function: str, generator: object) -> None:
    for each in generator if isinstance(generator, (list, tuple)) else [generator]:
        if not isinstance(each, Generator | torch.Generator | Samples):
            needs = "a torchrand.Generator, a torch.Generator or a list of them"
            raise bad_type(function, "generator", needs, each)


def _stack(keys: list[Tensor]) -> Tensor:
    if not keys:
        return torch.empty(0, 2, dtype=torch.int64, device="cpu")
    device = ([each for each in keys if not each.is_cpu] or keys)[0].device
    return torch.stack([cuda.moved("draw_key", each, device) for each in keys])


def draw_key(generator: Source | None = None) -> Tensor:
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
    refuse_samples("draw_key", generator, None, "a key has no batch axis")
    if generator is None:
        warn_of_default_source("draw_key")
        capturing = cuda.is_capturing(torch.device("cuda"))
        return _from_torch(None, "cuda" if capturing else "cpu")
    check_generator("draw_key", generator)
    if isinstance(generator, Generator):
        return split(generator.reserve(8), 1)[0]
    if isinstance(generator, torch.Generator):
        return _from_torch(generator)
    return _stack([draw_key(each) for each in generator])


def check_source(function: str, generator: Any, key: Any, rows: Sequence[int] | None) -> Any:
    """Checks `generator` and `key` against the leading `rows`, if known. Returns the key."""
    if key is not None:
        if generator is not None:
            raise ValueError(f"torchrand.{function}: give generator or key, not both")
        key = as_key(function, "key", key)
        if rows is not None:
            check_key_batch(function, key.shape, rows)
    elif generator is not None:
        check_generator(function, generator)
        listed = isinstance(generator, (list, tuple)) and rows is not None
        if listed and tuple(rows or ())[:1] != (len(generator),):
            needs = f"list one generator for each row of the shape {tuple(rows or ())}"
            raise SourceMismatch(str(bad_value(function, "generator", needs, len(generator))))
    return key


def batch_of(function: str, generator: Any, key: Any) -> tuple[int, ...]:
    """The batch shape of a source, for draws that take it from there. It checks only a key."""
    if key is not None:
        return tuple(as_key(function, "key", key).shape[:-1])
    return (len(generator),) if isinstance(generator, (list, tuple)) else ()


def _reserve(generator: Generator | torch.Generator, shape: Sequence[int], mapped: bool) -> Tensor:
    if isinstance(generator, Generator):
        return generator._reserve(math.prod(shape), mapped)
    return _from_torch(generator, mapped=mapped)


def _default_key(function: str, device: torch.device, mapped: bool, capturing: bool) -> Tensor:
    if capturing:  # only torch's CUDA generator moves on between the replays of a graph
        return _from_torch(None, device, mapped)
    if has_own_generator(device):
        return key_from_gpu(function, device, mapped)
    if not (torch.compiler.is_compiling() or private.dispatch_modes()):  # it may be a fake GPU
        check_shared_generator(device)
    return _from_torch(None, "cpu", mapped)


def take_key(
    function: str,
    generator: Any,
    key: Any,
    rows: Sequence[int],
    whole: Sequence[int],
    device: torch.device,
    is_used: bool = True,
) -> Tensor:
    """The key for a draw that covers the positions of `whole`, with batch dimensions from `rows`.

    This moves a generator, so it is the last thing a function does before its operator. A key that
    is not used only moves the source on, which is allowed even where vmap forbids randomness.
    """
    if samples_of(generator, key) is not None and not is_used:
        return draw_count.next_number()
    refuse_samples(function, generator, key, "it is not elementwise, so give it a key")
    mapped = is_used or not (private.transforming() and private.vmap_forbids_randomness())
    capturing = cuda.is_capturing(device)
    if generator is None and key is None:
        warn_of_default_source(function)
        key = _default_key(function, device, mapped, capturing)
        return beside_draw(key, device, True) if is_used else key
    key = check_source(function, generator, key, rows)
    if capturing:
        sources = generator if isinstance(generator, (list, tuple)) else [generator or key]
        if any(source.device.type != "cuda" for source in sources):
            raise cuda.frozen_error(function)
    if isinstance(generator, (list, tuple)):
        key = _stack([_reserve(each, whole[1:], mapped) for each in generator])
    elif key is None:
        key = _reserve(generator, whole, mapped)
    return beside_draw(key, device, False) if is_used else key
