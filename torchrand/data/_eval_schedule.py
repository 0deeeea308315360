"""Which samples each rank validates on."""

from __future__ import annotations

import dataclasses
import functools

from torch import Tensor

from ._arrangements import Chosen
from ._keys import run_key
from ._schedule import Schedule


@dataclasses.dataclass(frozen=True)
class EvalSchedule:
    """Every item once, in order. A position is a round, in which each rank has up to one batch.

    The last round shares what is left as evenly as it can. With `has_equal_batches`, the ranks'
    batches have one size in every round. What cannot be shared so has a round of its own, with an
    item for each rank, in which those that have none take the last item again.
    """

    seed: int
    length: int
    batch_size: int
    num_replicas: int
    rank: int
    has_equal_batches: bool
    drop_last = False

    @functools.cached_property
    def _tail(self) -> list[range]:
        """This rank's batches after the last whole round."""
        first = self.length - self.length % (self.batch_size * self.num_replicas)
        size, extra = divmod(self.length - first, self.num_replicas)
        start = first + self.rank * size + (0 if self.has_equal_batches else min(self.rank, extra))
        if not self.has_equal_batches:
            return [each for each in [range(start, start + size + (self.rank < extra))] if each]
        last = min(self.length - extra + self.rank, self.length - 1)
        return [
            each for each in (range(start, start + size), range(last, last + (extra > 0))) if each
        ]

    @property
    def _whole_rounds(self) -> int:
        return self.length // (self.batch_size * self.num_replicas)

    @property
    def rounds(self) -> int:
        return self._whole_rounds + len(self._tail)

    @property
    def ranks_in_last_round(self) -> int:
        """How many ranks have a new item there, if some have none. Otherwise it is 0."""
        left = self.length % (self.batch_size * self.num_replicas)
        return left % self.num_replicas if self.has_equal_batches or left < self.num_replicas else 0

    def is_filler(self, is_last: bool) -> bool:
        return is_last and 0 < self.ranks_in_last_round <= self.rank and self.has_equal_batches

    def key(self, purpose: int, position: int) -> Tensor:
        return run_key(self.seed, purpose, -1)  # which no epoch or step of training has

    def place(self, position: int) -> tuple[int, int, bool]:
        return 0, 0, position == self.rounds - 1

    def samples(self, position: int) -> Chosen:
        first = (position * self.num_replicas + self.rank) * self.batch_size
        is_whole = position < self._whole_rounds
        own = (
            range(first, first + self.batch_size)
            if is_whole
            else self._tail[position - self._whole_rounds]
        )
        return [*own], [*own]


AnySchedule = Schedule | EvalSchedule
