"""A draw's key, and where the draw lies in the key's stream."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from .._arguments.shapes import Sizes
from .._record.listening import listed

T = TypeVar("T")


class Placement:
    """What an elementwise operator needs: the key, the draw's shape, and its `geometry`.

    That is the operator's mask_shape, window_shape and window_start. The operator takes each tensor
    through `view`, and its result goes through `restore`.
    """

    def __init__(
        self, function: str, key: Tensor, shape: Sequence[int], *geometry: Sizes | None
    ) -> None:
        self.function, self.key, self.shape, self.geometry = function, key, shape, geometry
        self.window = geometry[1], geometry[2]

    def view(self, x: T) -> T:
        """Views an operand, which broadcasts to the draw, as the operator must see it."""
        return x

    def restore(self, x: Tensor) -> Tensor:
        return x

    def without_unit_runs(self) -> Placement:
        """The same draw, with no axis for a sample's run of rows if each run has only one."""
        return self

    def filling(self, target: Tensor) -> contextlib.AbstractContextManager[object]:
        """The context in which to view a tensor and fill it."""
        return contextlib.nullcontext()

    def listed(self, result: Tensor) -> Tensor:
        """Tells any record of the draw, and returns its result."""
        return listed(self.function, result, self.key, self.shape, *self.geometry)
