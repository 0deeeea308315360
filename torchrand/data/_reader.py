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
    """The sampler of torch's loader, which is given each loop's positions."""

    positions = range(0)

    def __iter__(self) -> Iterator[int]:
        return iter(self.positions)


def _no_collation(batch: Batch) -> Batch:
    return batch


def _start_worker(worker_init_fn: Callable[[int], object] | None, worker: int) -> None:
    """Has get_worker_info give the user's data set, and then calls their worker_init_fn."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.items.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


class Reader:
    """Reads the loader's options afresh for each loop, since trainers change them in between."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)  # so that persistent workers end with it
        self.persistent: dict[AnySchedule, Any] = {}
        self.current_stream = 0  # the id of the stream that persistent workers are serving

    def open(self, schedule: AnySchedule, positions: range) -> Iterator[Batch]:
        loader: Any = self.loader()
        if (length := len(loader.dataset)) != schedule.length:
            raise bad_value(
                loader.sampler.function, "dataset", f"keep its length of {schedule.length}", length
            )
        if not (
            loader.num_workers or loader.pin_memory or loader.timeout or loader.prefetch_factor
        ):
            # torch's loader would have nothing to add, and nothing to refuse.
            self.persistent = {}
            batches = _batches(loader, schedule)
            return (batches[position] for position in positions)
        torch_loader = (
            self.persistent[schedule]
            if schedule in self.persistent
            else _torch_loader(loader, schedule)
        )
        self.persistent = {schedule: torch_loader} if loader.persistent_workers else {}
        torch_loader.sampler.positions = positions
        with set_aside(lambda mode: True), unlisted():  # it draws the workers' seeds
            for_workers = fold_in(schedule.key(COLLATION, positions.start), -1 - schedule.rank)
            torch_loader.generator.manual_seed(int(for_workers[0]))
            stream = (batch for batch in iter(torch_loader))
        self.current_stream = id(stream)
        return stream

    def is_open(self, stream: Iterator[Batch]) -> bool:
        """A peek takes persistent workers away from a running loop."""
        return not self.persistent or id(stream) == self.current_stream


def _batches(loader: Any, schedule: AnySchedule) -> Batches:
    return Batches(loader.dataset, schedule, loader.collate_fn, loader.per_sample_collate)


def _torch_loader(loader: Any, schedule: AnySchedule) -> Any:
    return DataLoader(
        _batches(loader, schedule),
        batch_size=None,
        sampler=_Positions(),
        collate_fn=_no_collation,  # type: ignore[arg-type]
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        generator=torch.Generator(),
        **{name: getattr(loader, name) for name in _FOR_WORKERS},
    )
