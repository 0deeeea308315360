"""Offers the plainest of stock's kernel calls to the native entry first, as our own functions do.

Programs such as image augmentation make many draws of one number, whose time is all overhead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._functions.continuous import EXPONENTIAL, NORMAL, UNIFORM
from .._functions.discrete import BERNOULLI
from .._functions.integers import RANDINT
from .._functions.permutations import PERMUTE
from .._kernels.native import KERNEL, entry
from .._sources.tracing import KEY_RANGE
from .leaving import thread

Kernel = Callable[..., Any]

# The fills whose sampler takes stock's numbers as they are, and refuses all that stock refuses.
# The dispatcher leaves out the last numbers if they equal these defaults.
_FILLS = {
    "uniform_": (UNIFORM.sampler, (0.0, 1.0)),
    "normal_": (NORMAL.sampler, (0.0, 1.0)),
    "exponential_": (EXPONENTIAL.sampler, (1.0,)),
    "bernoulli_.float": (BERNOULLI.sampler, (0.5,)),
    "random_.from": (RANDINT.sampler, ()),
}


def offering(operator: str, otherwise: Kernel) -> Kernel:
    """The operator's kernel at a device's key. What the entry declines goes to `otherwise`."""
    draw, (sampler, defaults) = entry.draw, _FILLS.get(operator, (PERMUTE, ()))

    def fill(out: Tensor, *numbers: Any, generator: Any = None) -> Any:
        if generator is None and not thread.is_leaving and numbers != KEY_RANGE:
            full = numbers + defaults[len(numbers) :]
            if draw(sampler, KERNEL, out, None, None, None, full, None, None, None, None) is out:
                return out
        return otherwise(out, *numbers, generator=generator)

    def permute(n: int, *, generator: Any, out: Tensor) -> Any:
        is_plain = generator is None and not thread.is_leaving and out.shape == (n,)
        if is_plain and draw(sampler, KERNEL, out, None, None, None, (n,), *[None] * 4) is out:
            return out
        return otherwise(n, generator=generator, out=out)

    if operator in _FILLS:
        return fill
    return permute if operator == "randperm.generator_out" else otherwise
