"""AdamW with a kernel of its own, which rounds bfloat16 stochastically."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_number, check_flag
from .._arguments.tensors import check_tensor
from .._elementwise.dtensor import is_dtensor
from .._sources.keys import as_signed
from .._torch import frames
from .._updates.adamw import FUNCTION, LONGEST_FLOAT32_COUNT, TRAINED, CountIsFull, Step, take_steps
from .._updates.operator import uncompiled

Group = dict[str, Any]

# torch.distributed.checkpoint refuses a checkpoint that lacks any key of ours, and torch's AdamW
# has no seed. So a stored group has its seed in this setting, which loading always sets to True.
_CARRIER, _PREFIX = "decoupled_weight_decay", "torchrand seed "


class _SeedKey(str):
    """A group's key "seed", which torch's loader of flattened states takes for the carrier.

    That loader formats each of a group's keys, and fails if the state has no such entry.
    """

    def __format__(self, form: str) -> str:
        caller = frames.module_of(next(itertools.islice(frames.outwards(), 1, None)))
        return (
            _CARRIER if caller.startswith("torch.distributed.checkpoint") else format("seed", form)
        )

    def __reduce__(self) -> tuple[object, ...]:
        return str, ("seed",)


def _set_seed(group: Group, seed: object) -> None:
    group.pop("seed", None)
    group[_SeedKey("seed")] = seed


def _stored_seed(group: Group, default: object) -> object:
    """0.3.0 stored it under "seed", and torch stores none."""
    for value in group.get(_CARRIER), group.get("seed"):
        if isinstance(value, str) and value.startswith(_PREFIX):
            return int(value.removeprefix(_PREFIX))
    is_torchs = group.get("seed", True) is True  # which is the carrier's value, if it was flattened
    return default if is_torchs else group["seed"]


def _as_count(step: Tensor | float) -> Tensor:
    """A copy on the CPU. It is a float32, as in torch, for as long as that can count."""
    count = float(step)
    dtype = torch.float32 if count < LONGEST_FLOAT32_COUNT else torch.float64
    return torch.tensor(count, dtype=dtype, device="cpu")


def _number(name: str, value: object) -> float:
    is_single = isinstance(value, Tensor) and value.numel() == 1
    return as_number(FUNCTION, name, value.item() if is_single else value)  # type: ignore[attr-defined]


def _checked_settings(group: Group) -> Step:
    """A group's checked settings, with no parameters yet."""
    for name in "amsgrad", "differentiable":
        if group.get(name):
            raise bad_value(FUNCTION, name, "be False", group[name])
    if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
        raise bad_type(FUNCTION, "betas", "two numbers", group["betas"])
    check_flag(FUNCTION, "maximize", group["maximize"])
    beta1, beta2 = (_number("betas", beta) for beta in group["betas"])
    lr, eps, decay = (_number(name, group[name]) for name in ("lr", "eps", "weight_decay"))
    seed, maximize = as_signed(FUNCTION, "seed", group["seed"]), bool(group["maximize"])
    step = Step([], [], [], [], [], [], seed, lr, beta1, beta2, eps, decay, maximize)
    step.check_numbers()
    return step


def _check_new(group: Group) -> None:
    """Only a schedule may take a setting below 0."""
    step = _checked_settings(group)
    for name in "lr", "weight_decay":
        if getattr(step, name) < 0:
            raise bad_value(FUNCTION, name, "not be negative", getattr(step, name))


class AdamW(torch.optim.AdamW):
    """torch's AdamW, in which a bfloat16 parameter has bfloat16 moments and no float32 copy.

    Each step is computed in float32, and the weight and both moments are rounded stochastically, so
    that updates far below bfloat16's spacing still add up. The coins come from `seed`, the
    parameter's place in the optimiser, its step and the element's index. So replicas stay equal,
    shards equal one device, and a resumed run equals the unbroken one. float32 and float64
    parameters take the ordinary step. A `state_dict` loads into torch's AdamW, and torch's here.

    Args:
        params: The parameters, or dicts that define their groups.
        lr: The learning rate. A tensor on a GPU is waited for at each step.
        betas: How much of the gradient's running mean, and of its square's, each step keeps.
        eps: What is added to the denominator.
        weight_decay: The share of a weight that a step removes, over the learning rate.
        amsgrad: It must be False, like `capturable` and `differentiable`.
        maximize: Whether to climb the gradient.
        foreach: It changes nothing, and nor does `fused`: a step is always one pass over all.
        capturable: See `amsgrad`.
        differentiable: See `amsgrad`.
        fused: See `foreach`.
        seed: An integer, which is the same on every rank, and differs between the optimisers of
            one model. It is saved with each group.

    Example:
        >>> weight = torch.ones(10_000, dtype=torch.bfloat16, requires_grad=True)
        >>> weight.grad = torch.ones_like(weight)
        >>> tr.optim.AdamW([weight], lr=1e-3, weight_decay=0).step()
        >>> round(weight.double().mean().item(), 4)
        0.999
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int = 0,
    ) -> None:
        if capturable:
            raise bad_value(FUNCTION, "capturable", "be False", capturable)
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        settings |= {"maximize": maximize, "seed": as_signed(FUNCTION, "seed", seed)}
        # With torch's other settings, so that its AdamW can load these groups.
        settings |= {"amsgrad": amsgrad, "capturable": False, "differentiable": differentiable}
        settings |= {"foreach": None, "fused": None, _CARRIER: True}
        _check_new(settings)
        torch.optim.Optimizer.__init__(self, params, settings)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            _check_new(param_group)
            _set_seed(param_group, param_group["seed"])
            for param in param_group["params"]:
                if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                    check_tensor(FUNCTION, "a parameter", param, TRAINED)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, which has exactly the keys of torch's AdamW's."""
        state = super().state_dict()
        for group in state["param_groups"]:
            group[_CARRIER] = f"{_PREFIX}{as_signed(FUNCTION, 'seed', group.pop('seed'))}"
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this. It finds each seed, and copies the counts to the CPU."""
        defaults = state.get("defaults") or self.defaults
        for group in state["param_groups"]:
            _set_seed(group, _stored_seed(group, defaults["seed"]))
            group.update(capturable=False, fused=None)
            _checked_settings({"maximize": False, **group})
        super().__setstate__(state)
        self._copy_counts()

    def _copy_counts(self) -> None:
        for own in self.state.values():
            if "step" in own:
                own["step"] = _as_count(own["step"])

    def _prepare(self, group: Group, first_place: int, new: list[Tensor]) -> Step:
        """The parameters whose states it has to make go into `new`."""
        step = _checked_settings(group)
        for place, param in enumerate(group["params"], first_place):
            if (grad := param.grad) is None:
                continue
            if not (state := self.state.get(param)):
                check_tensor(FUNCTION, "a parameter", param, TRAINED)
                new.append(param)
                state = self.state[param] = {
                    "step": _as_count(0),
                    "exp_avg": torch.zeros_like(param),
                    "exp_avg_sq": torch.zeros_like(param),
                }
            elif not state["step"].is_cpu:  # a trainer has moved the whole state
                state["step"] = _as_count(state["step"])
            if type(grad) is not Tensor and is_dtensor(grad) and is_dtensor(param):
                grad = grad.redistribute(param.device_mesh, param.placements)  # it may be partial
            step.params.append(param)
            step.grads.append(grad)
            step.exp_avgs.append(state["exp_avg"])
            step.exp_avg_sqs.append(state["exp_avg_sq"])
            step.steps.append(state["step"])
            step.places.append(place)
        return step

    def _try_step(self, new: list[Tensor]) -> None:
        steps, place = [], 0
        for group in self.param_groups:
            steps.append(self._prepare(group, place, new))
            place += len(group["params"])
        take_steps([step for step in steps if step.params])

    def _step(self) -> None:
        """New states are in place before the write, so that an interrupt cannot lose them."""
        new: list[Tensor] = []
        try:
            try:
                self._try_step(new)
            except CountIsFull:
                self._copy_counts()
                self._try_step(new)
        except BaseException:
            for param in new:
                if param in self.state and self.state[param]["step"] == 0:
                    del self.state[param]
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a step, after calling any closure, whose loss it returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            uncompiled(self._step)()
        return loss
