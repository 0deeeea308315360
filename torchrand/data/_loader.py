"""The loader: its arguments, its loop and its state."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_count, as_integer, check_flag
from .._record.listening import unlisted
from .._sources.keys import as_signed
from .._sources.overrides import set_aside
from ._batches import Batch, Batches, Positions, as_it_is, start_worker
from ._order import FUNCTION, STEPS, Order, Schedule
from ._samples import Samples

_FORMAT = 1
_FIXED = "seed", "length", "global_batch_size", "shuffle"  # what a state must agree on
# torch's options that would undo the order, each with the only value that it may have.
_RULED_OUT = {
    "sampler": None,
    "batch_sampler": None,
    "generator": None,
    "in_order": True,
    "drop_last": True,
}
_FOR_WORKERS = (
    *("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor"),
    *("persistent_workers", "pin_memory_device"),
)


def _as_positive(name: str, value: object) -> int:
    if (number := as_integer(FUNCTION, name, value)) < 1:
        raise bad_value(FUNCTION, name, "be at least 1", number)
    return number


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A loader that gives the same steps for any batch size, workers and ranks.

    A loop gives `(batch, samples)` for the rest of the epoch, and the next loop goes on from there.
    Which samples are in a step depends only on the seed, the data set's length and the global batch
    size. What is left of an epoch after its last full step is skipped. Each item is read inside
    `seeded`, with a key from the seed, the epoch and its index.

    Every batch that is read moves the loader on, so it is for training. Give it workers if a second
    thread reads it.

    Args:
        dataset: A data set that has a length.
        batch_size: The samples in one batch on one rank.
        seed: An integer, which is the same on every rank.
        global_batch_size: The samples in one optimiser step. It is a multiple of
            `batch_size * num_replicas`, and by default just that.
        shuffle: Whether each epoch has a random order.
        rank: This process's number among those that share the data. By default it is
            `torch.distributed`'s, or 0.
        num_replicas: How many do so. By default it is `torch.distributed`'s world size, or 1.
        per_sample_collate: Whether `collate_fn` runs inside `per_sample`. One that mixes samples
            cannot, and then runs only inside `seeded`.
        **options: Those of `torch.utils.data.DataLoader` that do not decide the order.

    Example:
        >>> def steps(batch_size):
        ...     loader = tr.data.DataLoader(range(9), batch_size, seed=0, global_batch_size=4)
        ...     return torch.cat([batch for batch, samples in loader])
        >>> torch.equal(steps(4), steps(1))
        True
    """

    sampler: Order

    def __init__(
        self,
        dataset: Dataset[Any] | Sized,
        batch_size: int,
        *,
        seed: int,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        rank: int | None = None,
        num_replicas: int | None = None,
        per_sample_collate: bool = True,
        **options: Any,
    ) -> None:
        is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        if not (is_indexed and isinstance(dataset, Sized)):
            needs = "indexed and have a length, which an iterable data set does not"
            raise bad_type(FUNCTION, "dataset", needs, dataset)
        for name, allowed in _RULED_OUT.items():
            if (value := options.pop(name, allowed)) is not allowed:
                raise bad_value(FUNCTION, name, "be left out: the seed decides the order", value)
        check_flag(FUNCTION, "shuffle", shuffle)
        check_flag(FUNCTION, "per_sample_collate", per_sample_collate)
        if global_batch_size is not None:
            global_batch_size = _as_positive("global_batch_size", global_batch_size)
        order = Order(
            as_signed(FUNCTION, "seed", seed),
            len(dataset),
            global_batch_size,
            shuffle,
            _as_positive("batch_size", batch_size),
            None if num_replicas is None else _as_positive("num_replicas", num_replicas),
            None if rank is None else as_count(FUNCTION, "rank", rank),
        )
        order.schedule()  # which checks the sizes
        super().__init__(dataset, order.batch_size, sampler=order, drop_last=True, **options)  # type: ignore[arg-type]
        self.per_sample_collate = per_sample_collate
        self._persistent: dict[Schedule, torch.utils.data.DataLoader[Batch]] = {}

    @property
    def global_batch_size(self) -> int:
        return self.sampler.schedule().global_batch_size

    @property
    def batches_per_step(self) -> int:
        """How many batches this rank accumulates. Divide a batch's mean loss by it."""
        schedule = self.sampler.schedule()
        return schedule.global_batch_size // schedule.stride

    @property
    def steps_per_epoch(self) -> int:
        return self.sampler.length // self.global_batch_size

    def _read(self, schedule: Schedule) -> Iterator[Batch]:
        """Has a loader of torch's read the rest of the epoch, with a whole batch for each item."""
        if (length := len(self.dataset)) != schedule.length:  # type: ignore[arg-type]
            raise bad_value(FUNCTION, "dataset", f"keep its length of {schedule.length}", length)
        reader = self._persistent.get(schedule)
        if reader is None:
            reader = torch.utils.data.DataLoader(
                Batches(self.dataset, schedule, self.collate_fn, self.per_sample_collate),
                batch_size=None,
                sampler=Positions(self.sampler),
                collate_fn=as_it_is,  # type: ignore[arg-type]
                worker_init_fn=functools.partial(start_worker, self.worker_init_fn),
                generator=torch.Generator(),  # for the workers' seeds, or torch's own would move
                **{name: getattr(self, name) for name in _FOR_WORKERS},
            )
        self._persistent = {schedule: reader} if self.persistent_workers else {}
        with set_aside(lambda mode: True), unlisted():  # it draws the workers' seeds
            return iter(reader)

    def __iter__(self) -> Iterator[tuple[Any, Samples]]:  # type: ignore[override]
        order = self.sampler
        while True:
            schedule, position = order.schedule(), order.position
            size = schedule.global_batch_size
            order.move_to(position, schedule)
            self._loop = loop = object()
            for batch, indices in self._read(schedule):
                epoch, step = position // schedule.epoch_size, position // size
                position += schedule.stride
                key = schedule.key(STEPS, step)
                samples = Samples(indices, epoch, step, position % size == 0, key)
                order.position = position
                yield batch, samples
                if order.position != position or self._loop is not loop:
                    break  # a seek or another loop has outdated what the workers fetched ahead
            else:
                return

    def seek(self, step: int) -> None:
        """Makes the next batch the first of this step, counted from 0 over all epochs."""
        schedule, step = self.sampler.schedule(), as_count(f"{FUNCTION}.seek", "step", step)
        self.sampler.move_to(step * schedule.global_batch_size, schedule)

    def state_dict(self) -> dict[str, int]:
        """Returns a few integers that name the next batch. They are the same on every rank."""
        schedule = self.sampler.schedule()
        step, offset = divmod(self.sampler.position, schedule.global_batch_size)
        fixed = {name: int(getattr(schedule, name)) for name in _FIXED}
        return {"format": _FORMAT, **fixed, "step": step, "offset": offset}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Goes on from a `state_dict`. One from a step's end suits any batch size and ranks."""
        function, own = f"{FUNCTION}.load_state_dict", self.state_dict()
        if not isinstance(state, Mapping):
            raise bad_type(function, "state", "a dict", state)
        if state.get("format", _FORMAT) != _FORMAT:
            needs = f"have format {_FORMAT} for this version of torchrand"
            raise bad_value(function, "state", needs, state["format"])
        if state.keys() != own.keys():
            raise bad_value(function, "state", f"have the keys {list(own)}", list(state))
        for name in _FIXED:
            if state[name] != own[name]:
                needs = f"be this loader's, {own[name]}"
                raise bad_value(function, f"the state's {name}", needs, state[name])
        schedule = self.sampler.schedule()
        step, offset = (as_count(function, name, state[name]) for name in ("step", "offset"))
        if offset >= schedule.global_batch_size:
            raise bad_value(function, "offset", "be below global_batch_size", offset)
        self.sampler.move_to(step * schedule.global_batch_size + offset, schedule)
