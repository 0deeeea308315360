"""Checks what Accelerate and Lightning are doing with a loader, which neither tells it.

They are known by their frames on the stack, so that nothing here imports them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from .._arguments.errors import bad_value
from .._torch import frames
from ._loop import Loop
from ._order import FUNCTION
from ._ranks import RankedSampler
from ._samples import Samples

_CALLBACK = "Give the Trainer a torchrand.integrations.lightning.InvariantCallback"
_SHARDING = {"FSDPStrategy", "ModelParallelStrategy"}  # whose every forward is a collective call


class Accelerated:
    """What a loader does once an Accelerator has prepared it."""

    def __init__(self, accelerator: Any, places: bool) -> None:
        self.accelerator, self.places = accelerator, places

    def placed(self, batch: Any) -> Any:
        if not self.places:
            return batch
        send = sys.modules["accelerate.utils"].send_to_device
        return send(batch, self.accelerator.device, self.accelerator.non_blocking)

    def follow(self, loop: Loop) -> Iterator[tuple[Any, Samples]]:
        """Keeps the count of batches that `accumulate` uses in line with the loop."""
        accelerator, schedule = self.accelerator, loop.schedule
        count = schedule.global_batch_size // schedule.stride
        if loop.order.is_sought and count > 1:  # its stored count may be of another batch size
            accelerator.step = loop.position // schedule.stride % count
        for batch, samples in loop:
            before = accelerator.step
            yield self.placed(batch), samples
            given = accelerator.gradient_accumulation_steps
            if accelerator.step != before and count not in (1, given):
                name = "the Accelerator's gradient_accumulation_steps"
                raise bad_value(FUNCTION, name, f"be the loader's batches_per_step, {count}", given)


def preparing_accelerator(order: RankedSampler) -> Accelerated | None:
    """Checks the Accelerator that is preparing the loader, if one is."""
    callers = (each for each in frames.outwards() if each.f_code.co_name == "prepare_data_loader")
    frame = next(callers, None)
    if frame is None or frames.module_of(frame) != "accelerate.accelerator":
        return None
    accelerator, places = frame.f_locals["self"], frame.f_locals["device_placement"]
    if accelerator.split_batches:
        needs = "be False, since the loader's batch_size is one rank's"
        raise bad_value(order.function, "the Accelerator's split_batches", needs, True)
    sharing = getattr(accelerator.parallelism_config, "non_data_parallel_size", 1)
    if sharing > 1 and order.ranks == (None, None):
        needs = f"be given, with rank, since {sharing} of the Accelerator's ranks share each batch"
        raise bad_value(order.function, "num_replicas", needs, None)
    return Accelerated(accelerator, accelerator.device_placement if places is None else places)


def _lightnings_loop(name: str) -> Any:
    """Lightning's loop from the module of this name, if that is asking for a batch."""
    is_fetching = False
    for frame in frames.outwards():
        module = frames.module_of(frame)
        if module.startswith(("lightning.pytorch.", "pytorch_lightning.")):
            if module.endswith("_loop"):
                return frame.f_locals["self"] if is_fetching and module.endswith(name) else None
            is_fetching |= module.endswith(".fetchers")
    return None


def _check_ranks(trainer: Any, order: RankedSampler) -> None:
    sharing = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    if order.ranks == (None, None) and sharing != order.num_replicas:
        fault = f"Lightning shares the data among other ranks than all {order.num_replicas}"
        raise RuntimeError(f"torchrand.{order.function}: {fault}. {_CALLBACK}")


def _update_by_float(results: Any, key: str, value: object, batch_size: int) -> None:
    """Lightning averages the ranks' counts of samples, which as integers it would round down."""
    type(results).update_metrics(results, key, value, float(batch_size))


def check_lightnings_evaluation(loader: Any) -> None:
    """Refuses a loop that would repeat or miss items, or in which a rank would wait for ever.

    It also keeps the means that are logged right, for ranks that have unequal numbers of items.
    """
    if (loop := _lightnings_loop(".evaluation_loop")) is None:
        return
    _check_ranks(loop.trainer, loader.sampler)
    loop._results.update_metrics = functools.partial(_update_by_float, loop._results)
    strategy, schedule = loop.trainer.strategy, loader.sampler.schedule()
    names = {kind.__name__ for kind in type(strategy).__mro__}
    is_sharded = names & _SHARDING or getattr(strategy, "zero_stage_3", False)
    if is_sharded and schedule.ranks_in_last_round:
        raise RuntimeError(
            f"torchrand.{loader.sampler.function}: only {schedule.ranks_in_last_round} of "
            f"{schedule.num_replicas} ranks would have a last batch, and under "
            f"{type(strategy).__name__} they would wait for the others. Choose a batch_size for "
            "which the last items are none, or at least one for each rank"
        )


def _has_other_run(trainer: Any, own: dict[str, int]) -> bool:
    """Lightning leaves a loader's state unloaded if the checkpoint is from an epoch's end."""
    places = {"step": 0, "offset": 0}
    states = getattr(trainer.fit_loop, "_combined_loader_states_to_load", [])
    return any(state.keys() == own.keys() and state | places != own | places for state in states)


def check_lightnings_training(loader: Any, position: int) -> None:
    """Refuses a loop from this position whose steps would not be the loader's."""
    if (loop := _lightnings_loop(".training_epoch_loop")) is None:
        return
    trainer, order, count = loop.trainer, loader.sampler, loader.batches_per_step
    given, schedule = trainer.accumulate_grad_batches, order.schedule()
    _check_ranks(trainer, order)
    if count > 1 and given != count and trainer.lightning_module.automatic_optimization:
        fault = f"a step has {count} batches, but Lightning's accumulate_grad_batches is {given}"
    elif trainer.train_dataloader is loader and (
        position % schedule.global_batch_size
        or position % schedule.epoch_size != (loop.batch_idx + 1) * schedule.stride
    ):
        fault = "Lightning is resuming inside a step, or at another batch than the loader is"
    elif trainer.train_dataloader is loader and _has_other_run(trainer, loader.state_dict()):
        fault = "Lightning has not loaded the checkpoint's state, which is of another run"
    else:
        return
    raise RuntimeError(f"torchrand.{FUNCTION}: {fault}. {_CALLBACK}")
