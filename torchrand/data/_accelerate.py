"""Follows an Accelerator that has prepared a loader. Accelerate is found on the call stack."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from .._arguments.errors import bad_value
from .._torch import frames
from ._eval_schedule import EvalSchedule
from ._loop import Loop
from ._order import FUNCTION
from ._ranks import RankedSampler
from ._samples import Samples


class _Progress:
    """What `gather_for_metrics` reads of a running loader, so as to drop the fillers' results."""

    def __init__(self, remainder: int) -> None:
        self.remainder, self.is_last, self.loop_gathers = remainder, False, False

    @property
    def end_of_dataloader(self) -> bool:
        """Only `gather_for_metrics` asks this, so being asked shows that the loop gathers."""
        self.loop_gathers = True
        return self.is_last


class AcceleratorLink:
    """What a loader does once an Accelerator has prepared it."""

    def __init__(self, accelerator: Any, moves_batches: bool) -> None:
        self.accelerator, self.moves_batches = accelerator, moves_batches

    def to_device(self, batch: Any) -> Any:
        if not self.moves_batches:
            return batch
        send = sys.modules["accelerate.utils"].send_to_device
        return send(batch, self.accelerator.device, self.accelerator.non_blocking)

    def training_batches(self, loop: Loop) -> Iterator[tuple[Any, Samples]]:
        """Keeps the count of batches that `accumulate` uses in line with the loop."""
        accelerator, schedule = self.accelerator, loop.schedule
        count = schedule.batches_per_step
        if loop.order.is_after_seek and count > 1:  # its stored count may be of another batch size
            accelerator.step = loop.position // schedule.stride % count
        for batch, samples in loop:
            before = accelerator.step
            yield self.to_device(batch), samples
            given = accelerator.gradient_accumulation_steps
            if accelerator.step != before and count not in (1, given):
                name = "the Accelerator's gradient_accumulation_steps"
                raise bad_value(FUNCTION, name, f"be the loader's batches_per_step, {count}", given)

    def evaluation_batches(
        self, loop: Iterator[tuple[Any, Samples]], schedule: EvalSchedule, always_gathers: bool
    ) -> Iterator[tuple[Any, Samples]]:
        """A loop that gathers each batch's results gets a filler where a rank has no last item."""
        state, progress = self.accelerator.gradient_state, _Progress(schedule.ranks_in_last_round)
        if schedule.length < schedule.num_replicas and not always_gathers:
            needs = "have an item for each rank of the Accelerator"
            raise bad_value("data.EvalLoader", "dataset", needs, schedule.length)
        state._add_dataloader(progress)
        try:
            for batch, samples in loop:
                progress.is_last = samples.ends_step
                is_gathered = always_gathers or progress.loop_gathers
                if is_gathered or not schedule.is_filler(samples.ends_step):
                    yield self.to_device(batch), samples
        finally:
            state._remove_dataloader(progress)


def preparing_accelerator(order: RankedSampler) -> AcceleratorLink | None:
    """Checks the Accelerator that is preparing the loader, if one is."""
    callers = (each for each in frames.outwards() if each.f_code.co_name == "prepare_data_loader")
    frame = next(callers, None)
    if frame is None or frames.module_of(frame) != "accelerate.accelerator":
        return None
    accelerator, moves_batches = frame.f_locals["self"], frame.f_locals["device_placement"]
    if accelerator.split_batches:
        needs = "be False, since the loader's batch_size is one rank's"
        raise bad_value(order.function, "the Accelerator's split_batches", needs, True)
    sharing = getattr(accelerator.parallelism_config, "non_data_parallel_size", 1)
    if sharing > 1 and order.ranks == (None, None):
        needs = f"be given, with rank, since {sharing} of the Accelerator's ranks share each batch"
        raise bad_value(order.function, "num_replicas", needs, None)
    return AcceleratorLink(
        accelerator, accelerator.device_placement if moves_batches is None else moves_batches
    )
