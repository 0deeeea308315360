"""One loop over a loader: where it starts, and when it moves the loader's position.

A loop's first batch may be only a peek, as in `next(iter(loader))`. So the position moves only once
that batch's samples are entered, or the second batch is asked for.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator
from typing import Any

from .._arguments.warning import warn_once
from ._order import FUNCTION, Order, check_position
from ._reader import Reader
from ._samples import Samples, samples_at

_MANY_PEEKS = 10


@dataclasses.dataclass
class LoopHistory:
    """What a loader's loops know of each other. It is not pickled with the loader."""

    running: set[object] = dataclasses.field(default_factory=set)  # the tokens of the open loops
    peeks: int = 0  # the loops that have begun since one moved the position
    stopped_after_one: bool = False  # whether the last loop to move it took a single batch


class Loop:
    def __init__(self, order: Order, reader: Reader, history: LoopHistory) -> None:
        self.order, self.reader, self.history = order, reader, history
        self.schedule = order.schedule()
        self.position = order.start_of_next_loop(self.schedule)  # of the loop's next batch
        self.token = object()  # which stands for this loop in `order.moved_by`
        self.last_seen_mover = order.moved_by  # a change shows that something else has moved it

    @property
    def _has_committed(self) -> bool:
        return self.last_seen_mover is self.token

    def __iter__(self) -> Iterator[tuple[Any, Samples]]:
        self._warn_of_dry_run()
        try:
            self.history.running.add(self.token)
            while (yield from self._batches()):
                pass
        finally:
            self.history.running.discard(self.token)
            self.order.after_peeks.pop(self.token, None)

    def _batches(self) -> Generator[tuple[Any, Samples], None, bool]:
        """Yields the rest of the epoch. It returns True if the loop must open another stream."""
        order, schedule = self.order, self.schedule
        check_position(self.position, schedule)
        positions = schedule.rest_of_epoch(self.position)
        stream = self.reader.open(schedule, positions)
        for position, (batch, indices, ids) in zip(positions, stream, strict=False):
            self.position = position + schedule.stride
            if may_be_peek := not self._has_committed:
                # A peek from inside another loop must not change what `state_dict` gives.
                if order.moved_by not in self.history.running:
                    order.after_peeks[self.token] = self.position
                self._count_peek()
            else:
                self._commit()
            on_enter = self._commit_peek if may_be_peek else None
            yield batch, samples_at(schedule, position, indices, ids, on_enter)
            if order.moved_by is not self.last_seen_mover:
                self._follow_seek()
            self._commit()
            if self.position != position + schedule.stride or self.schedule != schedule:
                return True
            if self.position != positions.stop and not self.reader.is_open(stream):
                return True
        return False

    def _commit(self) -> None:
        """Moves the loader to this loop's position."""
        self.order.move_to(self.position, self.schedule, self.token)
        self.last_seen_mover = self.token
        self.history.peeks, self.history.stopped_after_one = 0, False

    def _commit_peek(self) -> None:
        """A peek whose samples are entered after the loader has moved on changes nothing."""
        if not self._has_committed and self.order.moved_by is self.last_seen_mover:
            self._commit()
            self.history.stopped_after_one = True

    def _warn_of_dry_run(self) -> None:
        has_ended = self.order.moved_by not in self.history.running
        if self.history.stopped_after_one and has_ended and self.position != self.order.position:
            message = (
                f"torchrand.{FUNCTION}: an earlier loop entered the samples of one batch and "
                "stopped, so this loop starts the next epoch. If that was a dry run, take a "
                "state_dict before it and load that afterwards"
            )
            warn_once("the loader's dry run", message)

    def _count_peek(self) -> None:
        self.history.peeks += 1
        if self.history.peeks == _MANY_PEEKS:
            message = (
                f"torchrand.{FUNCTION}: {_MANY_PEEKS} loops in a row have taken one batch and not "
                "entered its samples. Such a peek does not move the loader, so each had the same "
                "batch. To go through the data with next(), keep one iterator"
            )
            warn_once("the loader's peeks", message)

    def _follow_seek(self) -> None:
        if not self.order.is_after_seek:
            raise RuntimeError(
                f"torchrand.{FUNCTION}: another loop has read from this loader while this one was "
                "running. A loader has one position, so make a second loader for a second loop"
            )
        self.position, self.schedule = self.order.position, self.order.schedule()
