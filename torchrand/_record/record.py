"""The record of a thread's draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import torch

from .._arguments.errors import bad_type
from . import listening
from .draw import Draw
from .positions import Positions, overlapping
from .summary import summary

_FORMAT = 1


class record(Sequence[Draw]):
    """Lists this thread's draws inside a `with` block, in order. It changes no value.

    It has torchrand's own draws, the stock calls that torchrand served, and those that it left to
    stock. Printing it gives a table by place. Each item has `function`, `shape`, `dtype`, `device`,
    `key`, `place`, `served` and `reason`. It pickles, so that two runs can be compared.

    `place` is the file and line of the first frame outside torch and torchrand. `key` is None for a
    draw that stock made, and `reason` then says why. `enable` meets some calls at their kernels, so
    there `rand` is listed as `uniform_`, and `randn` as `normal_`.

    It does not list draws that backward or a checkpoint makes again, dropouts that drop nothing, or
    the replays of a CUDA graph. In compiled code it lists torchrand's operators each time that the
    graph runs, but not inductor's own draws. While it is open, a draw takes some tens of
    microseconds more, and a key on a GPU is waited for.

    Example:
        >>> with tr.record() as draws:
        ...     x = tr.dropout(tr.randn(2, 8, key=tr.key(1)), key=tr.key(1))
        >>> [draw.function for draw in draws]
        ['randn', 'dropout']
        >>> draws.overlaps()
        [(0, 1)]
    """

    def __init__(self) -> None:
        self._log = listening.Log()

    def __enter__(self) -> record:
        listening.start(self._log)
        return self

    def __exit__(self, *_: object) -> None:
        listening.stop(self._log)

    def __len__(self) -> int:
        return len(self._log.draws)

    @overload
    def __getitem__(self, index: int) -> Draw: ...
    @overload
    def __getitem__(self, index: slice) -> list[Draw]: ...
    def __getitem__(self, index: int | slice) -> Draw | list[Draw]:
        return self._log.draws[index]

    def __repr__(self) -> str:
        return summary(self._log.draws, self._log.was_enabled)

    def first_difference(self, other: record) -> int | None:
        """Returns the index of the first draw whose function, shape or key differs, or None.

        If one record is the start of the other, that is the shorter one's length.

        Example:
            >>> with tr.record() as first:
            ...     x = tr.rand(3, key=tr.key(1)) + tr.rand(3, key=tr.key(2))
            >>> with tr.record() as second:
            ...     x = tr.rand(3, key=tr.key(1)) + tr.rand(3, key=tr.key(3))
            >>> first.first_difference(second)
            1
        """
        if not isinstance(other, record):
            raise bad_type("record.first_difference", "other", "a torchrand.record", other)
        pairs = enumerate(zip(self, other, strict=False))
        ending = None if len(self) == len(other) else min(len(self), len(other))
        return next((i for i, (own, theirs) in pairs if not own.matches(theirs)), ending)

    def overlaps(self) -> list[tuple[int, int]]:
        """Returns the pairs `(i, j)`, with i < j, that used the same positions of one stream.

        Such draws are not independent. The usual cause is a key that was used twice.

        Example:
            >>> with tr.record() as draws:
            ...     x = [tr.rand(10, key=tr.key(1, offset)) for offset in (0, 10, 15)]
            >>> draws.overlaps()
            [(1, 2)]
        """
        return overlapping(
            (i, draw.key.view(-1, 2).tolist(), draw._positions)
            for i, draw in enumerate(self)
            if draw.key is not None and draw._positions is not None
        )

    # Plain values, so that a stored record names none of the private modules.
    def __getstate__(self) -> dict[str, object]:
        rows = [
            {**vars(draw), "_positions": draw._positions and tuple(draw._positions)}
            for draw in self
        ]
        return {"format": _FORMAT, "draws": rows, "was_enabled": self._log.was_enabled}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] != _FORMAT:
            raise ValueError(f"this record has format {stored['format']}: upgrade torchrand")
        draws = [
            Draw(**{**row, "_positions": row["_positions"] and Positions(*row["_positions"])})
            for row in stored["draws"]
        ]
        self._log = listening.Log(draws, stored["was_enabled"])


record.Draw = Draw  # type: ignore[attr-defined]
record.__module__ = "torchrand"  # the name that pickles carry, and that is allowed here
torch.serialization.add_safe_globals([record])
