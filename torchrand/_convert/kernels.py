"""The kernels through which `enable` serves aten, wherever registration.py places them.

A kernel, and the `stock` that it stands over, take the dispatcher's key set first.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _settings
from .._arguments.devices import draws_through_cpu, has_kernels
from .._arguments.memory import is_recorded
from .._arguments.tensors import PLAIN_TYPES
from .._elementwise.dtensor import is_dtensor
from .._elementwise.jagged import is_jagged
from .._sources.named_generators import as_in_forward
from .._sources.overrides import in_stock_block, marks
from .._sources.replay import refuse_unfollowed
from .._sources.tracing import KEY_RANGE, refuse_control_flow
from .._torch import compiler, dispatcher, private
from .._torch.dispatcher import has_own_kernels
from .._types import Args, Function, Kwargs
from .arguments import tensors_among
from .attention import FUSED, stays_fused
from .fallback import (
    IN_KERNEL,
    IN_STOCK,
    NO_VALUES,
    NOT_CONVERTED,
    call_stock,
    fall_back,
    warn_of_device,
)
from .table import ATTENTION, Call, adapt, named_generator


def is_foreign(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles aten's operators, and here could not take ours."""
    if private.has_no_handler(tensor) or is_dtensor(tensor):
        return False
    if dispatcher.is_traced_tensor(tensor):
        return not private.dispatch_modes()  # outside its mode, a key would be a real tensor
    return not is_jagged(tensor) or compiler.is_tracing()  # torch cannot trace making a jagged one


def _drops_nothing(call: Call, input: Tensor, *rest: Any) -> bool:
    """Whether stock makes this dropout or attention without moving its generator."""
    if input.device.type == "meta" or (type(count := input.numel()) is int and count == 0):
        return True
    return call is not ATTENTION and (rest[0] in (0, 1) or rest[1] is False)


def _may_draw(call: Call, args: Args) -> bool:
    if call is ATTENTION:
        return len(args) > 4 and args[4] != 0
    return not (call.is_dropout and _drops_nothing(call, *args))


def _reason_to_keep(call: Call, args: Args, kwargs: Kwargs) -> str | None:
    """Why this call is meant to be stock's, if it is."""
    if in_stock_block():
        return IN_STOCK
    if _settings.converts_everything():
        named = named_generator(call, args, kwargs)
        if isinstance(named, torch.Generator) and call_stock(NO_VALUES, has_own_kernels, named):
            return "its generator has kernels of its own"
    elif not call.is_dropout:  # another thread has just changed the settings
        return NOT_CONVERTED
    elif any(map(is_dtensor, tensors_among(args, kwargs))):
        return "it is on a DTensor"
    elif _drops_nothing(call, *args):
        return NO_VALUES
    # Whatever is still aten's in a compiled graph must be stock's in its backward too.
    return "it was compiled as stock's" if compiler.runs_compiled_graph() else None


def _fall_back(name: str, reason: str, stock: Function, args: Args, kwargs: Kwargs) -> object:
    return fall_back(name, reason, stock, args, kwargs, _settings.converts_everything())


def _device_of(tensors: list[Tensor], kwargs: Kwargs) -> torch.device | None:
    """That of a call's result, if the call names one or has tensors."""
    named = kwargs.get("device")
    return torch.device(named) if named is not None else tensors[0].device if tensors else None


def serve_enabled(call: Call, name: str, stock: Function, args: Args, kwargs: Kwargs) -> Any:
    """Makes a stock call as `enable`'s settings say."""
    if reason := _reason_to_keep(call, args, kwargs):
        return call_stock(reason, stock, *args, **kwargs)
    device = _device_of(tensors_among(args, kwargs), kwargs)
    if device is not None and draws_through_cpu(device):  # stock is faster there
        warn_of_device(device)
        return call_stock("its device has no kernels", stock, *args, **kwargs)
    if call is ATTENTION and stays_fused(_settings.wants_attention(), args, kwargs):
        return _fall_back(name, FUSED, stock, args, kwargs)
    refuse_unfollowed("torchrand.enable", "Call enable before the forward")
    named = named_generator(call, args, kwargs)
    return adapt(call, name, stock, args, kwargs, named, _settings.converts_everything())


def _serve(
    call: Call, name: str, stock: Function, keys: torch.DispatchKeySet, args: Args, kwargs: Kwargs
) -> object:
    return serve_enabled(call, name, functools.partial(stock, keys), args, kwargs)


def _draws_a_key(args: Args) -> bool:
    """Whether it is torchrand's own call of randint or random_."""
    return tuple([arg for arg in args if type(arg) is int]) == KEY_RANGE


def at_top(call: Call, name: str, stock: Function) -> Function:
    """Serves what would be batched, sharded or compiled further down, and passes the rest on."""

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> object:
        tensors = tensors_among(args, kwargs)
        if private.exporting() or _draws_a_key(args):  # an exported program keeps aten's operators
            return call_stock(NOT_CONVERTED, stock, keys, *args, **kwargs)
        if private.fx_tracing() and _may_draw(call, args) and not in_stock_block():
            refuse_control_flow()
        is_ours = private.transforming() or compiler.is_tracing()
        is_ours = is_ours or any(is_dtensor(x) or is_jagged(x) for x in tensors)
        if is_ours and not any(map(is_foreign, tensors)):
            try:
                return _serve(call, name, stock, keys, args, kwargs)
            except RuntimeError as error:
                if not compiler.is_about_an_unknown_size(error):
                    raise
            reason = "it must know a size that depends on the data"
            return _fall_back(name, reason, stock, (keys, *args), kwargs)
        device = _device_of(tensors, kwargs)
        if (
            call.kernels + call.wrappers
            and device is not None
            and not has_kernels(device)
            and not _reason_to_keep(call, args, kwargs)
        ):
            warn_of_device(device)  # a fake tensor would not reach the device's key
        return stock(keys, *args, **kwargs)

    return kernel


def above_autograd(call: Call, name: str, stock: Function) -> Function:
    """Serves a call so that its backward is torchrand's."""

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> object:
        if type(args[0]) not in PLAIN_TYPES and is_foreign(args[0]):
            return stock(keys, *args, **kwargs)
        return _serve(call, name, stock, keys, args, kwargs)

    return kernel


def at_device(call: Call, name: str, stock: Function, keys: torch.DispatchKeySet) -> Function:
    """Serves a call at the device's key. It takes no key set, which would cost a tenth more."""

    def kernel(*args: object, **kwargs: object) -> object:
        if marks.reason or _draws_a_key(args):
            return stock(keys, *args, **kwargs)
        if not (private.in_forward_mode() or is_recorded(args)):
            return _serve(call, name, stock, keys, args, kwargs)
        # Stock's autograd has recorded this call, so ours must not. Forward-mode AD is turned off
        # only where it is in use, since that is also the sign of an autograd Function's forward.
        stays_on = private.is_forward_grad_enabled() and not private.in_forward_mode()
        with torch.no_grad(), private.forward_grad(stays_on):
            return _serve(call, name, stock, keys, args, kwargs)

    return kernel


def on_meta(served: Function, stock: Function, in_python: Function | None) -> Function:
    """A meta tensor moves the generator, so that later draws do not depend on where it was.

    Under a mode or for a subclass, torch runs the Python kernel that was last registered for a key,
    whichever was called and even after `disable`. So there stock's own is called directly.
    """

    def kernel(*args: object, **kwargs: object) -> object:
        is_plain = all(map(private.has_no_handler, tensors_among(args, kwargs)))
        if private.dispatch_modes() or not is_plain:
            return (in_python or stock)(*args, **kwargs)
        return (stock if dispatcher.is_in_fake_kernel() else served)(*args, **kwargs)

    return kernel


def replaying_named(stock: Function) -> Function:
    """One of stock's kernels, in which `torchrand.checkpoint` replays a generator that is named."""

    def kernel(*args: object, **kwargs: object) -> object:
        is_replayed = marks.replays_named and marks.reason != NO_VALUES
        for each in (*args, *kwargs.values()) if is_replayed else ():
            if isinstance(each, torch.Generator):
                return as_in_forward(each, functools.partial(stock, *args, **kwargs))
        return stock(*args, **kwargs)

    return kernel


def unserved(name: str, stock: Function) -> Function:
    """Warns of an operator that draws inside its own kernel, where it cannot be served."""
    rate = dispatcher.HIDDEN_KERNELS[name]

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        if args[rate] == 0 or in_stock_block() or compiler.runs_compiled_graph():
            return stock(keys, *args, **kwargs)
        return fall_back(name, IN_KERNEL, stock, (keys, *args), kwargs)

    return kernel
