"""One row of a record."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .positions import Positions


@dataclass(frozen=True, eq=False)
class Draw:
    """A call that drew. The shape, dtype and device are its result's.

    Attributes:
        function: The name of torchrand's function, or of the stock call or kernel.
        key: Its key or batch of keys, on the CPU. It is None for a draw that stock made.
        place: "file:line" of the first frame outside torch and torchrand.
        reason: Why it was left to stock, or None if torchrand made it.
    """

    function: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    key: Tensor | None
    place: str
    reason: str | None = None
    _positions: Positions | None = field(default=None, repr=False)
    _in_backward: bool = field(default=False, repr=False)

    @property
    def served(self) -> bool:
        """Whether torchrand made it, for a call of its own or of stock's."""
        return self.reason is None

    def matches(self, other: Draw) -> bool:
        """Whether the two have the same function, shape and key."""
        if (self.function, self.shape) != (other.function, other.shape):
            return False
        if self.key is None or other.key is None:
            return self.key is other.key
        return torch.equal(self.key, other.key)


Draw.__module__, Draw.__qualname__ = "torchrand", "record.Draw"  # the name that pickles carry
