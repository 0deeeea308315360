"""What the samplers of both loaders share."""

from __future__ import annotations

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from .._arguments.errors import bad_value
from .._arguments.numbers import as_count
from ._datasets import as_positive


class RankedSampler(DistributedSampler[int]):
    """It is a DistributedSampler so that trainers do not shard it again.

    The ranks are looked up when they are needed, since a trainer may start them after this is made.
    """

    function: str  # the loader's name, for errors

    def __init__(self, batch_size: int, num_replicas: int | None, rank: int | None) -> None:
        self.batch_size = as_positive(self.function, "batch_size", batch_size)
        self.ranks = (
            None
            if num_replicas is None
            else as_positive(self.function, "num_replicas", num_replicas),
            None if rank is None else as_count(self.function, "rank", rank),
        )

    def _find_ranks(self) -> tuple[int, int]:
        has_group = dist.is_available() and dist.is_initialized()
        replicas, rank = self.ranks
        if replicas is None:
            replicas = dist.get_world_size() if has_group else 1
        if rank is None and replicas > 1 and not has_group:
            raise bad_value(self.function, "rank", "be given when there is no process group", None)
        if rank is None:
            rank = dist.get_rank() if replicas > 1 else 0
        if not 0 <= rank < replicas:
            raise bad_value(
                self.function, "rank", f"be below num_replicas, which is {replicas}", rank
            )
        return replicas, rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._find_ranks()[0]

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._find_ranks()[1]
