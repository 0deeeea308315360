"""What both loaders share: torch's options, the workers, and being prepared by Accelerate."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch.utils.data

from .._arguments.errors import bad_type
from ._accelerate import AcceleratorLink, preparing_accelerator
from ._ranks import RankedSampler
from ._reader import Reader

# torch's options that would undo the order, each with the only value that it may have.
_RULED_OUT = {"sampler": None, "batch_sampler": None, "generator": None, "in_order": True}
_ORDER_IS_FIXED = (
    "be left out, since this loader decides the order. (Lightning's overfit_batches and predict "
    "pass one. Use a smaller data set for the first, and torch's loader for the second.)"
)


def refuse_samplers(function: str, options: dict[str, Any]) -> None:
    for name, allowed in _RULED_OUT.items():
        if (value := options.pop(name, allowed)) is not allowed:
            raise ValueError(f"torchrand.{function}: {name} must {_ORDER_IS_FIXED} Got {value}")


class BaseLoader(torch.utils.data.DataLoader[Any]):
    sampler: RankedSampler
    _accelerator_link: AcceleratorLink | None = None

    def __init__(
        self,
        dataset: Any,
        sampler: RankedSampler,
        per_sample_collate: bool | Mapping[str, Any],
        **options: Any,
    ) -> None:
        if not isinstance(per_sample_collate, bool | Mapping):
            needs = "a bool or a dict"
            raise bad_type(sampler.function, "per_sample_collate", needs, per_sample_collate)
        super().__init__(dataset, sampler.batch_size, sampler=sampler, **options)
        self.per_sample_collate = per_sample_collate
        self.seed = sampler.seed  # which Lightning must find, to get as far as the error above

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader(self)

    def __getstate__(self) -> dict[str, Any]:
        unpickled = "_reader", "_history", "_accelerator_link"
        return {name: value for name, value in vars(self).items() if name not in unpickled}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Keeps Accelerate's `prepare` from wrapping the loader, and sharding it again."""
        self._accelerator_link = preparing_accelerator(self.sampler) or self._accelerator_link
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass
