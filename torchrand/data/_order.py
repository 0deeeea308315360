"""A loader's `sampler`, which holds its settings and its position in the run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._arguments.errors import bad_value
from .._arguments.numbers import as_count
from ._ranks import RankedSampler
from ._schedule import Schedule
from ._tables import digest_of

FUNCTION = "data.DataLoader"


class Order(RankedSampler):
    function = FUNCTION

    def __init__(
        self,
        seed: int,
        length: int,
        global_batch_size: int | None,
        shuffle: bool,
        drop_last: bool | None,
        batch_size: int,
        num_replicas: int | None,
        rank: int | None,
        tables: dict[str, Any],
    ) -> None:
        super().__init__(batch_size, num_replicas, rank)
        self.seed, self.length, self.shuffle = seed, length, shuffle
        self.tables, self.digest = tables, digest_of(tables)
        self.drop_last = drop_last  # type: ignore[assignment]
        self.global_batch_size = global_batch_size
        self.position = 0  # of the next batch
        self.is_after_seek = False  # whether a seek set the position, and no loop has read since
        self.moved_by = object()  # the token of the loop or the seek that last moved the position
        # For each open loop that has handed out only its first batch, the position after that.
        self.after_peeks: dict[object, int] = {}
        # The epochs before a resume, if `set_epoch`'s caller counts from 0 again.
        self.uncounted_epochs = 0

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, after_peeks={})
        if "_ranks" in stored:  # as in 0.3.0, whose loops went on from the position
            self.ranks, self.drop_last, self.uncounted_epochs = vars(self).pop("_ranks"), True, 0
            self.is_after_seek, self.moved_by, self.tables, self.digest = True, object(), {}, 0

    def schedule(self) -> Schedule:
        """Checks the sizes, for the ranks that there now are."""
        replicas, rank = self._find_ranks()
        stride = self.batch_size * replicas
        size = stride if self.global_batch_size is None else self.global_batch_size
        if size % stride:
            needs = f"be a multiple of batch_size * num_replicas, {self.batch_size} * {replicas}"
            raise bad_value(FUNCTION, "global_batch_size", needs, size)
        if self.drop_last and size > self.length:
            needs = f"be at most the data set's length, {self.length}, if drop_last is True"
            raise bad_value(FUNCTION, "global_batch_size", needs, size)
        if self.drop_last is None and not self.shuffle and self.length % size:
            raise ValueError(
                f"torchrand.{FUNCTION}: {self.length} samples make no whole number of steps of "
                f"{size}. To validate on each sample once, use torchrand.data.EvalLoader. To "
                "train, pass drop_last=False to fill the last step, or True to skip it"
            )
        fixed = self.seed, self.length, size, self.shuffle, bool(self.drop_last)
        return Schedule(*fixed, self.batch_size, replicas, rank, self.digest, self.tables)

    def start_of_next_loop(self, schedule: Schedule) -> int:
        return self.position + (0 if self.is_after_seek else -self.position % schedule.epoch_size)

    def move_to(self, position: int, schedule: Schedule, moved_by: object) -> None:
        """A position has a meaning only for one global batch size, so this fixes that."""
        self.moved_by, self.global_batch_size = moved_by, schedule.global_batch_size
        self.position, self.is_after_seek, self.after_peeks = position, False, {}

    def seek(self, position: int, schedule: Schedule) -> None:
        check_position(position, schedule)
        self.move_to(position, schedule, object())
        self.is_after_seek, self.uncounted_epochs = True, 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next loop's epoch, unless a seek or a state has chosen that one or a later.

        A caller whose count of epochs is then behind, as Fabric's is after a resume, stays behind.
        """
        schedule, epoch = self.schedule(), as_count(f"{FUNCTION}.sampler.set_epoch", "epoch", epoch)
        if self.is_after_seek:
            self.uncounted_epochs = max(self.epoch - epoch, 0)
        if not (self.is_after_seek and self.epoch >= epoch):
            start = (epoch + self.uncounted_epochs) * schedule.epoch_size
            self.move_to(start, schedule, self.moved_by)

    @property
    def epoch(self) -> int:
        return self.schedule().epoch(self.position)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self.schedule().epoch_size

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return self.total_size // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        schedule = self.schedule()
        for position in schedule.rest_of_epoch(self.start_of_next_loop(schedule)):
            yield from schedule.samples(position)[0]


def check_position(position: int, schedule: Schedule) -> None:
    if position % schedule.stride:
        raise ValueError(
            f"torchrand.{FUNCTION}: the state is {position % schedule.global_batch_size} samples "
            "into a step, which is no multiple of batch_size * num_replicas, "
            f"{schedule.stride}. Save it at the end of a step"
        )
