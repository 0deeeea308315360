"""Every private name of torch that torchrand uses. tests/test_private.py watches each one."""

from __future__ import annotations

from typing import Any

import torch
import torch.autograd.forward_ad as forward_ad
from torch._functorch.utils import enable_single_level_autograd_function

# An autograd Function that serves one level of torch.func, as a kernel at the Autograd key must.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
single_level = enable_single_level_autograd_function

below_autograd = torch._C._AutoDispatchBelowAutograd
forward_grad = forward_ad._set_fwd_grad_enabled
transforming = torch._C._are_functorch_transforms_active

# Whether a tensor is anything but plain memory, or a dispatch mode is watching.
is_special = torch._C._dispatch_isTensorSubclassLike
profiling = torch._C._autograd._profiler_enabled
jit_tracing = torch._C._is_tracing


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def default_arguments(operator: torch._ops.OpOverload) -> dict[str, object]:
    """An operator's arguments in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def standard_gamma_grad(concentration: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The derivative of a standard gamma's quantile by its concentration, within 0.2%."""
    return torch._standard_gamma_grad(concentration, x)


def assert_async(holds: torch.Tensor, message: str) -> None:
    """A RuntimeError on the CPU; on CUDA a device assertion, with no synchronisation."""
    torch._assert_async(holds, message)
