"""Has a loader of torch's, and its workers, read whole batches by their positions."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from .._arguments.errors import bad_value
from .._record.listening import unlisted
from .._sources.keys import fold_in
from .._sources.overrides import set_aside
from ._batches import Batch, Batches
from ._eval_schedule import AnySchedule
from ._keys import COLLATION

_FOR_WORKERS = (
    *("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor"),
    *("persistent_workers", "pin_memory_device"),
)


class _Positions:
    """The inner loader's sampler, which is given each loop's positions."""

    positions = range(0)

    def __iter__(self) -> Iterator[int]:
        return iter(self.positions)


def _as_it_is(batch: Batch) -> Batch:
    return batch


def _start_worker(users: Callable[[int], object] | None, worker: int) -> None:
    """Has get_worker_info give the user's data set, and then calls their worker_init_fn."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.items.dataset)
    if users is not None:
        users(worker)


class Reader:
    """It takes the loader's options as each loop starts, since trainers change them."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)  # so that persistent workers end with it
        self.persistent: dict[AnySchedule, Any] = {}
        self.newest = 0  # the id of the stream that persistent workers are serving
        self.peeks = 0  # the loops that have begun since one moved the loader
        self.running: set[object] = set()  # the `own_mover` of each loop that has not ended
        self.has_one_batch = False  # whether the last loop to move the loader went no further

    def open(self, schedule: AnySchedule, positions: range) -> Iterator[Batch]:
        loader: Any = self.loader()
        if (length := len(loader.dataset)) != schedule.length:
            raise bad_value(
                loader.sampler.function, "dataset", f"keep its length of {schedule.length}", length
            )
        if loader.num_workers == 0 and not loader.pin_memory:  # torch's loader has nothing to add
            self.persistent = {}
            batches = _batches(loader, schedule)
            return (batches[position] for position in positions)
        inner = (
            self.persistent[schedule] if schedule in self.persistent else _inner(loader, schedule)
        )
        self.persistent = {schedule: inner} if loader.persistent_workers else {}
        inner.sampler.positions = positions
        with set_aside(lambda mode: True), unlisted():  # it draws the workers' seeds
            for_workers = fold_in(schedule.key(COLLATION, positions.start), -1 - schedule.rank)
            inner.generator.manual_seed(int(for_workers[0]))
            stream = (batch for batch in iter(inner))
        self.newest = id(stream)
        return stream

    def is_open(self, stream: Iterator[Batch]) -> bool:
        """A peek takes persistent workers away from a running loop."""
        return not self.persistent or id(stream) == self.newest


def _batches(loader: Any, schedule: AnySchedule) -> Batches:
    return Batches(loader.dataset, schedule, loader.collate_fn, loader.per_sample_collate)


def _inner(loader: Any, schedule: AnySchedule) -> Any:
    return DataLoader(
        _batches(loader, schedule),
        batch_size=None,
        sampler=_Positions(),
        collate_fn=_as_it_is,  # type: ignore[arg-type]
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        generator=torch.Generator(),
        **{name: getattr(loader, name) for name in _FOR_WORKERS},
    )
