"""Reads a batch's items, so that whatever each draws depends on its own key."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

from .._sources.global_generators import NUMPYS, PYTHONS, TORCHS, other_threads, states
from ._datasets import only_stores, read_item, reads_batches
from ._mixture import Mixture

Seeding = Callable[[Container[str]], Iterator[None]]  # `seed_in_turn`, with the items' keys


class Items:
    """Seeding is slow, so a generator is not seeded for each item until an item has drawn from it.

    If that item is not the first, its batch is read again. torch's generator is always seeded,
    unless the data set reads whole batches, since some transforms read `torch.initial_seed`.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.reads_batches = dataset, reads_batches(dataset)
        self.unused = {PYTHONS, NUMPYS, TORCHS} if self.reads_batches else {PYTHONS, NUMPYS}
        self.can_draw = not only_stores(dataset)
        self.is_mixture, self.is_new = isinstance(dataset, Mixture), True

    def stored(self, indices: list[int]) -> list[object]:
        """The items of a data set that cannot draw."""
        return [self.dataset[index] for index in indices]

    def read(self, indices: list[int], seeding: Seeding) -> Any:
        if threading.current_thread() is threading.main_thread():
            return self._read(indices, seeding, lambda: None)
        # The generators belong to the process. If another thread ran, read again to see if it drew.
        ends: list[object] = []
        threads = other_threads()
        items = self._read(indices, seeding, lambda: ends.append(states()))
        if other_threads() != threads:
            again: list[object] = []
            self._read(indices, seeding, lambda: again.append(states()))
            if ends[-len(again) :] != again:
                raise RuntimeError(
                    "torchrand.data: another thread drew from torch, random or NumPy while "
                    "this one read a batch, which changes the draws of both. Give a loader that is "
                    "read from a second thread num_workers of 1 or more"
                )
        return items

    def _read(self, indices: list[int], seeding: Seeding, after_each: Callable[[], None]) -> Any:
        turns = seeding(self.unused)
        next(turns)
        before = states(self.unused)
        if TORCHS in self.unused:
            items = self.dataset.__getitems__(list(indices))
            after_each()
        else:
            items = [self._item(indices[0])]
            after_each()
            if self.is_new:  # this item had all its seeds, and need not be read again
                self.is_new = False
                self._note_draws(before)
            for index, _ in zip(indices[1:], turns, strict=False):
                items.append(self._item(index))
                after_each()
        return self._read(indices, seeding, after_each) if self._note_draws(before) else items

    def _note_draws(self, before: dict[str, object]) -> bool:
        """Whether a generator that was thought unused has moved."""
        moved = {name for name, now in states(self.unused).items() if now != before[name]}
        if moved:
            self.unused -= {TORCHS, *moved}
        return bool(moved)

    def _item(self, index: int) -> object:
        if self.is_mixture:
            return self.dataset._read(index)
        return read_item(self.dataset, index) if self.reads_batches else self.dataset[index]
