"""One loop over a loader: where it starts, and when it moves the loader on.

A loop's first batch may be only a peek. So the loader moves once that batch's samples are used, or
the second batch is asked for.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

from .._arguments.warning import warn_once
from ._order import FUNCTION, Order, check_position
from ._reader import Reader
from ._samples import Samples, samples_at

_MANY_PEEKS = 10


class Loop:
    def __init__(self, order: Order, reader: Reader) -> None:
        self.order, self.reader, self.schedule = order, reader, order.schedule()
        self.position = order.start_of_next_loop(self.schedule)  # of the loop's next batch
        # The loader's `mover` while nothing else has moved it: first as it was, and then our own.
        self.mover, self.own_mover = order.mover, object()

    def __iter__(self) -> Iterator[tuple[Any, Samples]]:
        self._point_out_dry_run()
        try:
            self.reader.running.add(self.own_mover)
            while (yield from self._batches()):
                pass
        finally:
            self.reader.running.discard(self.own_mover)
            self.order.offered.pop(self.own_mover, None)

    def _batches(self) -> Generator[tuple[Any, Samples], None, bool]:
        """Yields the rest of the epoch. It returns True if the loop must open another stream."""
        order, schedule = self.order, self.schedule
        check_position(self.position, schedule)
        positions = schedule.rest_of_epoch(self.position)
        stream = self.reader.open(schedule, positions)
        for position, (batch, indices, ids) in zip(positions, stream, strict=False):
            self.position = position + schedule.stride
            if is_first := self.mover is not self.own_mover:
                if order.mover not in self.reader.running:  # or else it is that loop's peek
                    order.offered[self.own_mover] = self.position
                self._count_peek()
            else:
                self._commit()
            on_use = self._commit_first if is_first else None
            yield batch, samples_at(schedule, position, indices, ids, on_use)
            if order.mover is not self.mover:
                self._follow_seek()
            self._commit()
            if self.position != position + schedule.stride or self.schedule != schedule:
                return True
            if self.position != positions.stop and not self.reader.is_open(stream):
                return True
        return False

    def _commit(self) -> None:
        self.order.move_to(self.position, self.schedule, self.own_mover)
        self.mover, self.reader.peeks, self.reader.has_one_batch = self.own_mover, 0, False

    def _commit_first(self) -> None:
        """A peek that is used after the loader has moved on changes nothing."""
        if self.mover is not self.own_mover and self.order.mover is self.mover:
            self._commit()
            self.reader.has_one_batch = True

    def _point_out_dry_run(self) -> None:
        is_over = self.order.mover not in self.reader.running
        if self.reader.has_one_batch and is_over and self.position != self.order.position:
            message = (
                f"torchrand.{FUNCTION}: an earlier loop entered the samples of one batch and "
                "stopped, so this loop starts the next epoch. If that was a dry run, take a "
                "state_dict before it and load that afterwards"
            )
            warn_once("the loader's dry run", message)

    def _count_peek(self) -> None:
        self.reader.peeks += 1
        if self.reader.peeks == _MANY_PEEKS:
            message = (
                f"torchrand.{FUNCTION}: {_MANY_PEEKS} loops in a row have taken one batch and not "
                "entered its samples. Such a peek does not move the loader, so each had the same "
                "batch. To go through the data with next(), keep one iterator"
            )
            warn_once("the loader's peeks", message)

    def _follow_seek(self) -> None:
        if not self.order.is_sought:
            raise RuntimeError(
                f"torchrand.{FUNCTION}: another loop has read from this loader while this one was "
                "running. A loader has one position, so make a second loader for a second loop"
            )
        self.position, self.schedule = self.order.position, self.order.schedule()
