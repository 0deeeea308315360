"""What the loaders ask of a data set."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_integer
from .._functions.permutations import LONGEST
from .._sources.global_generators import numpy

_ARRAYS = (Tensor,) if numpy is None else (Tensor, numpy.ndarray)
_PLAIN = frozenset([bool, int, float, str, bytes, *_ARRAYS])


def as_positive(function: str, name: str, value: object) -> int:
    if (number := as_integer(function, name, value)) < 1:
        raise bad_value(function, name, "be at least 1", number)
    if number > LONGEST:
        raise bad_value(function, name, f"be at most {LONGEST}", number)
    return number


def length_of(function: str, name: str, dataset: object) -> int:
    is_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if not (is_indexed and isinstance(dataset, Sized)) or isinstance(dataset, IterableDataset):
        needs = "indexed and have a length, which an iterable data set does not"
        raise bad_type(function, name, needs, dataset)
    if not 0 < len(dataset) <= LONGEST:
        raise bad_value(function, name, f"have from 1 to {LONGEST} items", len(dataset))
    return len(dataset)


def reads_batches(dataset: object) -> bool:
    """A Subset has `__getitems__` whether or not the data set inside it does."""
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset  # type: ignore[attr-defined]
    return bool(getattr(dataset, "__getitems__", None))


def cannot_draw(dataset: Any) -> bool:
    """Whether reading an item runs no code that could draw, so that nothing needs a seed."""
    kind = type(dataset)
    if kind is Subset:
        return cannot_draw(dataset.dataset) and cannot_draw(dataset.indices)
    if kind is TensorDataset:
        return all(map(cannot_draw, dataset.tensors))
    return kind in (range, list, tuple, *_ARRAYS)


def is_plain(item: Any) -> bool:
    """Whether it holds only numbers, text and arrays, so that collating it can draw nothing."""
    kind = type(item)
    if kind in (dict, list, tuple):
        parts = item.values() if kind is dict else item
        return _PLAIN.issuperset(map(type, parts)) or all(map(is_plain, parts))
    return kind in _PLAIN or (numpy is not None and isinstance(item, numpy.generic))


def read_item(dataset: Any, index: int) -> object:
    """One item, with any transform that the data set applies only in `__getitems__`."""
    if not reads_batches(dataset):
        return dataset[index]
    found = dataset.__getitems__([index])
    if not (isinstance(found, list | tuple) and len(found) == 1):
        raise TypeError(
            "torchrand.data: if a data set's __getitems__ draws, or is a source's in a Mixture, it "
            "is called for one index at a time, and must give a list of one item. It gave a "
            f"{type(found).__name__}. Put the batch together in collate_fn"
        )
    return found[0]
