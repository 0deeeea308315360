"""What `optim.stochastic` needs of torch's optimisers, schedulers and dispatch modes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

Step = Callable[..., Any]


def bare_step(kind: type[torch.optim.Optimizer]) -> Step:
    """A class's `step`, without the wrapper that runs the hooks."""
    step: Any = kind.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def as_step(bare: Step) -> Step:
    """Wraps it to run the hooks and to tell schedulers of each call, so that torch does not.

    The result is never compiled, since a graph would hide its operators from a dispatch mode.
    """

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        return bare(self, *args, **kwargs)

    hooked: Any = torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(step))
    hooked.hooked = hooked._wrapped_by_lr_sched = True
    return hooked


def is_schedulers(step: Step) -> bool:
    """Whether an optimiser's own attribute `step` is only a scheduler's wrapper."""
    return getattr(step, "_wrapped_by_lr_sched", False)


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments that an operator changes."""
    arguments = enumerate(operator._schema.arguments)
    return [(i, each.name) for i, each in arguments if getattr(each.alias_info, "is_write", False)]
