"""One row of a record."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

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
    _state: str | None = field(default=None, repr=False)  # a digest of stock's generator, before

    @property
    def served(self) -> bool:
        """Whether torchrand made it, for a call of its own or of stock's."""
        return self.reason is None

    def matches(self, other: Draw) -> bool:
        """Whether the two have the same function and shape, and the same random numbers.

        Two of torchrand's need the same key and window. Two of stock's need their generators to
        have been in the same state, unless one is from a record of format 1, which has no states.
        """
        names = "function", "shape", "served", "_positions"
        if any(getattr(self, name) != getattr(other, name) for name in names):
            return False
        if self.key is None or other.key is None:
            states = self._state, other._state
            return self.key is other.key and (None in states or states[0] == states[1])
        return torch.equal(self.key, other.key)

    # Plain values, so that a stored draw names none of the private modules.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_positions": self._positions and tuple(self._positions)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        positions = stored["_positions"] and Positions(*stored["_positions"])
        vars(self).update(stored, _positions=positions)


Draw.__module__, Draw.__qualname__ = "torchrand", "record.Draw"  # the name that pickles carry
