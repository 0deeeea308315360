"""Which samples each rank gets, and when. docs/stream.md defines the order and the keys.

A run is one long sequence of samples, the same for any batch size and ranks. A position in it is
the number of samples that all the ranks have had so far.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from .._arguments.errors import bad_value
from .._functions.permute import permute
from .._kernels.native import entry
from .._record.listening import unlisted

FUNCTION = "data.DataLoader"
ORDER, ITEMS, COLLATION, STEPS = range(4)  # what a key is for


class Schedule(NamedTuple):
    """All that decides one rank's batches."""

    seed: int
    length: int
    global_batch_size: int
    shuffle: bool
    batch_size: int
    num_replicas: int
    rank: int

    @property
    def stride(self) -> int:
        """How far one batch on every rank moves the position."""
        return self.batch_size * self.num_replicas

    @property
    def epoch_size(self) -> int:
        return self.length - self.length % self.global_batch_size

    def key(self, purpose: int, number: int) -> Tensor:
        """The key of an epoch, for the first two purposes, or else of a step."""
        derived = entry.fold_in(self.seed % 2**64, (4 * number + purpose) % 2**64)
        return torch.tensor(derived, device="cpu")

    def rest_of_epoch(self, position: int) -> range:
        return range(position, position - position % self.epoch_size + self.epoch_size, self.stride)

    def indices(self, position: int) -> list[int]:
        """This rank's batch."""
        epoch, first = divmod(position + self.rank * self.batch_size, self.epoch_size)
        places = torch.arange(first, first + self.batch_size, device="cpu")
        if self.shuffle:
            with unlisted():
                places = permute(places, self.length, key=self.key(ORDER, epoch))
        return places.tolist()


class Order(DistributedSampler[int]):
    """A loader's `sampler`, and its position. Trainers do not shard a DistributedSampler again.

    The ranks are looked up when they are needed, since a trainer may start them after this is made.
    """

    def __init__(
        self,
        seed: int,
        length: int,
        global_batch_size: int | None,
        shuffle: bool,
        batch_size: int,
        num_replicas: int | None,
        rank: int | None,
    ) -> None:
        self.seed, self.length, self.shuffle, self.batch_size = seed, length, shuffle, batch_size
        self.global_batch_size, self._ranks = global_batch_size, (num_replicas, rank)
        self.position = 0

    def schedule(self) -> Schedule:
        has_group = dist.is_available() and dist.is_initialized()
        replicas, rank = self._ranks
        if replicas is None:
            replicas = dist.get_world_size() if has_group else 1
        if rank is None and replicas > 1 and not has_group:
            raise bad_value(FUNCTION, "rank", "be given when there is no process group", None)
        if rank is None:
            rank = dist.get_rank() if replicas > 1 else 0
        if not 0 <= rank < replicas:
            raise bad_value(FUNCTION, "rank", f"be below num_replicas, which is {replicas}", rank)
        stride = self.batch_size * replicas
        size = stride if self.global_batch_size is None else self.global_batch_size
        if size % stride:
            needs = f"be a multiple of batch_size * num_replicas, {self.batch_size} * {replicas}"
            raise bad_value(FUNCTION, "global_batch_size", needs, size)
        if size > self.length:
            needs = f"be at most the data set's length, {self.length}"
            raise bad_value(FUNCTION, "global_batch_size", needs, size)
        return Schedule(self.seed, self.length, size, self.shuffle, self.batch_size, replicas, rank)

    def move_to(self, position: int, schedule: Schedule) -> None:
        """A position has a meaning only for one global batch size, so this fixes that."""
        if position % schedule.stride:
            raise ValueError(
                f"torchrand.{FUNCTION}: the state is {position % schedule.global_batch_size} "
                "samples into a step, which is no multiple of batch_size * num_replicas, "
                f"{schedule.stride}. Save it at the end of a step"
            )
        self.position, self.global_batch_size = position, schedule.global_batch_size

    def set_epoch(self, epoch: int) -> None:
        """Starts a new loader at this epoch, as a trainer does that resumes without its state.

        One that has moved counts its own epochs.
        """
        if self.position == 0 and epoch > 0:
            schedule = self.schedule()
            self.move_to(epoch * schedule.epoch_size, schedule)

    def __iter__(self) -> Iterator[int]:
        schedule = self.schedule()
        for position in schedule.rest_of_epoch(self.position):
            yield from schedule.indices(position)

    def __len__(self) -> int:
        schedule = self.schedule()
        return schedule.epoch_size // schedule.num_replicas
