"""Checks what Accelerate and Lightning are doing with a loader, which neither tells it.

They are known by their frames on the stack, so that nothing here imports them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from .._arguments.errors import bad_value
from .._torch import frames
from ._order import FUNCTION, Order

_CALLBACK = "Give the Trainer a torchrand.integrations.lightning.InvariantCallback"


def accelerates_placement(order: Order) -> Callable[[Any], Any] | None:
    """If an Accelerator is preparing the loader, what moves a batch to its device."""
    callers = (each for each in frames.outwards() if each.f_code.co_name == "prepare_data_loader")
    frame = next(callers, None)
    if frame is None or frames.module_of(frame) != "accelerate.accelerator":
        return None
    accelerator, places = frame.f_locals["self"], frame.f_locals["device_placement"]
    if accelerator.split_batches:
        needs = "be False, since the loader's batch_size is one rank's"
        raise bad_value(FUNCTION, "the Accelerator's split_batches", needs, True)
    sharing = getattr(accelerator.parallelism_config, "non_data_parallel_size", 1)
    if sharing > 1 and order.ranks == (None, None):
        needs = f"be given, with rank, since {sharing} of the Accelerator's ranks share each batch"
        raise bad_value(FUNCTION, "num_replicas", needs, None)
    if not (accelerator.device_placement if places is None else places):
        return None
    send = sys.modules["accelerate.utils"].send_to_device
    return functools.partial(send, device=accelerator.device, non_blocking=accelerator.non_blocking)


def _lightnings_loop() -> Any:
    """Lightning's loop over an epoch's training batches, if that is asking for one."""
    is_fetching = False
    for frame in frames.outwards():
        module = frames.module_of(frame)
        if module.startswith(("lightning.pytorch.", "pytorch_lightning.")):
            if module.endswith("_loop"):
                is_training = module.endswith(".training_epoch_loop")
                return frame.f_locals["self"] if is_fetching and is_training else None
            is_fetching |= module.endswith(".fetchers")
    return None


def check_lightning(loader: Any, position: int) -> None:
    """Refuses a loop from this position whose steps would not be the loader's."""
    if (loop := _lightnings_loop()) is None:
        return
    trainer, order, count = loop.trainer, loader.sampler, loader.batches_per_step
    given, schedule = trainer.accumulate_grad_batches, order.schedule()
    ranks = trainer.distributed_sampler_kwargs or {}
    if count > 1 and given != count and trainer.lightning_module.automatic_optimization:
        fault = f"a step has {count} batches, but Lightning's accumulate_grad_batches is {given}"
    elif order.ranks == (None, None) and ranks.get("num_replicas", 1) != schedule.num_replicas:
        fault = f"Lightning shares the data among other ranks than all {schedule.num_replicas}"
    elif trainer.train_dataloader is loader and (
        position % schedule.global_batch_size
        or position % schedule.epoch_size != (loop.batch_idx + 1) * schedule.stride
    ):
        fault = "Lightning is resuming inside a step, or at another batch than the loader is"
    else:
        return
    raise RuntimeError(f"torchrand.{FUNCTION}: {fault}. {_CALLBACK}")
