"""Lists the draws that stock's kernels make, each with the state that its generator had."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

from .._kernels import cuda
from .._torch import private, tickets
from .._types import Function
from . import listening, logs


def _state_digest(generator: torch.Generator | None, device: torch.device) -> str:
    """Of the generator that a draw names, or else of its device's."""
    if generator is None and device.type == "cpu":
        generator = torch.default_generator
    with private.no_function_modes():
        if generator is None:
            state = torch.get_device_module(device).get_rng_state(device)
        else:
            state = generator.get_state()
    read = tickets.without_ticket if device.type == "cpu" else private.bytes_of
    return hashlib.sha256(read(state)).hexdigest()[:32]


def listed_kernel(name: str, stock: Function, reason: Callable[[bool], str]) -> Function:
    """Wraps one of stock's kernels. A call is a draw if it moves its generator.

    `reason` is told whether the call names a generator, and says why stock makes it.
    """

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        if not (logs.open_records and listening.is_wanted()):
            return stock(keys, *args, **kwargs)
        given = *args, *kwargs.values()
        generator = next((x for x in given if isinstance(x, torch.Generator)), None)
        device = next((x.device for x in given if isinstance(x, Tensor)), None)
        if device is None or cuda.is_capturing(device):  # when a GPU's state cannot be read
            return stock(keys, *args, **kwargs)
        state = _state_digest(generator, device)
        with listening.unlisted():  # one kernel may call another
            result = stock(keys, *args, **kwargs)
        if _state_digest(generator, device) != state:
            first = result[0] if isinstance(result, tuple) else result
            listening.add(name, first, None, reason=reason(generator is not None), _state=state)
        return result

    return kernel
