"""The loader: its arguments and its state."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_count, as_integer, check_flag
from .._convert.override import extend_reach
from .._functions.permutations import LONGEST
from .._sources.keys import as_signed
from ._loop import Loop
from ._order import FUNCTION, Order
from ._reader import Reader
from ._samples import Samples
from ._trainers import Accelerated, check_lightning, preparing_accelerator

# A state's format says which run it is in. They have the same keys, so that a distributed
# checkpoint of either loads into any loader.
_DROPS_LAST, _FILLS_LAST = 1, 2
_FIXED = "seed", "length", "global_batch_size", "shuffle"  # what a state must agree on
# torch's options that would undo the order, each with the only value that it may have.
_RULED_OUT = {"sampler": None, "batch_sampler": None, "generator": None, "in_order": True}
_ORDER_IS_FIXED = (
    "be left out, since the seed decides the order. Lightning's overfit_batches passes one, so use "
    "a smaller data set in its place"
)


def _as_positive(name: str, value: object) -> int:
    if (number := as_integer(FUNCTION, name, value)) < 1:
        raise bad_value(FUNCTION, name, "be at least 1", number)
    return number


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A loader that gives the same steps for any batch size, workers and ranks.

    A loop gives `(batch, samples)` for a whole epoch, or after `seek` or `load_state_dict` for the
    rest of one. The next loop has the next epoch. A peek, which takes one batch and never enters
    its `samples`, changes nothing. Two loops at once are an error.

    Which samples are in a step depends only on the seed, the data set's length and the global batch
    size. Each item is read inside `seeded`, with a key from the seed, the epoch and its id. A data
    set's `__getitems__` reads the whole batch, or if it draws, one item at a time. Give the loader
    workers if a second thread reads it.

    Args:
        dataset: A data set that has a length.
        batch_size: The samples in one batch on one rank.
        seed: An integer, which is the same on every rank.
        global_batch_size: The samples in one optimiser step. It is a multiple of
            `batch_size * num_replicas`, and by default just that.
        shuffle: Whether each epoch has a random order.
        drop_last: Whether to skip what is left of an epoch after its last whole step. By default
            that step is filled from the start of the epoch's order. With no shuffling, it must be
            given if anything is left. True also gives torch and NumPy only 32 bits of a seed.
        rank: This process's number among those that share the data. By default it is
            `torch.distributed`'s, or 0.
        num_replicas: How many do so. By default it is `torch.distributed`'s world size, or 1.
        per_sample_collate: Whether `collate_fn` runs inside `per_sample`, or a dict of options for
            that. A collator that mixes samples needs False, and then runs only inside `seeded`.
        **options: Those of `torch.utils.data.DataLoader` that do not decide the order.

    Example:
        >>> def steps(batch_size):
        ...     loader = tr.data.DataLoader(range(9), batch_size, seed=0, global_batch_size=4)
        ...     return torch.cat([batch for batch, samples in loader])
        >>> torch.equal(steps(4), steps(1))
        True
    """

    sampler: Order
    use_stateful_dataloader = True  # which has Accelerate's save_state keep the loader's state
    _accelerated: Accelerated | None = None

    def __init__(
        self,
        dataset: Dataset[Any] | Sized,
        batch_size: int,
        *,
        seed: int,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        per_sample_collate: bool | Mapping[str, Any] = True,
        **options: Any,
    ) -> None:
        is_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
        if not (is_indexed and isinstance(dataset, Sized)) or isinstance(dataset, IterableDataset):
            needs = "indexed and have a length, which an iterable data set does not"
            raise bad_type(FUNCTION, "dataset", needs, dataset)
        if not 0 < len(dataset) <= LONGEST:
            raise bad_value(FUNCTION, "dataset", f"have from 1 to {LONGEST} items", len(dataset))
        for name, allowed in _RULED_OUT.items():
            if (value := options.pop(name, allowed)) is not allowed:
                raise bad_value(FUNCTION, name, _ORDER_IS_FIXED, value)
        check_flag(FUNCTION, "shuffle", shuffle)
        if drop_last is not None:
            check_flag(FUNCTION, "drop_last", drop_last)
        if not isinstance(per_sample_collate, bool | Mapping):
            raise bad_type(FUNCTION, "per_sample_collate", "a bool or a dict", per_sample_collate)
        if global_batch_size is not None:
            global_batch_size = _as_positive("global_batch_size", global_batch_size)
        order = Order(
            as_signed(FUNCTION, "seed", seed),
            len(dataset),
            global_batch_size,
            shuffle,
            drop_last,
            _as_positive("batch_size", batch_size),
            None if num_replicas is None else _as_positive("num_replicas", num_replicas),
            None if rank is None else as_count(FUNCTION, "rank", rank),
        )
        order.schedule()  # which checks the sizes
        options |= {"sampler": order, "drop_last": bool(drop_last)}
        super().__init__(dataset, order.batch_size, **options)  # type: ignore[arg-type]
        self.per_sample_collate = per_sample_collate

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader(self)

    def __getstate__(self) -> dict[str, Any]:
        of_process = "_reader", "_accelerated"
        return {name: value for name, value in vars(self).items() if name not in of_process}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Keeps Accelerate's `prepare` from wrapping the loader, and sharding it again."""
        self._accelerated = preparing_accelerator(self.sampler) or self._accelerated
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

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
        return self.sampler.total_size // self.global_batch_size

    def __iter__(self) -> Iterator[tuple[Any, Samples]]:  # type: ignore[override]
        extend_reach()  # or a block that is first made inside a checkpoint would come too late
        loop = Loop(self.sampler, self._reader)
        check_lightning(self, loop.position)
        yield from loop if self._accelerated is None else self._accelerated.follow(loop)

    def seek(self, step: int) -> None:
        """Makes the next batch the first of this step, counted from 0 over all epochs."""
        schedule, step = self.sampler.schedule(), as_count(f"{FUNCTION}.seek", "step", step)
        self.sampler.seek(step * schedule.global_batch_size, schedule)

    def state_dict(self) -> dict[str, int]:
        """Returns a few integers that name the next batch. They are the same on every rank."""
        order, schedule = self.sampler, self.sampler.schedule()
        position = [order.position, *order.offered.values()][-1]
        step, offset = divmod(position, schedule.global_batch_size)
        fixed = {name: int(getattr(schedule, name)) for name in _FIXED}
        kind = _DROPS_LAST if schedule.drop_last else _FILLS_LAST
        return {"format": kind, **fixed, "step": step, "offset": offset}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Goes on from a `state_dict`. One from a step's end suits any batch size and ranks.

        A state from 0.3.0, or from a loader with `drop_last=True`, sets that option here too.
        """
        function, own = f"{FUNCTION}.load_state_dict", self.state_dict()
        if not isinstance(state, Mapping):
            raise bad_type(function, "state", "a dict", state)
        if state.get("format", _DROPS_LAST) not in (_DROPS_LAST, _FILLS_LAST):
            needs = f"have format {_DROPS_LAST} or {_FILLS_LAST} for this version of torchrand"
            raise bad_value(function, "state", needs, repr(state["format"]))
        if state.keys() != own.keys():
            raise bad_value(function, "state", f"have the keys {list(own)}", list(state))
        for name in _FIXED:
            if not hasattr(state[name], "__index__"):
                raise bad_type(function, f"the state's {name}", "an integer", state[name])
            if state[name] != own[name]:
                needs = f"be this loader's, {own[name]}"
                raise bad_value(function, f"the state's {name}", needs, state[name])
        if state["format"] == _FILLS_LAST and self.sampler.drop_last:
            raise bad_value(function, "drop_last", "be False, as it was in the state's run", True)
        drops_last = bool(state["format"] == _DROPS_LAST)
        schedule = dataclasses.replace(self.sampler.schedule(), drop_last=drops_last)
        step, offset = (as_count(function, name, state[name]) for name in ("step", "offset"))
        if offset >= schedule.global_batch_size:
            raise bad_value(function, "offset", "be below global_batch_size", offset)
        self.sampler.seek(step * schedule.global_batch_size + offset, schedule)
        # torch forbids setting the loader's attribute, which only reports the option.
        self.sampler.drop_last = vars(self)["drop_last"] = drops_last
