"""Gives stock's random calls back to stock, inside a `with` block."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from torch.compiler import is_dynamo_compiling

from .._sources.overrides import StockMode, marking_stock
from .._sources.sample_keys import begin_exception, end_exception, samples_of
from .._types import Args, Function, Kwargs
from . import compiled_stock
from .fallback import IN_STOCK
from .override import Serving, may_draw, prepare_torch


class _Mode(StockMode, Serving):
    """Dynamo guards on the modes, so a compiled function is compiled again under this one."""

    def __init__(self) -> None:
        super().__init__(None, True)

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if not is_dynamo_compiling():
            with marking_stock(IN_STOCK):
                return Serving.__torch_function__(self, func, types, args, kwargs)
        if may_draw(func):
            return compiled_stock.trace(func, args, kwargs or {})
        return Serving.__torch_function__(self, func, types, args, kwargs)


class _Block:
    def __init__(self) -> None:
        self._mode = _Mode()

    def __enter__(self) -> None:
        if samples_of() is not None:
            begin_exception("torchrand.stock")
        self._mode.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._mode.__exit__(kind, error, traceback)
        if samples_of() is not None:
            end_exception()

    def __reduce__(self) -> tuple[object, ...]:
        return stock, ()


def stock() -> contextlib.AbstractContextManager[None]:
    """Makes a context in which this thread's stock calls are stock's own, with stock's values.

    It holds under `enable`, `override` and `patch`, in compiled code, and when one of torch's
    checkpoints recomputes the calls. torchrand's own draws in it follow no block further out, and
    use torch's generator. So inside `per_sample` it marks the draws that are meant not to be the
    sample's, and these are not counted.

    Returns:
        The context manager.

    Example:
        >>> expected = torch.rand(3, generator=torch.manual_seed(1))
        >>> with tr.override(), tr.stock():
        ...     x = torch.rand(3, generator=torch.manual_seed(1))
        >>> torch.equal(x, expected)
        True
    """
    prepare_torch()
    return _Block()
