"""Checks what Lightning is doing with a loader. Lightning is found on the call stack."""

from __future__ import annotations

import functools
from typing import Any

from .._torch import frames
from ._order import FUNCTION
from ._ranks import RankedSampler

_CALLBACK = "Give the Trainer a torchrand.integrations.lightning.InvariantCallback"
_SHARDING = {"FSDPStrategy", "ModelParallelStrategy"}  # whose every forward is a collective call


def _calling_lightning_loop(name: str) -> Any:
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


def _update_metrics(results: Any, is_uneven: bool, key: str, value: object, size: int) -> None:
    """Lightning averages the ranks' counts of samples, which as integers it would round down."""
    meta = results[key].meta
    if is_uneven and meta.on_step and meta.sync.should:
        raise RuntimeError(
            f"torchrand.data.EvalLoader: {meta.name} is logged with on_step=True and "
            "sync_dist=True, but some ranks have one batch fewer. Log it only for the epoch"
        )
    type(results).update_metrics(results, key, value, float(size))


def check_lightnings_evaluation(loader: Any) -> None:
    """Refuses a loop that would repeat or miss items, or in which a rank would wait for ever.

    It also keeps the means that are logged right, for ranks that have unequal numbers of items.
    """
    if (loop := _calling_lightning_loop(".evaluation_loop")) is None:
        return
    _check_ranks(loop.trainer, loader.sampler)
    strategy, schedule = loop.trainer.strategy, loader.sampler.schedule()
    is_uneven, results = schedule.ranks_in_last_round > 0, loop._results
    results.update_metrics = functools.partial(_update_metrics, results, is_uneven)
    names = {kind.__name__ for kind in type(strategy).__mro__}
    is_sharded = names & _SHARDING or getattr(strategy, "zero_stage_3", False)
    if is_sharded and is_uneven:
        raise RuntimeError(
            f"torchrand.{loader.sampler.function}: only {schedule.ranks_in_last_round} of "
            f"{schedule.num_replicas} ranks would have a last batch, and under "
            f"{type(strategy).__name__} they would wait for the others. Choose a batch_size for "
            "which the last items are none, or at least one for each rank"
        )


def _settings(state: dict[str, int]) -> dict[str, int]:
    """A loader's state without its position."""
    return {name: value for name, value in state.items() if name not in ("step", "offset")}


def _has_unloaded_state(trainer: Any, own: dict[str, int]) -> bool:
    """Whether the checkpoint's loader had other settings than this one, which has the state `own`.

    Lightning leaves a loader's state unloaded if the checkpoint is from an epoch's end.
    """
    states = getattr(trainer.fit_loop, "_combined_loader_states_to_load", [])
    return any(each.keys() == own.keys() and _settings(each) != _settings(own) for each in states)


def check_lightnings_training(loader: Any, position: int) -> None:
    """Refuses a loop from this position whose steps would not be the loader's."""
    if (loop := _calling_lightning_loop(".training_epoch_loop")) is None:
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
    elif trainer.train_dataloader is loader and _has_unloaded_state(trainer, loader.state_dict()):
        fault = "Lightning has not loaded the checkpoint's state, which is of another run"
    else:
        return
    raise RuntimeError(f"torchrand.{FUNCTION}: {fault}. {_CALLBACK}")
