"""The draw on plain tensors to which one on a DTensor or a jagged tensor comes down."""

from collections.abc import Callable

from torch import Tensor

from .._arguments.shapes import Sizes
from .._sources.source import Keywords
from .._types import Args

# draw(operands, keywords, out, size) writes `out`, or for None makes a tensor. Its size is that to
# which the operands broadcast, unless one is given.
LocalDraw = Callable[[Args, Keywords, Tensor | None, Sizes | None], Tensor]
