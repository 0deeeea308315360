"""What a worker does: it reads and collates the batch at a position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate, get_worker_info

from .._arguments.warning import warn_once
from .._per_sample.block import per_sample
from .._sources.global_generators import foreign_states, restoring, seed_all, seeds_of
from .._sources.keys import fold_in
from .._sources.overrides import set_aside
from ._order import COLLATION, FUNCTION, ITEMS, Order, Schedule

Batch = tuple[Any, list[int]]  # and its indices


class Positions:
    """The sampler of a loader of Batches: what is left of the epoch."""

    def __init__(self, order: Order) -> None:
        self.order = order

    def __iter__(self) -> Iterator[int]:
        return iter(self.order.schedule().rest_of_epoch(self.order.position))


class Batches(Dataset[Batch]):
    def __init__(
        self,
        dataset: Dataset[Any],
        schedule: Schedule,
        collate: Callable[[list[Any]], object],
        per_sample_collate: bool,
    ) -> None:
        self.dataset, self.schedule = dataset, schedule
        self.collate, self.per_sample_collate = collate, per_sample_collate

    def __getitem__(self, position: int) -> Batch:
        # A spawned worker has none of the blocks around the loop, so no other reader has them.
        with set_aside(lambda mode: True), restoring():
            schedule = self.schedule
            indices = schedule.indices(position)
            ids = torch.tensor(indices, device="cpu")
            for_items = schedule.key(ITEMS, position // schedule.epoch_size)
            for_step = schedule.key(COLLATION, position // schedule.global_batch_size)
            keys = torch.cat([fold_in(for_items, ids), fold_in(for_step, ids[:1])])
            *seeds, for_collation = seeds_of(keys)
            items = []
            for index, own in zip(indices, seeds, strict=True):
                seed_all(own)
                try:
                    items.append(self.dataset[index])
                except StopIteration as error:  # which would end the epoch in silence
                    raise RuntimeError(f"item {index} of the data set raised {error!r}") from error
            seed_all(for_collation)
            if self.per_sample_collate and self.collate is not default_collate:
                return self._collate_per_sample(items, for_step, ids), indices
            return self.collate(items), indices

    def _collate_per_sample(self, items: list[Any], key: Tensor, ids: Tensor) -> object:
        before = foreign_states()
        with per_sample(key, ids):
            batch = self.collate(items)
        for name in [name for name, state in foreign_states().items() if state != before[name]]:
            message = (
                f"torchrand.{FUNCTION}: collate_fn draws from {name}, so its results depend on the "
                "batch. Draw in the data set, or if this is meant, pass per_sample_collate=False"
            )
            warn_once(name, message)
        return batch


def as_it_is(batch: Batch) -> Batch:
    return batch


def start_worker(users: Callable[[int], object] | None, worker: int) -> None:
    """Has get_worker_info give the user's data set, and then calls their worker_init_fn."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users is not None:
        users(worker)
