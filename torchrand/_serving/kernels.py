"""The kernels through which `enable` serves aten's random operators.

The dispatcher tries its keys from the top, and a call is served at the first of these that it meets:

1. The keys of torch.func, of subclasses and of the compiler's tracing. Below them a draw would
   already have been split into shards, batched, or turned into inductor's own generator.
2. Autocast and autograd, for the operators whose backward must be torchrand's.
3. The device's key. By then stock has parsed the call, allocated its result and recorded it.

docs/architecture.md says more.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._arguments.tensors import PLAIN_TYPES, has_kernels
from .._elementwise.dtensor import is_dtensor
from .._elementwise.jagged import is_jagged
from .._sources.replay import trusting
from .._sources.tracing import KEY_RANGE
from .._torch import compiler, dispatcher, private
from .leaving import REFUSALS, call_stock, leave, reason_for, thread, warn_of_device
from .table import ATTENTION, TABLE, UNFUSED_ATTENTION, Call, split_generator

Kernel = Callable[..., Any]
# maker(call, name, stock) makes a kernel. It and `stock` take the dispatcher's key set first.
Maker = Callable[[Call, str, Kernel], Kernel]


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def is_foreign(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles aten's operators itself, and would not know ours."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not (
        dispatcher.is_traced_tensor(tensor) or is_dtensor(tensor) or is_jagged(tensor)
    )


def _serve(call: Call, name: str, stock: Kernel, keys: Any, args: Any, kwargs: Any) -> Any:
    if thread.is_leaving:
        return stock(keys, *args, **kwargs)
    try:
        if not kwargs and call.generator_at is None:
            result = call.entry(*args, generator=None)
        else:
            own, keywords = split_generator(call, args, kwargs, None)
            with trusting(keywords["generator"]):
                result = call.entry(*own, **keywords)
    except REFUSALS as refusal:
        reason = reason_for(refusal)
    else:
        return stock(keys, *args, **kwargs) if result is None else result
    return leave(name, reason, stock, keys, *args, **kwargs)


def _draws_a_key(args: tuple[Any, ...]) -> bool:
    """Whether it is torchrand's own call of randint or random_."""
    return any(type(a) is type(b) is int and (a, b) == KEY_RANGE for a, b in zip(args, args[1:3]))


def _at_top(call: Call, name: str, stock: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors(args, kwargs)
        if private.exporting() or _draws_a_key(args):  # an exported program keeps aten's operators
            return call_stock(stock, keys, *args, **kwargs)
        is_ours = private.transforming() or compiler.is_tracing()
        is_ours = is_ours or any(is_dtensor(x) or is_jagged(x) for x in tensors)
        if is_ours and not any(map(is_foreign, tensors)):
            return _serve(call, name, stock, keys, args, kwargs)
        device = tensors[0].device if tensors else kwargs.get("device")
        if call.kernels + call.wrappers and device is not None and not has_kernels(device):
            warn_of_device(device)  # a fake tensor would not reach the device's key
        return stock(keys, *args, **kwargs)

    return kernel


def _above_autograd(call: Call, name: str, stock: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if type(args[0]) not in PLAIN_TYPES and is_foreign(args[0]):
            return stock(keys, *args, **kwargs)
        return _serve(call, name, stock, keys, args, kwargs)

    return kernel


def _at_device(call: Call, name: str, stock: Kernel, keys: Any) -> Kernel:
    """Unlike the others it is given no key set, which would cost a small draw a tenth more."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        is_recorded = private.in_forward_mode()
        for arg in args:
            if type(arg) is not float and isinstance(arg, Tensor) and arg.requires_grad:
                is_recorded = True
        if not is_recorded:
            return _serve(call, name, stock, keys, args, kwargs)
        # Stock's autograd has recorded this call, so ours must not.
        with torch.no_grad(), private.forward_grad(False):
            return _serve(call, name, stock, keys, args, kwargs)

    def passing_keys(*args: Any, **kwargs: Any) -> Any:
        is_key = args[1:] == KEY_RANGE
        return stock(keys, *args, **kwargs) if is_key else kernel(*args, **kwargs)

    return passing_keys if name == "random_" else kernel


def _on_meta(call: Call, name: str, stock: Kernel) -> Kernel:
    """A meta tensor moves the generator, so that later draws do not depend on where it was."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if dispatcher.is_in_fake_kernel() or any(map(is_foreign, _tensors(args, kwargs))):
            return stock(keys, *args, **kwargs)
        return _serve(call, name, stock, keys, args, kwargs)

    return kernel


def _attention_on_request(maker: Maker, is_requested: bool) -> Maker:
    """Off the CPU, serving attention costs its fused kernel."""

    def make(call: Call, name: str, stock: Kernel) -> Kernel:
        served = maker(call, name, stock)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) < 5 or args[4] == 0 or thread.is_leaving:
                return stock(keys, *args, **kwargs)
            if is_requested or args[0].is_cpu:
                return served(keys, *args, **kwargs)
            return leave(name, ATTENTION_IS_FUSED, stock, keys, *args, **kwargs)

        return kernel

    return make


ATTENTION_IS_FUSED = "attention=True serves them, without the fused kernel"


def _warning(_: object, name: str, stock: Kernel) -> Kernel:
    return functools.partial(leave, name, "they are inside its kernel", stock)


def _device_keys() -> list[str]:
    """An accelerator that has no kernels here is included, so that its draws are warned of."""
    accelerator = torch.accelerator.current_accelerator()
    others = [] if accelerator is None else [dispatcher.key_of_device(accelerator.type)]
    return list(dict.fromkeys(["CPU", "CUDA", *others]))


def _meta_key(operator: str) -> str:
    """Factories skip autograd. Fake tensors, which we leave alone, skip it on the meta device."""
    is_factory = re.fullmatch(r"(rand(?!om)|normal.float_float).*(?<!out)", operator)
    return "Meta" if is_factory else "AutogradMeta"


def _places(attention: bool) -> Iterator[tuple[Call, str, list[str], Maker | None]]:
    """Each operator with dispatch keys and the maker of its kernel there, or None for a device's."""
    top, devices = ["FuncTorchDynamicLayerFrontMode", "PythonTLSSnapshot"], _device_keys()
    # Inference mode skips autograd's keys, so those kernels are at the device's key too.
    autograd = [prefix + device for device in devices for prefix in ("Autograd", "")]
    for call in TABLE:
        for operator in call.kernels.split():
            yield call, operator, devices, None
        for operator in call.differentiable.split():
            yield call, operator, autograd, _above_autograd
        for operator in f"{call.kernels} {call.wrappers} {call.differentiable}".split():
            yield call, operator, top, _at_top
            yield call, operator, [_meta_key(operator)], _on_meta

    # On the CPU, attention with no dropout reaches no kernel of ours, unless autocast is on.
    yield UNFUSED_ATTENTION, "_scaled_dot_product_attention_math", autograd[:2], _above_autograd
    fused = [*[f"Autocast{device}" for device in devices], *autograd[2:], "AutogradMeta"]
    for keys, maker in (top, _at_top), (fused, _above_autograd):
        operator = "scaled_dot_product_attention"
        yield ATTENTION, operator, keys, _attention_on_request(maker, attention)
    # A GPU's recurrent layers call this when they have dropout.
    yield ATTENTION, "_cudnn_init_dropout_state", ["CUDA"], _warning


def stock_kernel(operator: str, key: str) -> tuple[Kernel, Any]:
    """The kernel that is now at this key, and a key set to call it with."""
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    return torch.library.get_kernel(f"aten::{operator}", key).call_boxed, keys


def register(library: torch.library.Library, attention: bool) -> None:
    """Puts our kernels over stock's, for as long as the library lives."""
    made = []
    # Every kernel of stock's is fetched first, since one of ours can hide a composite.
    for call, operator, keys, maker in _places(attention):
        name = operator.partition(".")[0]
        for key in keys:
            if dispatcher.has_kernel(f"aten::{operator}", key):
                if maker is None:
                    kernel = _at_device(call, name, *stock_kernel(operator, key))
                else:
                    stock = torch.library.get_kernel(f"aten::{operator}", key).call_boxed
                    kernel = maker(call, name, stock)
                made.append((operator, kernel, key, maker is not None))
    for operator, kernel, key, with_keyset in made:
        library.impl(operator, kernel, key, with_keyset=with_keyset, allow_override=True)
