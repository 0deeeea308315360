"""Where in the dispatcher `enable` puts its kernels.

The dispatcher tries its keys from the top, and a call is served at the first of these that applies:

1. The keys of torch.func, of subclasses and of the compiler's tracing. Below them a draw would
   already have been batched, split into shards, or given to inductor's own generator.
2. Autocast and autograd, for the operators whose backward must be torchrand's.
3. The device's key. By then stock has parsed the call, allocated its result and recorded it.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch

from .._record.listening import before_recording
from .._settings import Settings
from .._torch import dispatcher
from .._types import Function
from . import counts, kernels
from .fast_path import forwarding, offering, skipping_idle
from .table import ATTENTION, RANDPERM, TABLE, Call


def _device_keys() -> list[str]:
    """An accelerator that has no kernels here is included, so that its draws are warned of."""
    accelerator = torch.accelerator.current_accelerator()
    others = [] if accelerator is None else [dispatcher.key_of_device(accelerator.type)]
    return list(dict.fromkeys(["CPU", "CUDA", *others]))


def _with_autograd(*devices: str) -> list[str]:
    """Inference mode skips autograd's keys, so a kernel there must be at the device's too."""
    return [prefix + device for device in devices for prefix in ("Autograd", "")]


def _differentiable_keys() -> list[str]:
    return [*_with_autograd(*_device_keys()), "AutogradMeta"]


def _places(attention: bool) -> Iterator[tuple[str, list[str], Callable[..., Function]]]:
    """Each operator, its dispatch keys, and a function that makes our kernel from stock's."""
    top, devices = ["FuncTorchDynamicLayerFrontMode", "PythonTLSSnapshot"], _device_keys()
    for call in TABLE:
        if call.own_count is not counts.of_dropout:
            for operator in call.differentiable.split():
                yield operator, _differentiable_keys(), partial(kernels.above_autograd, call)
        for operator in call.operators():
            yield operator, top, partial(kernels.at_top, call)

    lower = [*[f"Autocast{device}" for device in devices], *_differentiable_keys()]
    for keys, maker in (top, kernels.at_top), (lower, kernels.above_autograd):
        on_request = kernels.attention_on_request(maker, attention)
        yield "scaled_dot_product_attention", keys, partial(on_request, ATTENTION)
    for operator in dispatcher.HIDDEN_KERNELS:
        yield operator, ["CUDA"], kernels.unserved


def key_set(key: str) -> torch.DispatchKeySet:
    return torch.DispatchKeySet(getattr(torch.DispatchKey, key))


def stock_kernel(operator: str, key: str) -> Function:
    """The kernel that is now at this key. It takes a key set, and then the arguments."""
    return torch.library.get_kernel(f"aten::{operator}", key).call_boxed


def _can_replace(operator: str, key: str) -> bool:
    """torch wants no meta kernel for a composite, whose steps have theirs."""
    try:
        stock_kernel(operator, key)
    except RuntimeError:  # this torch has no such operator, or no kernel for it there
        return False
    return not (key == "Meta" and dispatcher.is_composite(operator))


def _of_dropout(call: Call, operator: str, key: str, drop_in: bool) -> Function:
    """Stock's dropouts are composites, which need no key set. Taking it would slow `eval` down."""
    kernel = kernels.above_autograd(call, operator, stock_kernel(operator, key))
    return skipping_idle(drop_in, partial(kernel, key_set(key)))


def _at_device(call: Call, operator: str, key: str, drop_in: bool) -> Function:
    stock, keys = stock_kernel(operator, key), key_set(key)
    kernel = kernels.at_device(call, operator.partition(".")[0], stock, keys)
    if key == "Meta":
        in_python = dispatcher.python_meta_kernel(operator)
        return kernels.on_meta(kernel, partial(stock, keys), in_python)
    if drop_in:
        return forwarding(operator, key == "CPU", partial(stock, keys), kernel)
    return offering(operator, kernel)


def _kernels(settings: Settings) -> Iterator[tuple[str, str, Function, bool]]:
    """Each operator and key, with our kernel, and whether that takes the key set."""
    for operator, keys, make in _places(settings.attention):
        for key in filter(partial(_can_replace, operator), keys):
            yield operator, key, make(operator.partition(".")[0], stock_kernel(operator, key)), True
    for call in TABLE:
        for operator in call.operators():
            keys = [] if settings.drop_in else ["Meta"]
            keys += _device_keys() if operator in call.kernels.split() else []
            for key in filter(partial(_can_replace, operator), keys):
                yield operator, key, _at_device(call, operator, key, settings.drop_in), False
            keys = _differentiable_keys() if call.own_count is counts.of_dropout else []
            for key in filter(partial(_can_replace, operator), keys):
                yield operator, key, _of_dropout(call, operator, key, settings.drop_in), False


def _place(library: torch.library.Library, pending: list[tuple[str, str, Function, bool]]) -> None:
    """Registers the pending kernels, and empties the list."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        while pending:
            operator, key, kernel, with_keyset = pending.pop(0)
            kernel = dispatcher.hidden_from_dynamo(kernel)
            library.impl(operator, kernel, key, with_keyset=with_keyset, allow_override=True)


def register(settings: Settings, undo: contextlib.ExitStack) -> None:
    """Puts our kernels over stock's, until `undo` is closed."""
    # Every kernel of stock's is fetched first, since one of ours can hide a composite.
    found = list(_kernels(settings))
    forget_routes = partial(dispatcher.forget_routes, {operator for operator, *_ in found})
    undo.callback(forget_routes)
    held = [torch.library.Library("aten", "IMPL")]  # whose kernels go when it does
    undo.callback(held.clear)
    # With drop_in, randperm's would only tell a record of the call, so they wait for one.
    waiting = [each for each in found if settings.drop_in and each[0] == RANDPERM.kernels]
    _place(held[0], [each for each in found if each not in waiting])
    forget_routes()
    undo.enter_context(before_recording(lambda: _place(held[0], waiting) if waiting else None))
