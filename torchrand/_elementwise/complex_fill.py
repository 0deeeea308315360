"""A complex fill, which is a real one with one more axis, as in `torch.view_as_real`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.dtypes import COMPLEX
from .._arguments.memory import check_writable, is_concrete, is_parameter
from .._arguments.shapes import Shape
from .._arguments.window import Window, check_inside, unpack_window
from .._record.listening import listed_as
from .._sources.samples import samples_of
from .._sources.source import SourceKeywords, check_source

OfParts = Callable[..., Sequence[Any]]


def _source_of_parts(
    function: str, shape: Shape, device: torch.device, source: SourceKeywords
) -> SourceKeywords:
    """The source, which must not take the axis of the two parts for a batch's."""
    generator, key, window = source
    whole, start = unpack_window(function, window)
    check_inside(function, shape, whole, start)
    samples = samples_of(generator, key)
    if samples is None:
        check_source(function, generator, key, shape)
    elif not shape:
        generator, key = None, samples.take(function, shape, device, window)[0]
    else:
        generator = samples.along(samples.batch_axis(function, shape))
    if whole is not None and start is not None:
        window = Window((*whole, 2), (*start, 0))
    return generator, key, window


def draw_complex(
    distribution: Any,
    function: str,
    params: Sequence[Any],
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    source: SourceKeywords,
    target: Tensor | None,
) -> Tensor:
    """Draws a new tensor, or fills `target`, from the checked parameters of the parts."""
    if target is not None and is_concrete(target) and target.is_conj():
        raise ValueError(f"torchrand.{function}: the output is a conjugated view: clone it first")
    if target is not None:
        check_writable(function, target)
    own = tuple([x.unsqueeze(-1) if isinstance(x, Tensor) else x for x in params])
    source = _source_of_parts(function, shape, device, source)
    with listed_as(shape=shape, dtype=dtype):
        if target is None:
            args = own, (*shape, 2), COMPLEX[dtype], device, *source
            result = torch.view_as_complex(distribution.draw(*args, function=function))
            has_tensors = any([isinstance(x, Tensor) for x in own])
            return result if has_tensors else result.detach()  # which autograd takes for no view
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter(target)):
            distribution.fill(own, torch.view_as_real(target), *source, function)
    return target
