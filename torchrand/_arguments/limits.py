"""The sizes past which an argument is refused at once. docs/reference/operators.md lists them."""

import itertools
import math
from collections.abc import Iterable, Sequence, Sized
from typing import TypeVar

from .errors import bad_value

T = TypeVar("T")

MOST_INTEGERS = 2**26  # in a sequence that becomes a tensor
MOST_OBJECTS = 2**22  # tensors, scales or Generators, of which each is a Python object
MOST_ATTENDED = 2**24  # keys, or elements of a head, as in csrc/core/attention_work.h
MOST_CLASSES = 2**36  # in a row, as in csrc/ops/choice.h
MOST_DIMENSIONS = 2**10  # in a size


def check_count(function: str, name: str, count: int, most: int) -> None:
    if count > most:
        raise bad_value(function, name, f"have at most 2**{most.bit_length() - 1} elements", count)


def _length_of(values: Sized) -> int:
    """`len`, which Python itself cannot give for a very long range."""
    if isinstance(values, range):
        return max(0, -((values.start - values.stop) // values.step))
    return len(values)


def count_of(value: object) -> int:
    """How many numbers an array or a nested sequence holds, if its rows are all equally long."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return _length_of(value) * count_of(value[0]) if value else 1
    return 1 if isinstance(value, int) else math.prod(getattr(value, "shape", ()))


def as_list(function: str, name: str, values: Iterable[T]) -> list[T]:
    """An iterable's items. It may be endless."""
    if not isinstance(values, Sized):
        values = list(itertools.islice(values, MOST_OBJECTS + 1))
    check_count(function, name, _length_of(values), MOST_OBJECTS)
    return list(values)
