"""Serves stock PyTorch's random calls with torchrand, in the whole program."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from typing import Any

import torch

from .._arguments.numbers import check_flag
from .._kernels.native import entry
from .._torch import compiler, dispatcher
from .._version import __version__
from . import python_calls, registration


class _Inherited:
    """Enables torchrand in the spawned process that unpickles it. A forked one needs nothing."""

    def __init__(self, attention: bool) -> None:
        self.attention = attention

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.attention,)


def _inherit(attention: bool) -> _Inherited:
    enable(attention=attention)
    return _Inherited(attention)


def _switch_on(attention: bool, undo: contextlib.ExitStack) -> None:
    python_calls.prepare_for_enable()
    undo.callback(compiler.forget_compiled_code)
    undo.callback(compiler.tag_caches(f"+torchrand {__version__}, {attention=}"))

    settings = dispatcher.inherited_settings()
    settings["torchrand"] = _Inherited(attention)
    undo.callback(lambda: dispatcher.inherited_settings().pop("torchrand", None))

    random_ = registration.stock_kernel("random_.from", "CPU")
    entry.use_key_kernel(functools.partial(random_, registration.key_set("CPU")))
    undo.callback(entry.use_key_kernel, None)

    held = [torch.library.Library("aten", "IMPL")]  # whose kernels go when it does
    undo.callback(held.clear)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        registration.register(held[0], attention)

    python_calls.is_enabled = True
    undo.callback(setattr, python_calls, "is_enabled", False)
    compiler.forget_compiled_code()


_lock = threading.RLock()
_undo = contextlib.ExitStack()
_attention = False


def enable(*, attention: bool = False) -> None:
    """Has torchrand serve stock's random calls, such as `torch.rand` and `nn.Dropout`, from now on.

    It holds in every thread, and in the processes that `multiprocessing` starts afterwards. The
    draws follow `torch.manual_seed`, or the `torch.Generator` that a call names. A draw that is
    left to stock is warned of. Code that was compiled before is compiled again.

    Args:
        attention: Whether to serve the dropout of `scaled_dot_product_attention` on a GPU too,
            which puts torchrand's fused kernel in place of stock's.

    Returns:
        Nothing. Calling it again changes only `attention`.

    Example:
        >>> tr.enable()
        >>> x = torch.rand(3, generator=torch.manual_seed(1))
        >>> tr.disable()
        >>> torch.equal(x, tr.rand(3, generator=torch.manual_seed(1)))
        True
    """
    global _undo, _attention
    check_flag("enable", "attention", attention)
    with _lock:
        if is_enabled() and _attention == bool(attention):
            return
        disable()
        with contextlib.ExitStack() as undo:  # which leaves torch as it was, if this fails
            _switch_on(bool(attention), undo)
            _undo, _attention = undo.pop_all(), bool(attention)


def disable() -> None:
    """Gives stock's random calls back to stock, after `enable`.

    Returns:
        Nothing. It does nothing if torchrand is not enabled.

    Example:
        >>> tr.disable()
    """
    with _lock:
        _undo.close()


def is_enabled() -> bool:
    """Says whether `enable` is in force.

    Returns:
        True between `enable` and `disable`. It takes no account of `override` and `patch`.

    Example:
        >>> tr.is_enabled()
        False
    """
    return python_calls.is_enabled
