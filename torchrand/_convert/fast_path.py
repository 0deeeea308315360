"""Short cuts for the plainest of stock's kernel calls, which come before the general kernels.

Programs such as image augmentation make many draws of one number, whose time is all overhead. Such
a call goes straight to the native entry, as those of our own functions do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._arguments.tensors import PLAIN_TYPES
from .._functions.continuous import EXPONENTIAL, NORMAL, UNIFORM
from .._functions.discrete import BERNOULLI
from .._functions.integers import RANDINT
from .._functions.permutations import PERMUTE
from .._kernels.native import entry
from .._record.logs import open_records
from .._sources.overrides import marks
from .._sources.tracing import KEY_RANGE
from .._torch import frames, private
from .._types import Function
from . import offers
from .table import RANDPERM

# The fills whose sampler takes stock's numbers as they are.
# The dispatcher leaves out the last numbers if they equal these defaults.
_FILLS = {
    "uniform_": (UNIFORM.sampler, (0.0, 1.0)),
    "normal_": (NORMAL.sampler, (0.0, 1.0)),
    "exponential_": (EXPONENTIAL.sampler, (1.0,)),
    "bernoulli_.float": (BERNOULLI.sampler, (0.5,)),
    "random_.from": (RANDINT.sampler, ()),
}


def _is_usual() -> bool:
    """Whether no record, mode, graph or backward is active, so the general kernel is not needed."""
    if marks.reason or open_records or private.in_function_mode():
        return False
    return not frames.may_be_graph(2) and private.backward_id() == -1


def fill_kernel(operator: str, otherwise: Function) -> Function:
    """The operator's kernel at a device's key. What the entry declines goes to `otherwise`."""
    draw, (sampler, defaults) = entry.run_kernel, _FILLS.get(operator, (PERMUTE, ()))

    def fill(out: Tensor, *numbers: float, generator: torch.Generator | None = None) -> object:
        if generator is None and numbers != KEY_RANGE and _is_usual():
            full = numbers + defaults[len(numbers) :]
            if draw(sampler, out, full, None, None, None) is out:
                return out
        return otherwise(out, *numbers, generator=generator)

    def permute(n: int, *, generator: torch.Generator | None, out: Tensor) -> object:
        is_plain = generator is None and out.shape == (n,) and _is_usual()
        if is_plain and draw(sampler, out, (n,), None, None, None) is out:
            return out
        return otherwise(n, generator=generator, out=out)

    if operator in _FILLS:
        return fill
    return permute if operator == RANDPERM.kernels else otherwise


def dropout_kernel(offer: Function | None, drop_in: bool, otherwise: Function) -> Function:
    """A dropout's kernel. It returns the input at once where stock would."""

    def kernel(input: Tensor, p: float, train: bool) -> object:
        if (not train or (drop_in and p == 0)) and 0 <= p <= 1 and type(input) in PLAIN_TYPES:
            return input
        if offer and _is_usual() and (result := offer(None, input, p, train)) is not None:
            return result
        return otherwise(input, p, train)

    return kernel


def attention_kernel(on_any_device: bool, stock: Function, otherwise: Function) -> Function:
    """Attention's kernel. It hands stock a call with no dropout at once."""

    def kernel(*args: Any, **kwargs: Any) -> object:
        if len(args) < 5 or args[4] == 0:
            return stock(*args, **kwargs)
        is_ours = (on_any_device or args[0].is_cpu) and _is_usual()
        if is_ours and (result := offers.attention(None, *args, **kwargs)) is not None:
            return result
        return otherwise(*args, **kwargs)

    return kernel
