"""Draws for a device that has no kernels of ours: the CPU makes them, and they are copied over.

A dropout that only scales and zeroes copies its mask, and leaves its input where it is. Any other
draw copies its operands to the CPU, since the device's own arithmetic would give other bits.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.devices import CPU, as_device, draws_through_cpu
from .._arguments.tensors import check_on, store
from .._kernels import cuda
from .._kernels.native import Sampler, entry
from .._record.listening import listed_as
from .._types import Args, Decorated

_COINS = Sampler("bernoulli", [torch.bool])


def on_cpu(value: Any) -> Any:
    """Copies a tensor from such a device, as autograd follows. Anything else is returned."""
    return value.cpu() if isinstance(value, Tensor) and draws_through_cpu(value.device) else value


def sent(function: str, drawn: Tensor, device: torch.device) -> Tensor:
    """What the CPU drew, on the device that it is for."""
    if cuda.is_capturing(device):
        fault = "a GPU that draws through the CPU cannot capture a draw, which would repeat"
        raise RuntimeError(f"torchrand.{function}: {fault}")
    return drawn.to(device)


def _only_scales(sampler: Sampler, out: Tensor, operands: Args) -> bool:
    """Whether it is a valid dropout that adds nothing to the kept values."""
    if sampler.name != "dropout" or operands[3] != 0 or operands[0].shape != out.shape:
        return False
    return not entry.find_fault(sampler, out.dtype, operands[1:])


def launch_through_cpu(
    launch: Callable[..., None],
    sampler: Sampler,
    out: Tensor,
    key: Any,
    operands: Args,
    mask_shape: Sequence[int] | None,
    *window: Sequence[int] | None,
) -> None:
    """Does what `launch` does, for an `out` on such a device."""
    with torch.no_grad():
        if not _only_scales(sampler, out, operands):
            drawn = torch.empty(out.shape, dtype=out.dtype, device=CPU)
            launch(sampler, drawn, on_cpu(key), tuple(map(on_cpu, operands)), mask_shape, *window)
            out.copy_(sent(sampler.name, drawn, out.device))
            return
        input, p, scale, shift, dropped = operands
        shape = list(out.shape)
        for back, size in enumerate(reversed(mask_shape or ()), 1):
            if size == 1 and back <= len(shape):  # one coin serves the whole axis
                shape[-back] = min(shape[-back], 1)
        coins = torch.empty(shape, dtype=torch.bool, device=CPU)
        launch(_COINS, coins, on_cpu(key), (p,), mask_shape, *window)
        kept = input.to(torch.promote_types(input.dtype, torch.float32)) * scale + shift
        out.copy_(kept.masked_fill_(sent(sampler.name, coins, out.device), dropped))


def whole_on_cpu(input: str) -> Callable[[Decorated], Decorated]:
    """Has a function that works in float64 run on the CPU, if it is called for such a device.

    That is its keyword `device`, or else the device of its argument with the name `input`.
    """

    def decorate(function: Any) -> Any:
        place, name = [*inspect.signature(function).parameters].index(input), function.__name__

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            given = args[place] if place < len(args) else kwargs.get(input)
            if not isinstance(given, Tensor) or (given.is_cpu and kwargs.get("device") is None):
                return function(*args, **kwargs)
            named, out = kwargs.get("device"), kwargs.get("out")
            device = given.device if named is None else as_device(name, "device", named)
            if not (draws_through_cpu(device) or draws_through_cpu(given.device)):
                return function(*args, **kwargs)
            if isinstance(out, Tensor):
                check_on(name, "out", out, device)
            own = {keyword: on_cpu(value) for keyword, value in kwargs.items()}
            own |= {"device": CPU} if named is not None and draws_through_cpu(device) else {}
            with listed_as(device=device):
                return store(out, sent(name, function(*map(on_cpu, args), **own), device))

        return wrapper

    return decorate
