"""Which samples each rank gets, and when. docs/stream.md defines the order and the keys.

A run is one long sequence of samples, the same for any batch size and ranks. A position in it is
the number of samples that all the ranks have had so far.
"""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from .._functions.permute import permute
from .._kernels.native import entry
from .._record.listening import unlisted

ORDER, ITEMS, COLLATION, STEPS = range(4)  # what a key is for
_PLACES_AT_ONCE = 1024  # which take about twice as long to permute as one does


def run_key(seed: int, purpose: int, number: int) -> Tensor:
    """The key of an epoch, for the first two purposes, or else of a step."""
    derived = entry.fold_in(seed % 2**64, (4 * number + purpose) % 2**64)
    return torch.tensor(derived, device="cpu")


@functools.lru_cache(maxsize=16)
def _shuffled(seed: int, epoch: int, length: int, stretch: int) -> list[int]:
    """One stretch of an epoch's order."""
    first = stretch * _PLACES_AT_ONCE
    places = torch.arange(first, min(first + _PLACES_AT_ONCE, length), device="cpu")
    with unlisted():
        return permute(places, length, key=run_key(seed, ORDER, epoch)).tolist()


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

    @property
    def stride(self) -> int:
        """How far one batch on every rank moves the position."""
        return self.batch_size * self.num_replicas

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

    def samples(self, position: int) -> tuple[list[int], list[int]]:
        """The indices and the ids of this rank's batch. An epoch is filled from its own start."""
        epoch, first = divmod(position + self.rank * self.batch_size, self.epoch_size)
        indices: list[int] = []
        ids: list[int] = []
        while (count := self.batch_size - len(ids)) > 0:
            repeats, place = divmod(first + len(ids), self.length)
            stretch, at = divmod(place, _PLACES_AT_ONCE)
            if self.shuffle:
                found = _shuffled(self.seed, epoch, self.length, stretch)[at : at + count]
            else:
                found = [*range(place, min(place + count, self.length))]
            indices += found
            ids += [index + repeats * self.length for index in found] if repeats else found
        return indices, ids
