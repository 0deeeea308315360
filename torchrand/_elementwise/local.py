"""The draw on plain tensors to which one on a DTensor or a jagged tensor comes down."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._arguments.shapes import Sizes
from .._sources.source import Keywords

# draw(operands, keywords, out, size) writes `out`, or for None makes a tensor. Its size is that to
# which the operands broadcast, unless one is given.
LocalDraw = Callable[[tuple[Any, ...], Keywords, Tensor | None, Sizes | None], Tensor]
