"""Sizes, dimensions and broadcasting."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from .._torch.compiler import is_known
from .dtypes import INTEGER, as_dtype
from .errors import bad_value
from .limits import MOST_DIMENSIONS, check_count, count_of
from .numbers import as_count, as_integer
from .tensors import check_tensor

Shape = tuple[int, ...]
Sizes = Sequence[int]
Size = int | Sequence[int] | Tensor


def as_index(function: str, name: str, size: object) -> Shape:
    """An int, a sequence or a 1-D integer tensor, as a tuple."""
    if not isinstance(size, tuple | list):
        if isinstance(size, Tensor):
            as_dtype(function, name, size.dtype, INTEGER)
            check_tensor(function, name, size)
            if size.dim() > 1:
                raise bad_value(function, name, "have one dimension", f"shape {tuple(size.shape)}")
        check_count(function, name, count_of(size), MOST_DIMENSIONS)
        size = size.tolist() if hasattr(size, "tolist") else size
        size = size if isinstance(size, Sequence) and not isinstance(size, str) else (size,)
    return tuple([as_count(function, name, extent) for extent in size])


def as_shape(function: str, name: str, size: object) -> Shape:
    shape = as_index(function, name, size)
    as_count(function, f"the product of {name}", math.prod(shape))
    return shape


def is_empty(shape: Sequence[int]) -> bool:
    """Whether it has a size of 0. One that depends on a tensor's values is taken not to be."""
    return any([is_known(size == 0) for size in shape])


def as_dim(function: str, dim: object, rank: int) -> int:
    index = dim if type(dim) is int else as_integer(function, "dim", dim)
    if not -rank <= index < rank:
        raise bad_value(function, "dim", f"be one of the input's {rank} dimensions", index)
    return index % rank


def _conflicts(own: int, size: int) -> bool:
    """Whether `own` cannot broadcast to `size`. If that is not known yet, the operator will ask."""
    return is_known(own != size) and is_known(own != 1)


def check_broadcasts(function: str, name: str, own: Sequence[int], shape: Sequence[int]) -> None:
    """Checks that `own` broadcasts to `shape` without enlarging it."""
    extra = len(shape) - len(own)
    if extra < 0 or any([_conflicts(n, shape[extra + i]) for i, n in enumerate(own)]):
        raise bad_value(function, name, f"broadcast to {tuple(shape)}", f"shape {tuple(own)}")


def broadcast(function: str, shapes: Mapping[str, Sequence[int]]) -> Shape:
    """The shape that the named shapes broadcast to."""
    result = [1] * max([0] + [len(shape) for shape in shapes.values()])
    for shape in shapes.values():
        for back in range(1, len(shape) + 1):
            if is_known(result[-back] == 1):
                result[-back] = shape[-back]
            elif _conflicts(shape[-back], result[-back]):
                found = [tuple(each) for each in shapes.values()]
                raise bad_value(function, " and ".join(shapes), "broadcast together", found)
    return tuple(result)
