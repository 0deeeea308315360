"""AdamW's step, for one group of parameters or for several at once."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.dtypes import FLOATING
from .._arguments.errors import bad_value
from .._arguments.tensors import check_tensor
from .._record.listening import is_listening
from .._sources.keys import fold_in, key
from . import lists
from .operator import are_direct, define_update

FUNCTION = "optim.AdamW"
TRAINED = torch.bfloat16, torch.float32, torch.float64
_LARGEST = torch.finfo(torch.float32).max
_LISTS = "params", "grads", "exp_avgs", "exp_avg_sqs"
_BY_PARAMETER = *_LISTS, "steps", "places"
LONGEST_FLOAT32_COUNT = 2**24


class CountIsFull(ValueError):
    """A float32 count of steps can go no higher."""


class Step(NamedTuple):
    """The operator's arguments. A place is a parameter's index in the whole optimiser."""

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]
    places: list[int]
    seed: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool = False
    window_shapes: list[int] | None = None
    window_starts: list[int] | None = None

    def named_lists(self) -> dict[str, list[Tensor]]:
        return {name: getattr(self, name) for name in _LISTS}

    def check_numbers(self) -> None:
        """A schedule's rounding may take a rate or a decay just below 0, which torch allows."""
        for name in "lr", "eps", "weight_decay":
            if not (0 if name == "eps" else -_LARGEST) <= getattr(self, name) <= _LARGEST:
                needs = "be in float32's range" + ", from 0" * (name == "eps")
                raise bad_value(FUNCTION, name, needs, getattr(self, name))
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise bad_value(FUNCTION, "betas", "be in [0, 1)", (self.beta1, self.beta2))

    def check_lengths(self) -> None:
        lengths = [len(getattr(self, name)) for name in _BY_PARAMETER]
        if len(set(lengths)) > 1:
            raise bad_value(FUNCTION, "the lists", "have one length", lengths)

    def check_tensors(self) -> None:
        lists.check_lists(FUNCTION, self.named_lists(), TRAINED, {"grads": FLOATING})
        for step in self.steps:
            check_tensor(FUNCTION, "a step", step, TRAINED[1:])
            if not step.is_cpu or step.numel() != 1:
                raise bad_value(FUNCTION, "a step", "be one number on the CPU", step)
            if type(step) is Tensor and not 0 <= step.item() < 2**53 - 1:
                raise bad_value(FUNCTION, "a step", "be a count", step)
            is_narrow = type(step) is Tensor and step.dtype is torch.float32
            if is_narrow and step.item() >= LONGEST_FLOAT32_COUNT:
                raise CountIsFull(f"torchrand.{FUNCTION}: from 2**24 on, a step must be float64")


def _list_draws(own: Step, windows: lists.Windows) -> None:
    """The weight and its two moments each have a part of the parameter's stream."""
    parts = torch.tensor([[0, value << 60] for value in (0, 2, 3)], device="cpu")
    for i, param in enumerate(own.params):
        if param.dtype is torch.bfloat16:
            keys = fold_in(fold_in(key(own.seed, device="cpu"), own.places[i]), int(own.steps[i]))
            lists.list_draw(FUNCTION, param, keys + parts, windows[i] if windows else None)


def _run(*groups: Step) -> None:
    """The groups' numbers have been checked."""
    calls: list[Any] = []
    written: list[Tensor] = []
    for group in groups:
        windows = lists.windows_of(FUNCTION, group.params, group.window_shapes, group.window_starts)
        for pick in lists.by_device(group.params).values():
            own = group._replace(**{name: pick(getattr(group, name)) for name in _BY_PARAMETER})  # type: ignore[arg-type]
            calls.append(("adamw", (*own.named_lists().values(),), windows and pick(windows), own))
            written += *own.params, *own.exp_avgs, *own.exp_avg_sqs, *own.steps

    def check() -> list[Tensor]:
        for group in groups:
            group.check_tensors()
        return [grad for *_, own in calls for grad in own.grads]

    lists.run(FUNCTION, calls, written, check)
    for _, _, own_windows, own in calls if is_listening() else ():
        _list_draws(own, own_windows)


def _kernel(*args: Any) -> None:
    step = Step(*args)
    step.check_numbers()
    step.check_lengths()
    _run(step)


_adamw = define_update(
    "adamw_",
    "Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
    "Tensor(d!)[] steps, int[] places, int seed, float lr, float beta1, float beta2, float eps, "
    f"float weight_decay, bool maximize=False, {lists.WINDOWS}",
    _kernel,
    FUNCTION,
)


def take_steps(groups: list[Step]) -> None:
    """Checks every group's tensors before it writes any. Their numbers have been checked."""
    if are_direct(*[each for group in groups for each in group.named_lists().values()]):
        return _run(*groups)
    local = []
    for group in groups:
        group.check_tensors()
        own, shapes, starts = lists.local_parts(FUNCTION, group.named_lists())
        parts: Any = dict(zip(_LISTS, own, strict=True))
        local.append(group._replace(**parts, window_shapes=shapes, window_starts=starts))
    params = ([x for group in each for x in group.params] for each in (groups, local))
    with lists.sharded_writes(*params):
        if are_direct(*[each for group in local for each in group.named_lists().values()]):
            return _run(*local)
        for group in local:
            _adamw(*group)
