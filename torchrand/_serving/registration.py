"""Where in the dispatcher `enable` puts its kernels.

The dispatcher tries its keys from the top, and a call is served at the first of these that applies:

1. The keys of torch.func, of subclasses and of the compiler's tracing. Below them a draw would
   already have been batched, split into shards, or given to inductor's own generator.
2. Autocast and autograd, for the operators whose backward must be torchrand's.
3. The device's key. By then stock has parsed the call, allocated its result and recorded it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from .._torch import dispatcher
from . import kernels
from .kernels import Kernel, Maker
from .offers import offering
from .table import ATTENTION, TABLE, UNFUSED_ATTENTION, Call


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
    """Each operator, with dispatch keys and the maker of its kernel there: None for a device's."""
    top, devices = ["FuncTorchDynamicLayerFrontMode", "PythonTLSSnapshot"], _device_keys()
    # Inference mode skips autograd's keys, so those kernels are at the device's key too.
    autograd = [prefix + device for device in devices for prefix in ("Autograd", "")]
    for call in TABLE:
        for operator in call.kernels.split():
            yield call, operator, devices, None
        for operator in call.differentiable.split():
            yield call, operator, autograd, kernels.above_autograd
        for operator in f"{call.kernels} {call.wrappers} {call.differentiable}".split():
            yield call, operator, top, kernels.at_top
            yield call, operator, [_meta_key(operator)], kernels.on_meta

    # On the CPU, attention with no dropout reaches no kernel of ours, unless autocast is on.
    yield (
        UNFUSED_ATTENTION,
        "_scaled_dot_product_attention_math",
        autograd[:2],
        kernels.above_autograd,
    )
    fused = [*[f"Autocast{device}" for device in devices], *autograd[2:], "AutogradMeta"]
    for keys, maker in (top, kernels.at_top), (fused, kernels.above_autograd):
        operator = "scaled_dot_product_attention"
        yield ATTENTION, operator, keys, kernels.attention_on_request(maker, attention)
    # A GPU's recurrent layers call this when they have dropout.
    yield ATTENTION, "_cudnn_init_dropout_state", ["CUDA"], kernels.warning


def key_set(key: str) -> Any:
    return torch.DispatchKeySet(getattr(torch.DispatchKey, key))


def stock_kernel(operator: str, key: str) -> Kernel:
    """The kernel that is now at this key. It takes a key set, and then the arguments."""
    return torch.library.get_kernel(f"aten::{operator}", key).call_boxed


def register(library: torch.library.Library, attention: bool) -> None:
    """Puts our kernels over stock's, for as long as the library lives."""
    made = []
    # Every kernel of stock's is fetched first, since one of ours can hide a composite.
    for call, operator, keys, maker in _places(attention):
        name = operator.partition(".")[0]
        for key in keys:
            if dispatcher.has_kernel(f"aten::{operator}", key):
                stock = stock_kernel(operator, key)
                if maker is None:
                    kernel = offering(operator, kernels.at_device(call, name, stock, key_set(key)))
                else:
                    kernel = maker(call, name, stock)
                made.append((operator, kernel, key, maker is not None))
    for operator, kernel, key, with_keyset in made:
        library.impl(operator, kernel, key, with_keyset=with_keyset, allow_override=True)
