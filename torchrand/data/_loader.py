"""The loader: its arguments and its state."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_count, check_flag
from .._convert.override import extend_reach
from .._sources.keys import as_signed
from ._base import BaseLoader, refuse_samplers
from ._datasets import as_positive, length_of
from ._lightning import check_lightnings_training
from ._loop import Loop, LoopHistory
from ._mixture import Mixture
from ._order import FUNCTION, Order
from ._samples import Samples
from ._tables import as_table, as_weights, running_sums

# A state's format says which run it is in. They have the same keys, so that a distributed
# checkpoint of either loads into any loader.
_DROPS_LAST, _FILLS_LAST = 1, 2
_FIXED = "seed", "length", "global_batch_size", "shuffle"  # what a state must agree on


def _tables(dataset: Any, shuffle: bool, weights: Any, lengths: Any) -> dict[str, Any]:
    """What decides the order beside the seed and the sizes."""
    tables: dict[str, Any] = {}
    count = len(dataset)
    if isinstance(dataset, Mixture):
        tables, count = {"sizes": dataset.sizes, "shares": dataset._shares()}, dataset.starts[-1]
    if weights is not None and tables:
        raise bad_value(FUNCTION, "weights", "be left out for a Mixture, which has its own", "some")
    if weights is not None and not shuffle:
        raise bad_value(FUNCTION, "shuffle", "be True with weights, which draw at random", shuffle)
    if weights is not None:
        tables["weights"] = running_sums(as_weights(FUNCTION, weights, count))
    if lengths is not None:
        tables["lengths"] = as_table(FUNCTION, "lengths", lengths, count)
    return tables


class DataLoader(BaseLoader):
    """A loader that gives the same steps for any batch size, workers and ranks.

    A loop gives `(batch, samples)` for a whole epoch, or after `seek` or `load_state_dict` for the
    rest of one. The next loop has the next epoch. A peek, which takes one batch and never enters
    its `samples`, changes nothing. Two loops at once are an error.

    Which samples are in a step depends only on the seed, the data set's length, the global batch
    size, and any weights or lengths. Each item is read inside `seeded`, with a key from the seed,
    the epoch and its id. A data set's `__getitems__` reads the whole batch, or if it draws, one
    item at a time. Give the loader workers if a second thread reads it.

    Args:
        dataset: A data set that has a length, or a `Mixture`.
        batch_size: The samples in one batch on one rank.
        seed: An integer, which is the same on every rank.
        global_batch_size: The samples in one optimiser step. It is a multiple of
            `batch_size * num_replicas`, and by default just that.
        shuffle: Whether each epoch has a random order.
        drop_last: Whether to skip what is left of an epoch after its last whole step. By default
            that step is filled from the start of the epoch's order. With no shuffling, it must be
            given if anything is left. True also gives torch and NumPy only 32 bits of a seed.
        weights: A number for each item. Each sample is then drawn in proportion to those, with
            replacement, as by `WeightedRandomSampler`. An epoch is as long as without them.
        lengths: A number for each item. Items of like length then share a step, which saves
            padding. The order is sorted within each 50 steps, and those steps are shuffled.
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

    def __init__(
        self,
        dataset: Dataset[Any] | Sized,
        batch_size: int,
        *,
        seed: int,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool | None = None,
        weights: Sequence[float] | Tensor | None = None,
        lengths: Sequence[float] | Tensor | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        per_sample_collate: bool | Mapping[str, Any] = True,
        **options: Any,
    ) -> None:
        length = length_of(FUNCTION, "dataset", dataset)
        refuse_samplers(FUNCTION, options)
        check_flag(FUNCTION, "shuffle", shuffle)
        if drop_last is not None:
            check_flag(FUNCTION, "drop_last", drop_last)
        if global_batch_size is not None:
            global_batch_size = as_positive(FUNCTION, "global_batch_size", global_batch_size)
        run = as_signed(FUNCTION, "seed", seed), length, global_batch_size, shuffle, drop_last
        tables = _tables(dataset, shuffle, weights, lengths)
        order = Order(*run, batch_size, num_replicas, rank, tables)
        order.schedule()  # which checks the sizes
        super().__init__(dataset, order, per_sample_collate, drop_last=bool(drop_last), **options)

    @functools.cached_property
    def _history(self) -> LoopHistory:
        return LoopHistory()

    @property
    def global_batch_size(self) -> int:
        return self.sampler.schedule().global_batch_size

    @property
    def batches_per_step(self) -> int:
        """How many batches this rank accumulates. Divide a batch's mean loss by it."""
        return self.sampler.schedule().batches_per_step

    @property
    def steps_per_epoch(self) -> int:
        return self.sampler.total_size // self.global_batch_size

    def __iter__(self) -> Iterator[tuple[Any, Samples]]:  # type: ignore[override]
        extend_reach()  # or a block that is first made inside a checkpoint would come too late
        loop = Loop(self.sampler, self._reader, self._history)
        check_lightnings_training(self, loop.position)
        link = self._accelerator_link
        yield from loop if link is None else link.training_batches(loop)

    def seek(self, step: int) -> None:
        """Makes the next batch the first of this step, counted from 0 over all epochs."""
        schedule, step = self.sampler.schedule(), as_count(f"{FUNCTION}.seek", "step", step)
        self.sampler.seek(step * schedule.global_batch_size, schedule)

    def state_dict(self) -> dict[str, int]:
        """Returns a few integers that name the next batch. They are the same on every rank."""
        order, schedule = self.sampler, self.sampler.schedule()
        position = [order.position, *order.after_peeks.values()][-1]
        step, offset = divmod(position, schedule.global_batch_size)
        fixed = {name: int(getattr(schedule, name)) for name in _FIXED}
        if schedule.digest:  # a new key would be ignored by a distributed checkpoint's load
            fixed["shuffle"] += 2 * schedule.digest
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
            if name == "shuffle" and state[name] // 2 != own[name] // 2:
                raise ValueError(
                    f"torchrand.{function}: the state is of a run with other weights, lengths or "
                    "sources than this loader's"
                )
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
