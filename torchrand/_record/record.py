"""The record of a thread's draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import torch

from .._arguments.errors import bad_type
from . import logs
from .draw import Draw
from .positions import overlapping
from .summary import summary

_FORMAT = 2  # format 1 has no states of stock's generators, and stock's draws only if converted


class record(Sequence[Draw]):
    """Lists this thread's draws inside a `with` block, in order. It changes no value.

    It has torchrand's draws and stock's, whether or not anything is converted. Printing it gives a
    table by place. Each item has `function`, `shape`, `dtype`, `device`, `key`, `place`, `served`
    and `reason`. It pickles, so that two runs can be compared.

    `place` is the file and line of the first frame outside torch and torchrand. `key` is None for a
    draw that stock made, and `reason` then says why. Stock's draws, and the fills that `enable`
    converts, are listed by their kernels: `rand` as `uniform_`, `randn` as `normal_`, and stock's
    dropout on the CPU as `bernoulli_`.

    It does not list draws that backward or a checkpoint makes again, dropouts that drop nothing, or
    the replays of a CUDA graph. In compiled code it lists the draws each time that the graph runs.
    Inductor's own show as the `random_` that takes the seeds of all. Opening a record takes a
    few milliseconds. While it is open, a draw takes some tens of microseconds more, and a key on a
    GPU is waited for.

    Example:
        >>> with tr.record() as draws:
        ...     x = tr.dropout(tr.randn(2, 8, key=tr.key(1)), key=tr.key(1))
        >>> [draw.function for draw in draws]
        ['randn', 'dropout']
        >>> draws.overlaps()
        [(0, 1)]
    """

    def __init__(self) -> None:
        self._log = logs.Log()

    def __enter__(self) -> record:
        logs.start(self._log)
        return self

    def __exit__(self, *_: object) -> None:
        logs.stop(self._log)

    def __len__(self) -> int:
        return len(self._log.draws)

    @overload
    def __getitem__(self, index: int) -> Draw: ...
    @overload
    def __getitem__(self, index: slice) -> list[Draw]: ...
    def __getitem__(self, index: int | slice) -> Draw | list[Draw]:
        return self._log.draws[index]

    def __repr__(self) -> str:
        return summary(self._log.draws, self._log.lacks_stock)

    def first_difference(self, other: record) -> int | None:
        """Returns the index of the first draw that differs between two records, or None.

        Draws differ if their functions or shapes do. Two of torchrand's also differ by their keys
        or windows, and two of stock's by the states that their generators were in.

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

    def __getstate__(self) -> dict[str, object]:
        rows = [draw.__getstate__() for draw in self]
        return {"format": _FORMAT, "draws": rows, "lacks_stock": self._log.lacks_stock}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] not in (1, _FORMAT):
            raise ValueError(f"this record has format {stored['format']}: upgrade torchrand")
        lacks_stock = not stored["was_enabled"] if stored["format"] == 1 else stored["lacks_stock"]
        self._log = logs.Log([Draw.__new__(Draw) for _ in stored["draws"]], lacks_stock)
        for draw, row in zip(self, stored["draws"], strict=True):
            draw.__setstate__(row)


record.Draw = Draw  # type: ignore[attr-defined]
record.__module__ = "torchrand"  # the name that pickles carry, and that is allowed here
torch.serialization.add_safe_globals([record])
