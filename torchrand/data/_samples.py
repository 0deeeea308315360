"""What travels with a batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._per_sample.block import Block, new_block
from .._sources.draw_count import Tally
from ._eval_schedule import AnySchedule
from ._keys import STEPS, as_id_tensor


class Samples:
    """The samples of one batch from a loader. `with samples:` is their `per_sample` block.

    Entering it again goes on counting its draws, so a second forward gets fresh masks. It is no
    collection or dataclass, so pinning and a trainer's move to the device leave it alone.

    Args:
        indices: Their indices in the data set.
        epoch: The epoch, from 0.
        step: The optimiser's step, from 0, counted over all epochs.
        ends_step: Whether this is the step's last batch on this rank.
        key: The step's key.
        ids: What `per_sample` gets. They are the indices, except that an item that comes twice in
            an epoch has two ids. With weights or a mixture, any sample's id may differ so.

    Example:
        >>> loader = tr.data.DataLoader(range(8), 2, seed=0, global_batch_size=4, shuffle=False)
        >>> [samples for _, samples in loader][3]
        Samples(indices=[6, 7], epoch=0, step=1, ends_step=True)
    """

    def __init__(
        self,
        indices: list[int],
        epoch: int,
        step: int,
        ends_step: bool,
        key: Tensor,
        ids: list[int] | None = None,
    ) -> None:
        self.indices, self.epoch, self.step, self.ends_step = indices, epoch, step, ends_step
        self.key, self.ids = key, list(indices) if ids is None else ids
        self._id_tensor = as_id_tensor(self.ids)
        self._tally = Tally()
        self._on_first_use: Callable[[], None] | None = None

    def block(self, **options: Any) -> contextlib.AbstractContextManager[None]:
        """Makes their block with the options of `per_sample`: `with samples.block(dim=1):`.

        All the blocks of one batch count their draws together.
        """
        if self._on_first_use is not None:
            self._on_first_use()
            self._on_first_use = None
        return new_block("data.Samples.block", self.key, self._id_tensor, self._tally, **options)

    @functools.cached_property
    def _block(self) -> Block:
        return self.block()  # type: ignore[return-value]

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._block.__exit__(kind, error, traceback)
        except KeyboardInterrupt:
            self._block.forget()
            raise

    def __reduce__(self) -> tuple[object, ...]:
        return Samples, (self.indices, self.epoch, self.step, self.ends_step, self.key, self.ids)

    def __repr__(self) -> str:
        names = "indices", "epoch", "step", "ends_step"
        return f"Samples({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


def samples_at(
    schedule: AnySchedule,
    position: int,
    indices: list[int],
    ids: list[int],
    on_first_use: Callable[[], None] | None = None,
) -> Samples:
    samples = Samples(indices, *schedule.place(position), schedule.key(STEPS, position), ids)
    samples._on_first_use = on_first_use
    return samples
