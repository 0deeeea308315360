"""What `optim.stochastic` needs of torch's optimisers, schedulers and dispatch modes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

Step = Callable[..., Any]


def step_around(kind: type[torch.optim.Optimizer], around: Step) -> Step:
    """A `step` for a subclass, which calls `around(self, bare_step, ...)` between the hooks.

    It tells schedulers of each call, so that they do not wrap it. It is never compiled, since a
    graph would hide its operators from a dispatch mode.
    """
    inherited: Any = kind.step
    runs_hooks = getattr(inherited, "hooked", False)  # which a wrapper, as Accelerate's, does not
    bare = inherited.__wrapped__ if runs_hooks else inherited

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        return around(self, bare, *args, **kwargs)

    hooked = torch.optim.Optimizer.profile_hook_step(step) if runs_hooks else step
    result: Any = torch.compiler.disable(hooked)
    result.hooked = result._wrapped_by_lr_sched = True
    return result


def is_schedulers(step: Step) -> bool:
    """Whether an optimiser's own attribute `step` is only a scheduler's wrapper."""
    return getattr(step, "_wrapped_by_lr_sched", False)


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments that an operator changes."""
    arguments = enumerate(operator._schema.arguments)
    return [(i, each.name) for i, each in arguments if getattr(each.alias_info, "is_write", False)]
