"""What a worker does: it reads and collates the batch at a position."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, default_collate

from .._arguments.errors import SourceMismatch
from .._per_sample.block import per_sample
from .._sources.keys import fold_in
from .._sources.overrides import set_aside
from .._sources.stray_draws import StrayDraw
from .._torch import private
from ._datasets import is_plain
from ._eval_schedule import AnySchedule
from ._items import Items
from ._keys import COLLATION, ITEMS, as_id_tensor
from ._seeding import restoring, seed_in_turn

Batch = tuple[Any, list[int], list[int]]  # and its samples' indices and ids


class Batches(Dataset[Batch]):
    def __init__(
        self,
        dataset: Dataset[Any],
        schedule: AnySchedule,
        collate: Callable[[Any], object],
        per_sample_collate: bool | Mapping[str, Any],
    ) -> None:
        self.items, self.schedule = Items(dataset), schedule
        self.collate, self.per_sample_collate = collate, per_sample_collate
        is_torchs = collate is default_collate and not private.has_custom_collators()
        self.may_skip_seeds = is_torchs and not self.items.can_draw

    def __getitem__(self, position: int) -> Batch:
        # Suspend `override` and `per_sample`, so that items do not depend on `num_workers`.
        with set_aside(lambda mode: True):
            indices, ids = self.schedule.samples(position)
            if self.may_skip_seeds and is_plain(items := self.items.stored(indices)):
                return default_collate(items), indices, ids
            try:
                with restoring():
                    return self._batch(position, indices, as_id_tensor(ids)), indices, ids
            except StopIteration as error:  # which would end the epoch in silence
                raise RuntimeError(f"the batch of items {indices} raised {error!r}") from error

    def _batch(self, position: int, indices: list[int], ids: Tensor) -> object:
        schedule = self.schedule
        seed = functools.partial(seed_in_turn, sets_whole_states=not schedule.drop_last)
        # The default collation may run an item's own code, under the seeds that reading leaves.
        if self.items.can_draw or self.collate is default_collate:
            keys = fold_in(schedule.key(ITEMS, position), ids)
            items = self.items.read(indices, functools.partial(seed, keys))
        else:
            items = self.items.stored(indices)
        if self.collate is default_collate:
            return default_collate(items)
        key = schedule.key(COLLATION, position)
        next(seed(fold_in(key, ids[:1])))
        if self.per_sample_collate is False:
            return self.collate(items)
        options = {} if self.per_sample_collate is True else self.per_sample_collate
        try:
            with per_sample(key, ids, **options):
                return self.collate(items)
        except (SourceMismatch, StrayDraw) as error:
            raise type(error)(
                f"{error}\ntorchrand.data: this was in collate_fn. Draw in the data set, or "
                "pass per_sample's options as a dict in per_sample_collate. If the collator is "
                "meant to depend on the batch, as MixUp does, pass per_sample_collate=False"
            ) from error
