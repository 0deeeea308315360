"""What travels with a batch."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor

from .._per_sample.block import per_sample


class Samples:
    """The samples of one batch from `DataLoader`. `with samples:` is their `per_sample` block.

    It is no collection or dataclass, so pinning and a trainer's move to the device leave it alone.

    Args:
        indices: Their indices in the data set.
        epoch: The epoch, from 0.
        step: The optimiser's step, from 0, counted over all epochs.
        ends_step: Whether this is the step's last batch on this rank.
        key: The step's key. For another batch axis, use `per_sample(key, indices, dim=dim)`.

    Example:
        >>> loader = tr.data.DataLoader(range(8), 2, seed=0, global_batch_size=4, shuffle=False)
        >>> [samples for _, samples in loader][3]
        Samples(indices=[6, 7], epoch=0, step=1, ends_step=True)
    """

    def __init__(
        self, indices: list[int], epoch: int, step: int, ends_step: bool, key: Tensor
    ) -> None:
        self.indices, self.epoch, self.step, self.ends_step = indices, epoch, step, ends_step
        self.key = key

    @functools.cached_property
    def _block(self) -> contextlib.AbstractContextManager[None]:
        return per_sample(self.key, torch.tensor(self.indices, dtype=torch.int64, device="cpu"))

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *outcome: object) -> None:
        self._block.__exit__(*outcome)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[object, ...]:
        return Samples, (self.indices, self.epoch, self.step, self.ends_step, self.key)

    def __repr__(self) -> str:
        names = "indices", "epoch", "step", "ends_step"
        return f"Samples({', '.join(f'{name}={getattr(self, name)}' for name in names)})"
