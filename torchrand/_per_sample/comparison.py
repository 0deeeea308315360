"""Whether what a function gave for several batches is the same for each sample, to rounding."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch
from .._operators.through_cpu import on_cpu
from .._sources.layouts import ADJACENT, STACKED, Layout

# Two values are the same if they differ by less than this share of their tensor's range, plus this
# many roundings of its largest. Another mask changes far more, and another order of sums far less.
_SHARE_OF_RANGE, _ROUNDINGS = 1e-3, 16


class Batch(NamedTuple):
    """Some of the first batch's samples, by their places in that."""

    places: list[int]
    layout: Layout


_ALONE = Batch([0], Layout(1, 0, None, None, False))


def is_close(first: Tensor, other: Tensor) -> bool:
    if first.shape != other.shape or first.dtype != other.dtype:
        return False
    if first.is_complex():
        return is_close(torch.view_as_real(first), torch.view_as_real(other))
    if not first.is_floating_point():
        return torch.equal(first, other)
    precision = torch.finfo(first.dtype)
    first, other = on_cpu(first).double(), on_cpu(other).double()
    ordinary = first[first.abs() < precision.max / 2]  # which leaves out masked scores
    low, high = map(float, ordinary.aminmax()) if len(ordinary) else (0, 0)
    tolerance = _SHARE_OF_RANGE * (high - low) + _ROUNDINGS * precision.eps * max(high, -low)
    return torch.allclose(first, other, rtol=0, atol=tolerance, equal_nan=True)


def parts_agree(first: Sequence[Tensor], other: Sequence[Tensor], places: list[int]) -> bool:
    """Whether each sample of another batch has the part that it has in the first."""
    expected = [first[place] for place in places]
    if [*map(len, expected)] != [*map(len, other)]:
        return False
    return is_close(torch.cat(expected), torch.cat([*other]))


def _agree_by_sample(tensors: Sequence[Tensor], batches: Sequence[Batch]) -> bool:
    """Whether they agree along some axis in some layout. A result need not have the draws' own."""
    for dim, order, heads in itertools.product(
        range(tensors[0].dim()), (ADJACENT, STACKED), (None, 1)
    ):
        with contextlib.suppress(SourceMismatch):
            parts = []
            for x, (_, given) in zip(tensors, batches, strict=True):
                layout = Layout(given.count, dim, order, given.segments, False, heads)
                parts.append(layout.parts(x, layout.fit("the result", x.shape)))
            pairs = zip(parts, batches, strict=True)
            if all(parts_agree(parts[0], each, batch.places) for each, batch in pairs):
                return True
    return False


def _agree_as_totals(tensors: Sequence[Tensor], batches: Sequence[Batch]) -> bool:
    """A total over the batch, such as a loss, must stay the same in any order of the samples."""
    size = len(batches[0].places)
    return all(
        is_close(tensors[0], x) if len(batch.places) == size else x.shape == tensors[0].shape
        for x, batch in zip(tensors, batches, strict=True)
    )


def _is_numbers(x: Any) -> bool:
    is_array = hasattr(x, "__array_interface__") and getattr(x, "dtype", None) is not None
    return isinstance(x, Tensor | float | int) or (is_array and x.dtype.kind in "biufc")


def can_compare(x: object) -> bool:
    return isinstance(x, Mapping | list | tuple) or dataclasses.is_dataclass(x) or _is_numbers(x)


def differences(results: Sequence[Any], batches: Sequence[Batch], name: str) -> Iterator[str]:
    """Names the tensors and numbers in the batches' results that depend on the batch."""
    first = results[0]
    if any(type(each) is not type(first) for each in results):
        yield name
    elif isinstance(first, Mapping):
        for key in first:
            yield from differences([each.get(key) for each in results], batches, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(first):
        for field in dataclasses.fields(first):
            values = [getattr(each, field.name) for each in results]
            yield from differences(values, batches, f"{name}.{field.name}")
    elif isinstance(first, list | tuple) and all(len(each) == len(first) for each in results):
        for i, elements in enumerate(zip(*results, strict=True)):
            yield from differences(elements, batches, f"{name}[{i}]")
    elif isinstance(first, list | tuple):  # which then has an element for each sample
        if any(
            len(each) != len(batch.places) for each, batch in zip(results, batches, strict=True)
        ):
            yield name
            return
        for each, batch in zip(results, batches, strict=True):
            for element, place in zip(each, batch.places, strict=True):
                yield from differences([first[place], element], [_ALONE] * 2, f"{name}[{place}]")
    elif _is_numbers(first):
        tensors = [torch.as_tensor(each).detach() for each in results]
        if not (_agree_by_sample(tensors, batches) or _agree_as_totals(tensors, batches)):
            yield name
