"""Where in the dispatcher `enable` and `record` put their kernels.

The dispatcher tries its keys from the top, and a call is served at the first of these that applies:

1. The keys of torch.func, of subclasses and of the compiler's tracing. Below them a draw would
   already have been batched, split into shards, or given to inductor's own generator.
2. Autocast and autograd, for the operators whose backward must be torchrand's.
3. The device's key. By then stock has parsed the call, allocated its result and recorded it.
"""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from .._kernels.native import entry
from .._record.stock_draws import listed_kernel
from .._settings import Settings
from .._torch import dispatcher
from .._types import Function
from . import kernels
from .fallback import why_stocks
from .fast_path import attention_kernel, dropout_kernel, fill_kernel
from .table import ATTENTION, TABLE, Call


class Kernel(NamedTuple):
    operator: str
    key: str
    function: Function
    takes_key_set: bool


def _device_keys() -> list[str]:
    """An accelerator that has no kernels here is included, so that its draws are warned of."""
    accelerator = torch.accelerator.current_accelerator()
    others = [] if accelerator is None else [dispatcher.key_of_device(accelerator.type)]
    return list(dict.fromkeys(["CPU", "CUDA", *others]))


def _with_autograd(*devices: str) -> list[str]:
    """Inference mode skips autograd's keys, so a kernel there must be at the device's too."""
    return [prefix + device for device in devices for prefix in ("Autograd", "")]


def _key_set(key: str) -> torch.DispatchKeySet:
    return torch.DispatchKeySet(getattr(torch.DispatchKey, key))


def _present_kernel(operator: str, key: str) -> Function:
    """The kernel that is now at this key. It takes a key set, and then the arguments."""
    return torch.library.get_kernel(f"aten::{operator}", key).call_boxed


def _can_replace(operator: str, key: str) -> bool:
    """torch wants no meta kernel for a composite, whose steps have theirs."""
    try:
        _present_kernel(operator, key)
    except (RuntimeError, ValueError):  # this torch has no such operator, key or kernel
        return False
    return not (key == "Meta" and dispatcher.is_composite(operator))


@functools.cache
def _drawing_places() -> list[tuple[str, str]]:
    """The operators and keys whose kernels draw from torch's generators. A record listens there."""
    names = [name for call in TABLE for name in call.kernels.split()] + ["_standard_gamma"]
    places = [(name, key) for name in names for key in _device_keys()]
    places += [(name, "CUDA") for name in dispatcher.HIDDEN_KERNELS]
    return [place for place in places if _can_replace(*place)]


def _stock_kernel(operator: str, key: str) -> Function:
    """Stock's kernel, which if it draws tells any record, and serves `torchrand.checkpoint`."""
    kernel = _present_kernel(operator, key)
    if (operator, key) not in _drawing_places():
        return kernel
    return kernels.replaying_named(listed_kernel(operator.partition(".")[0], kernel, why_stocks))


def _taking_key_set(make: Callable[..., Function], operator: str, key: str) -> Kernel:
    name = operator.partition(".")[0]
    return Kernel(operator, key, make(name, _stock_kernel(operator, key)), True)


def _above_autograd(call: Call, settings: Settings, operator: str, key: str) -> Kernel:
    """Dropouts and attention are composites, which need no key set. It would slow `eval` down."""
    if not call.is_dropout:
        return _taking_key_set(partial(kernels.above_autograd, call), operator, key)
    stock, keys = _stock_kernel(operator, key), _key_set(key)
    stock = stock if call is ATTENTION else dispatcher.as_the_compiler_would(operator, stock)
    kernel = partial(kernels.above_autograd(call, operator, stock), keys)
    if call is ATTENTION:
        first = attention_kernel(settings.attention, partial(stock, keys), kernel)
    else:
        first = dropout_kernel(call.offer, settings.drop_in, kernel)
    return Kernel(operator, key, first, False)


def _at_device(call: Call, operator: str, key: str) -> Kernel:
    stock, keys = _stock_kernel(operator, key), _key_set(key)
    kernel = kernels.at_device(call, operator.partition(".")[0], stock, keys)
    if key != "Meta":
        return Kernel(operator, key, fill_kernel(operator, kernel), False)
    in_python = dispatcher.python_meta_kernel(operator)
    return Kernel(operator, key, kernels.on_meta(kernel, partial(stock, keys), in_python), False)


def _places(settings: Settings) -> Iterator[tuple[str, list[str], Callable[[str, str], Kernel]]]:
    """Each operator that is converted, its dispatch keys, and what makes our kernel for one."""
    top, devices = ["FuncTorchDynamicLayerFrontMode", "PythonTLSSnapshot"], _device_keys()
    autograd = [*_with_autograd(*devices), "AutogradMeta"]
    for call in [call for call in TABLE if call.is_dropout or not settings.drop_in]:
        for operator in call.operators():
            yield operator, top, partial(_taking_key_set, partial(kernels.at_top, call))
            if not settings.drop_in:
                yield operator, ["Meta"], partial(_at_device, call)
        for operator in call.kernels.split():
            yield operator, devices, partial(_at_device, call)
        for operator in call.differentiable.split():
            autocast = [f"Autocast{device}" for device in devices if call is ATTENTION]
            yield operator, autocast + autograd, partial(_above_autograd, call, settings)
    for operator in () if settings.drop_in else dispatcher.HIDDEN_KERNELS:
        yield operator, ["CUDA"], partial(_taking_key_set, kernels.unserved)


def converters(settings: Settings) -> list[Kernel]:
    """The kernels of `enable`. Stock's are all fetched first, since ours hide a composite."""
    return [
        make(operator, key)
        for operator, keys, make in _places(settings)
        for key in keys
        if _can_replace(operator, key)
    ]


def listeners(settings: Settings | None) -> list[Kernel]:
    """The kernels that watch stock's draws, where those of `enable` do not."""
    places = () if settings is None else _places(settings)
    taken = {(operator, key) for operator, keys, _ in places for key in keys}
    free = [place for place in _drawing_places() if place not in taken]
    return [Kernel(*place, _stock_kernel(*place), True) for place in free]


# Another thread may have entered one of our kernels, and be waiting for the GIL, when that is taken
# out. torch would free it under that thread, so the latest ones are held here.
_retired: collections.deque[list[Function]] = collections.deque(maxlen=32)


def register(ours: list[Kernel], undo: contextlib.ExitStack) -> None:
    """Puts our kernels over stock's, until `undo` is closed."""
    forget_routes = partial(dispatcher.forget_routes, {kernel.operator for kernel in ours})
    undo.callback(forget_routes)
    if ("random_.from", "CPU") in [kernel[:2] for kernel in ours]:  # which draws the default keys
        entry.use_key_kernel(partial(_present_kernel("random_.from", "CPU"), _key_set("CPU")))
        undo.callback(entry.use_key_kernel, None)
    held = [torch.library.Library("aten", "IMPL")]  # whose kernels go when it does
    undo.callback(held.clear)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, key, function, takes_key_set in ours:
            function = dispatcher.hidden_from_dynamo(function)
            held[0].impl(operator, function, key, with_keyset=takes_key_set, allow_override=True)
    undo.callback(_retired.append, [_present_kernel(*kernel[:2]) for kernel in ours])
    forget_routes()
