"""Stochastic rounding for any optimiser that is written in torch's operators."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_count
from .._kernels import cuda
from .._sources.keys import as_signed
from .._torch import frames, optimisers
from .._updates.blend import step_seed
from ._adamw import AdamW
from ._rounding_mode import FUNCTION, RoundingMode

AnyOptimiser = TypeVar("AnyOptimiser", bound=Optimizer)
_PURPOSE = 0x3C6EF372FE94F828  # the first bits of the fraction of the root of 5
_SEED, _STEP = "stochastic_seed", "stochastic_step"  # in the first group, and so in a state_dict
# The settings, and the names of classes, that promise a kernel which does its own rounding.
_REFUSED = "fused", "differentiable", "use_triton"
_OWN_KERNELS = re.compile(r"Fused|CPU(Adam|Lion|Adagrad)|^(apex|bitsandbytes)\.")


def _narrow_params(optimiser: Optimizer) -> list[Tensor]:
    """The bfloat16 parameters, if the optimiser can be served."""
    found, kind = [], type(optimiser)
    for group in optimiser.param_groups:
        own = [param for param in group["params"] if param.dtype is torch.bfloat16]
        for name in _REFUSED if own else ():
            if group.get(name) or getattr(optimiser, name, False) is True:
                raise bad_value(FUNCTION, name, "be off, so that each rounding can be seen", True)
        found += own
    if found and _OWN_KERNELS.search(f"{kind.__module__}.{kind.__name__}"):
        raise ValueError(
            f"torchrand.{FUNCTION}: {kind.__name__} rounds inside its own kernels. Use one "
            "that is written in torch's operators"
        )
    return found


def _check_step(params: list[Tensor]) -> None:
    for param in params:
        if param.grad is not None and param.grad.layout is not torch.strided:
            raise bad_type(FUNCTION, "a bfloat16 parameter's gradient", "dense", param.grad.layout)
    if cuda.is_capturing(params[0].device):
        raise RuntimeError(f"torchrand.{FUNCTION}: a CUDA graph would repeat one step's coins")


def _glimpse(param: Any) -> tuple[int, Tensor]:
    """A parameter's address, and the bits of its first few values."""
    local = (param.to_local() if hasattr(param, "to_local") else param).detach()
    return local.data_ptr(), local[tuple(slice(4) for _ in local.shape)].clone().view(torch.int16)


def _is_priming() -> bool:
    """torch.distributed.checkpoint makes an optimiser's state by a step that changes nothing."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame in frames.outwards())


def _first_group(optimiser: Optimizer) -> dict[str, Any]:
    """One that lacks the seed and the count, as a plain optimiser's does, gets the last known."""
    group, known = optimiser.param_groups[0], vars(optimiser).setdefault("_stochastic_numbers", {})
    group.update(known | group)
    known.update({name: group[name] for name in (_SEED, _STEP)})
    return group


def _restore_wide_states(optimiser: Optimizer, stored: dict[str, Any]) -> None:
    """torch's loader casts every state to its parameter's dtype, though NAdam keeps a float32."""
    groups = stored.get("param_groups", [])
    if not (groups and groups[0].get(_STEP)):  # or else they may be a float32 run's
        return
    for saved, own in zip(groups, optimiser.param_groups, strict=True):
        for name, param in zip(saved["params"], own["params"], strict=True):
            for key, value in stored["state"].get(name, {}).items():
                loaded = optimiser.state[param].get(key)
                is_narrow = isinstance(loaded, Tensor) and loaded.dtype is torch.bfloat16
                if is_narrow and value.dtype is not torch.bfloat16:
                    optimiser.state[param][key] = value.to(loaded.device, copy=True)


def _use_float32s_epsilon(optimiser: Optimizer) -> None:
    """Adafactor's default is its parameter's precision, which in bfloat16 dwarfs most gradients."""
    for group in optimiser.param_groups if isinstance(optimiser, torch.optim.Adafactor) else ():
        if group["eps"][0] is None and any(x.dtype is torch.bfloat16 for x in group["params"]):
            group["eps"] = torch.finfo(torch.float32).eps, group["eps"][1]


def _take_step(optimiser: Any, bare: optimisers.Step, *args: Any, **kwargs: Any) -> Any:
    if not (params := _narrow_params(optimiser)):
        return bare(optimiser, *args, **kwargs)
    _check_step(params)
    _use_float32s_epsilon(optimiser)
    group = _first_group(optimiser)
    step = as_count(FUNCTION, _STEP, group[_STEP]) + 1
    mode = RoundingMode(
        step_seed(as_signed(FUNCTION, _SEED, group[_SEED]), _PURPOSE, step), optimiser
    )

    contexts = contextlib.ExitStack()

    def enter() -> None:
        contexts.enter_context(torch.compiler.set_stance("force_eager"))  # as the mode needs
        contexts.enter_context(mode)

    def outside(closure: Callable[[], Any]) -> Any:
        """The model's forward and backward are no part of the step."""
        contexts.close()
        try:
            return closure()
        finally:
            enter()

    if args and callable(args[0]):
        args = functools.partial(outside, args[0]), *args[1:]
    if callable(kwargs.get("closure")):
        kwargs["closure"] = functools.partial(outside, kwargs["closure"])
    watched = next((each for each in params if each.grad is not None), params[0])
    address, before = _glimpse(watched)
    group[_STEP] = step - _is_priming()
    _first_group(optimiser)
    with contexts:
        enter()
        loss = bare(optimiser, *args, **kwargs)
    now, after = _glimpse(watched)
    is_in_place = now == address != 0  # a lazy tensor has no address, and shows the mode no writes
    if is_in_place and not mode.has_written and not torch.equal(before, after):
        raise RuntimeError(
            f"torchrand.{FUNCTION}: {type(optimiser).__name__} has changed a bfloat16 parameter by "
            "a kernel of its own, which rounded that step to nearest. It cannot be served"
        )
    return loss


def _rebuilt(base: Any) -> Optimizer:
    return object.__new__(_subclass(base))


@functools.cache
def _subclass(base: Any) -> Any:
    """It has its base's name, so that whatever shows or looks up that name is unchanged."""

    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        _first_group(self)
        base.load_state_dict(self, state_dict)
        _first_group(self)
        _restore_wide_states(self, state_dict)

    def reduced(self: Any, protocol: int) -> tuple[object, ...]:
        return _rebuilt, (base,), self.__getstate__()

    members = {"step": optimisers.step_around(base, _take_step), "load_state_dict": load_state_dict}
    names = {"__module__": base.__module__, "_is_stochastic": True}
    return type(base.__name__, (base,), {**members, "__reduce_ex__": reduced, **names})


def stochastic(optimiser: AnyOptimiser, *, seed: int = 0) -> AnyOptimiser:
    """Makes an optimiser's steps right on average in bfloat16, with no lasting float32 copy.

    Each of a step's pointwise operators on bfloat16 is computed in float32 and rounded
    stochastically, for the parameters and the states alike. Other dtypes take the ordinary step,
    and a closure and hooks run as before. The coins come from `seed`, the step, the rounding's turn
    in that step and the element's index. So replicas stay equal, shards agree, and a resumed run
    equals the unbroken one. The first group keeps the seed and the count of steps.

    An optimiser that rounds inside its own kernel, as a fused one does, is a `ValueError`.

    Args:
        optimiser: Any `torch.optim.Optimizer` that is written in torch's operators.
        seed: An integer, which is the same on every rank. A state that is loaded brings its own.

    Returns:
        The same object, which schedulers and trainers take as before.

    Example:
        >>> weight = torch.ones(10_000, dtype=torch.bfloat16, requires_grad=True)
        >>> weight.grad = torch.ones_like(weight)
        >>> tr.optim.stochastic(torch.optim.SGD([weight], lr=1e-3)).step()
        >>> round(weight.double().mean().item(), 4)
        0.999
    """
    if not isinstance(optimiser, Optimizer):
        raise bad_type(FUNCTION, "optimiser", "a torch.optim.Optimizer", optimiser)
    seed = as_signed(FUNCTION, "seed", seed)
    if isinstance(optimiser, AdamW) or getattr(optimiser, "_is_stochastic", False):
        raise ValueError(f"torchrand.{FUNCTION}: this optimiser already rounds stochastically")
    if "step" in vars(optimiser) and not optimisers.is_schedulers(optimiser.step):
        raise ValueError(
            f"torchrand.{FUNCTION}: something has replaced this optimiser's step. Call "
            f"{FUNCTION} before that"
        )
    if hasattr(optimiser, "second_step"):
        raise ValueError(
            f"torchrand.{FUNCTION}: {type(optimiser).__name__} also updates outside its step, as "
            "SAM does. Pass the optimiser inside it"
        )
    _narrow_params(optimiser)
    vars(optimiser)["_stochastic_numbers"] = {_SEED: seed, _STEP: 0}
    _first_group(optimiser)
    vars(optimiser).pop("step", None)
    optimiser.__class__ = _subclass(type(optimiser))  # type: ignore[arg-type]
    return optimiser


# The name that pickles carry.
stochastic.rebuilt = _rebuilt  # type: ignore[attr-defined]
_rebuilt.__module__, _rebuilt.__qualname__ = "torchrand.optim", "stochastic.rebuilt"
