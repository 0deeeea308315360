"""Reading the arguments of a stock call."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._types import Args, Kwargs


def argument(
    args: Args, kwargs: Mapping[str, object], place: int, name: str, default: object = None
) -> Any:
    """One that may be given by position or by name."""
    return args[place] if place < len(args) else kwargs.get(name, default)


def tensors_among(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
