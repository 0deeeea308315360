"""The loader for validation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import Dataset

from .._arguments.errors import bad_type, bad_value
from .._convert.override import extend_reach
from .._sources.keys import as_signed
from ._base import BaseLoader, refuse_samplers
from ._datasets import length_of
from ._eval_schedule import EvalSchedule
from ._lightning import check_lightnings_evaluation
from ._mixture import Mixture
from ._ranks import RankedSampler
from ._samples import Samples, samples_at

_FUNCTION = "data.EvalLoader"


class EvalOrder(RankedSampler):
    function = _FUNCTION

    def __init__(
        self, seed: int, length: int, batch_size: int, num_replicas: int | None, rank: int | None
    ) -> None:
        super().__init__(batch_size, num_replicas, rank)
        self.seed, self.length = seed, length
        self.epoch, self.shuffle, self.drop_last = 0, False, False  # as a DistributedSampler has

    def schedule(self, has_equal_batches: bool = False) -> EvalSchedule:
        ranks = self._find_ranks()
        return EvalSchedule(self.seed, self.length, self.batch_size, *ranks, has_equal_batches)

    def __iter__(self) -> Iterator[int]:
        schedule = self.schedule()
        for position in range(schedule.rounds):
            yield from schedule.samples(position)[0]

    def __len__(self) -> int:
        schedule = self.schedule()
        short = range(schedule.rounds)[-2:]  # the only rounds that may be
        return short.start * self.batch_size + sum(len(schedule.samples(at)[0]) for at in short)


class EvalLoader(BaseLoader):
    """A loader that gives every item once, in order, with the same draws in every loop.

    A loop gives `(batch, samples)`. An item's augmentation, its collation and the draws in
    `with samples:` depend only on the seed and its index. So a loss that draws is the same for any
    batch size and ranks, and in every validation. The loader has no state.

    The ranks take batches in turn, and share the last items evenly. A last batch may be short, and
    a rank may have one batch fewer. So add up each rank's results, and reduce them after the loop.
    Once Accelerate has prepared it, `gather_for_metrics` works inside the loop too.

    Args:
        dataset: A data set that has a length.
        batch_size: The samples in one batch on one rank.
        seed: An integer, which is the same on every rank.
        rank: As for `DataLoader`.
        num_replicas: As for `DataLoader`.
        per_sample_collate: As for `DataLoader`.
        **options: Those of `torch.utils.data.DataLoader` that do not decide the order.

    Example:
        >>> def noise(batch_size):
        ...     for batch, samples in tr.data.EvalLoader(range(5), batch_size, seed=0):
        ...         with samples:
        ...             found = torch.rand(len(batch))
        ...         yield from found.tolist()
        >>> [*noise(2)] == [*noise(5)]
        True
    """

    sampler: EvalOrder
    _always_gathers = False

    def __init__(
        self,
        dataset: Dataset[Any] | Sized,
        batch_size: int,
        *,
        seed: int,
        rank: int | None = None,
        num_replicas: int | None = None,
        per_sample_collate: bool | Mapping[str, Any] = True,
        **options: Any,
    ) -> None:
        length = length_of(_FUNCTION, "dataset", dataset)
        if isinstance(dataset, Mixture):
            raise bad_type(_FUNCTION, "dataset", "a plain data set, such as a source", dataset)
        refuse_samplers(_FUNCTION, options)
        for name in "shuffle", "drop_last":
            if value := options.pop(name, False):
                raise bad_value(_FUNCTION, name, "be False, to give every item in order", value)
        order = EvalOrder(
            as_signed(_FUNCTION, "seed", seed), length, batch_size, num_replicas, rank
        )
        order.schedule()  # which checks the ranks
        super().__init__(dataset, order, per_sample_collate, **options)

    def _schedule(self) -> EvalSchedule:
        return self.sampler.schedule(has_equal_batches=self._accelerator_link is not None)

    def __len__(self) -> int:
        return self._schedule().rounds

    def __iter__(self) -> Iterator[tuple[Any, Samples]]:  # type: ignore[override]
        extend_reach()
        check_lightnings_evaluation(self)
        loop = self._batches(schedule := self._schedule())
        if self._accelerator_link is not None:
            loop = self._accelerator_link.evaluation_batches(loop, schedule, self._always_gathers)
        yield from loop

    def _batches(self, schedule: EvalSchedule) -> Iterator[tuple[Any, Samples]]:
        stream = None
        for position in range(schedule.rounds):
            if stream is None or not self._reader.is_open(stream):
                stream = self._reader.open(schedule, range(position, schedule.rounds))
            batch, indices, ids = next(stream)
            yield batch, samples_at(schedule, position, indices, ids)
