"""Which samples each rank gets, and when. docs/stream.md defines the order and the keys.

A run is one long sequence of samples, the same for any batch size and ranks. A position in it is
the number of samples that all the ranks have had so far.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._record.listening import unlisted
from ._arrangements import Arrangement, Chosen, Grouped, Mixed, Permutation, Weighted
from ._keys import ITEMS, ORDER, run_key


@dataclasses.dataclass(frozen=True)
class Schedule:
    """All that decides one rank's batches."""

    seed: int
    length: int
    global_batch_size: int
    shuffle: bool
    drop_last: bool
    batch_size: int
    num_replicas: int
    rank: int
    # What else decides the order: "weights", "lengths", and a mixture's "sizes" and "shares".
    digest: int
    tables: Mapping[str, Any] = dataclasses.field(compare=False)

    @property
    def stride(self) -> int:
        """How far one batch on every rank moves the position."""
        return self.batch_size * self.num_replicas

    @property
    def batches_per_step(self) -> int:
        return self.global_batch_size // self.stride

    @property
    def epoch_size(self) -> int:
        """The samples of an epoch, which has whole steps."""
        size = self.global_batch_size
        return self.length + (-(self.length % size) if self.drop_last else -self.length % size)

    def epoch(self, position: int) -> int:
        return position // self.epoch_size

    def step(self, position: int) -> int:
        return position // self.global_batch_size

    def key(self, purpose: int, position: int) -> Tensor:
        number = self.epoch(position) if purpose in (ORDER, ITEMS) else self.step(position)
        return run_key(self.seed, purpose, number)

    def rest_of_epoch(self, position: int) -> range:
        return range(position, (self.epoch(position) + 1) * self.epoch_size, self.stride)

    def place(self, position: int) -> tuple[int, int, bool]:
        """A batch's epoch and step, and whether it ends that step."""
        ends_step = (position + self.stride) % self.global_batch_size == 0
        return self.epoch(position), self.step(position), ends_step

    @functools.cached_property
    def _arrangement(self) -> Arrangement:
        tables, seed, size = self.tables, self.seed if self.shuffle else None, self.epoch_size
        found: Arrangement = Permutation(seed, self.length)
        if "weights" in tables:
            found = Weighted(self.seed, tables["weights"], size)
        if "shares" in tables:
            found = Mixed(seed, tables["sizes"], tables["shares"], size)
        if "lengths" in tables:
            found = Grouped(found, seed, tables["lengths"], self.global_batch_size, size)
        return found

    def samples(self, position: int) -> Chosen:
        """The indices and the ids of this rank's batch."""
        epoch, first = divmod(position + self.rank * self.batch_size, self.epoch_size)
        with unlisted():
            return self._arrangement(epoch, first, self.batch_size)
