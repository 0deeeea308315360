"""Where a draw's key comes from: the caller, a generator, or torch's default generator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _gpu, _keys, _replay, _tracing
from ._checks import Device
from ._generator import Generator

Source = Generator | torch.Generator | Sequence[Generator | torch.Generator]


def _from_torch(generator: torch.Generator | None, device: Device = "cpu") -> Tensor:
    if generator is None and torch.compiler.is_compiling():
        return _tracing.compiled_default_key()
    if generator is not None and generator is not torch.default_generator:
        _replay.before_use(generator)
    return _tracing.random_key(generator, device if generator is None else generator.device)


def check_generator(function: str, generator: object) -> None:
    for each in generator if isinstance(generator, list | tuple) else [generator]:
        if not isinstance(each, Generator | torch.Generator):
            needs = "a torchrand.Generator, a torch.Generator or a list of them"
            raise _checks.bad_type(function, "generator", needs, each)


def _stack(keys: list[Tensor]) -> Tensor:
    if not keys:
        return torch.empty(0, 2, dtype=torch.int64, device="cpu")
    device = ([each for each in keys if not each.is_cpu] or keys)[0].device
    return torch.stack([_gpu.moved("draw_key", each, device) for each in keys])


def draw_key(generator: Source | None = None) -> Tensor:
    """A fresh key, good for a draw of any size, from `generator` or torch's default generator.

    A torchrand.Generator advances by 8. A list of generators gives a key for each.
    """
    if generator is None:
        capturing = _gpu.is_capturing(torch.device("cuda"))
        return _from_torch(None, "cuda" if capturing else "cpu")
    check_generator("draw_key", generator)
    if isinstance(generator, Generator):
        return _keys.split(generator.reserve(8), 1)[0]
    if isinstance(generator, torch.Generator):
        return _from_torch(generator)
    return _stack([draw_key(each) for each in generator])


def check_source(function: str, generator: Any, key: Any, rows: Sequence[int] | None) -> Any:
    """Checks `generator` and `key` against the leading `rows`, if known. Returns the key."""
    if key is not None:
        if generator is not None:
            raise ValueError(f"torchrand.{function}: give generator or key, not both")
        key = _keys.as_key(function, "key", key)
        if rows is not None:
            _keys.check_batch(function, key.shape, rows)
    elif generator is not None:
        check_generator(function, generator)
        listed = isinstance(generator, list | tuple) and rows is not None
        if listed and tuple(rows or ())[:1] != (len(generator),):
            needs = f"list one generator for each row of the shape {tuple(rows or ())}"
            raise _checks.bad_value(function, "generator", needs, len(generator))
    return key


def batch_of(function: str, generator: Any, key: Any) -> tuple[int, ...]:
    """The batch shape of a source, for draws that take it from there."""
    key = check_source(function, generator, key, None)
    if key is not None:
        return tuple(key.shape[:-1])
    return (len(generator),) if isinstance(generator, list | tuple) else ()


def _reserve(generator: Generator | torch.Generator, shape: Sequence[int]) -> Tensor:
    if isinstance(generator, Generator):
        return generator.reserve(math.prod(shape))
    return _from_torch(generator)


def take_key(
    function: str,
    generator: Any,
    key: Any,
    rows: Sequence[int],
    whole: Sequence[int],
    device: torch.device,
) -> Tensor:
    """The key for a draw that covers the positions of `whole`, with batch dimensions from `rows`.

    This moves a generator, so it is the last thing a function does before its operator.
    """
    capturing = _gpu.is_capturing(device)
    if generator is None and key is None:
        # Only torch's CUDA generator moves on between the replays of a graph.
        return _from_torch(None, device if capturing else "cpu")
    key = check_source(function, generator, key, rows)
    if capturing:
        sources = generator if isinstance(generator, list | tuple) else [generator or key]
        if any(source.device.type != "cuda" for source in sources):
            raise _gpu.frozen_error(function)
    if key is not None:
        return key
    if isinstance(generator, list | tuple):
        return _stack([_reserve(each, whole[1:]) for each in generator])
    return _reserve(generator, whole)
