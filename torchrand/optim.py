"""Optimisers that train in bfloat16 with no float32 copy, by rounding stochastically."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ._arguments.errors import bad_type, bad_value
from ._arguments.numbers import as_number, check_flag
from ._arguments.tensors import check_tensor
from ._elementwise.dtensor import is_dtensor
from ._sources.keys import as_signed
from ._updates.adamw import FUNCTION, TRAINED, Step, take_steps

__all__ = ["AdamW"]

Group = dict[str, Any]


def _number(name: str, value: object) -> float:
    is_single = isinstance(value, Tensor) and value.numel() == 1
    return as_number(FUNCTION, name, value.item() if is_single else value)  # type: ignore[attr-defined]


def _empty_step(group: Group) -> Step:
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
        maximize: Whether to climb the gradient.
        seed: An integer, which is the same on every rank. It is saved with each group.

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
        *,
        maximize: bool = False,
        seed: int = 0,
    ) -> None:
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        settings |= {"maximize": maximize, "seed": as_signed(FUNCTION, "seed", seed)}
        _empty_step(settings)
        # With torch's other settings, so that its AdamW can load these groups.
        settings |= dict.fromkeys(["amsgrad", "capturable", "differentiable"], False)
        settings |= {"foreach": None, "fused": None, "decoupled_weight_decay": True}
        torch.optim.Optimizer.__init__(self, params, settings)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            _empty_step(param_group)
            for param in param_group["params"]:
                if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                    check_tensor(FUNCTION, "a parameter", param, TRAINED)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading a state_dict ends here. torch's has no seed, and may have its steps on a GPU."""
        defaults = state.get("defaults") or self.defaults
        for group in state["param_groups"]:
            group.setdefault("seed", defaults["seed"])
            group.update(capturable=False, fused=None)
            _empty_step({"maximize": False, **group})
        super().__setstate__(state)
        for own in self.state.values():
            if "step" in own:  # a copy, since torch leaves it shared with the state_dict
                own["step"] = own["step"].to("cpu", torch.float32, copy=True)

    def _prepare(self, group: Group, first_place: int, new: dict[Tensor, Group]) -> Step:
        """The states that it has to make go into `new`."""
        step = _empty_step(group)
        for place, param in enumerate(group["params"], first_place):
            if (grad := param.grad) is None:
                continue
            if not (state := self.state.get(param)):
                check_tensor(FUNCTION, "a parameter", param, TRAINED)
                state = new[param] = {
                    "step": torch.zeros((), dtype=torch.float32, device="cpu"),
                    "exp_avg": torch.zeros_like(param),
                    "exp_avg_sq": torch.zeros_like(param),
                }
            if type(grad) is not Tensor and is_dtensor(grad) and is_dtensor(param):
                grad = grad.redistribute(param.device_mesh, param.placements)  # it may be partial
            step.params.append(param)
            step.grads.append(grad)
            step.exp_avgs.append(state["exp_avg"])
            step.exp_avg_sqs.append(state["exp_avg_sq"])
            step.steps.append(state["step"])
            step.places.append(place)
        return step

    def _step(self) -> None:
        steps, place = [], 0
        new: dict[Tensor, Group] = {}
        for group in self.param_groups:
            steps.append(self._prepare(group, place, new))
            place += len(group["params"])
        take_steps([step for step in steps if step.params])
        self.state.update(new)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a step, after calling any closure, whose loss it returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            if torch.compiler.is_dynamo_compiling():
                torch.compiler.disable(self._step)()  # compiled, it would copy every tensor
            else:
                self._step()
        return loss
