"""Reads a batch's items, so that whatever each draws depends on its own key."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

from .._sources.global_generators import NUMPYS, PYTHONS, TORCHS, other_threads, states
from ._datasets import cannot_draw, read_item, reads_batches
from ._mixture import Mixture

Seeding = Callable[[Container[str]], Iterator[None]]  # `seed_in_turn`, with the items' keys


class Items:
    """Reads items, and learns which of the three generators they draw from.

    Seeding is slow. So a generator that no item has drawn from is seeded only for a batch's first
    item. If it then moves, the batch is read again, with a seed for each item. torch's generator is
    always seeded for each item, since some transforms read `torch.initial_seed`. The exception is a
    data set with `__getitems__`, which is read a batch at a time until it draws.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.reads_batches = dataset, reads_batches(dataset)
        self.unused = {PYTHONS, NUMPYS, TORCHS} if self.reads_batches else {PYTHONS, NUMPYS}
        self.can_draw = self.reads_batches or not cannot_draw(dataset)
        self.is_mixture, self.is_first_read = isinstance(dataset, Mixture), True

    def stored(self, indices: list[int]) -> list[object]:
        """The items of a data set that cannot draw."""
        return [self.dataset[index] for index in indices]

    def read(self, indices: list[int], seeding: Seeding) -> Any:
        if threading.current_thread() is threading.main_thread():
            return self._read(indices, seeding, lambda: None)
        # The generators belong to the process. If another thread ran, read again to see if it drew.
        states_after: list[object] = []
        threads = other_threads()
        items = self._read(indices, seeding, lambda: states_after.append(states()))
        if other_threads() != threads:
            again: list[object] = []
            self._read(indices, seeding, lambda: again.append(states()))
            if states_after[-len(again) :] != again:
                raise RuntimeError(
                    "torchrand.data: another thread drew from torch, random or NumPy while "
                    "this one read a batch, which changes the draws of both. Give a loader that is "
                    "read from a second thread num_workers of 1 or more"
                )
        return items

    def _read(self, indices: list[int], seeding: Seeding, after_each: Callable[[], None]) -> Any:
        seeds = seeding(self.unused)
        next(seeds)
        before = states(self.unused)
        if TORCHS in self.unused:
            items = self.dataset.__getitems__(list(indices))
            after_each()
        else:
            items = [self._item(indices[0])]
            after_each()
            if self.is_first_read:  # this item had all its seeds, and need not be read again
                self.is_first_read = False
                self._found_new_draws(before)
            for index, _ in zip(indices[1:], seeds, strict=False):
                items.append(self._item(index))
                after_each()
        return self._read(indices, seeding, after_each) if self._found_new_draws(before) else items

    def _found_new_draws(self, before: dict[str, object]) -> bool:
        """Whether a generator that was thought unused has moved."""
        moved = {name for name, now in states(self.unused).items() if now != before[name]}
        if moved:
            self.unused -= {TORCHS, *moved}
        return bool(moved)

    def _item(self, index: int) -> object:
        if self.is_mixture:
            return self.dataset._read(index)
        return read_item(self.dataset, index) if self.reads_batches else self.dataset[index]
