"""The types of what torch passes through torchrand, and whose signature differs between calls."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Function = Callable[..., Any]  # one of torch's functions, operators or kernels, or ours for it
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Decorated = TypeVar("Decorated", bound=Function)


class VmapInfo(Protocol):
    """What torch gives a vmap rule first."""

    batch_size: int


Dims = tuple[int | None, ...]  # and second: the mapped dimension of each argument
