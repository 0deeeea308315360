"""Finding the blocks that decide the source of stock calls: `override`, `stock` and their kin."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._arguments.warning import warn_once
from .._torch import private
from .._types import Args, Function, Kwargs


class Override(TorchFunctionMode):
    """A mode that has stock calls draw from `generator`, or for None from the default source."""

    generator: Any = None

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return func(*args, **(kwargs or {}))


class StockMode(Override):
    """The mode of `torchrand.stock`."""


class _Thread(threading.local):
    in_stock = False  # a mode is off while it handles a call, so StockMode leaves this mark


marks = _Thread()


class marking_stock:
    """Marks the calls inside as having passed through a StockMode, or as not having."""

    def __init__(self, in_stock: bool) -> None:
        self.in_stock = in_stock

    def __enter__(self) -> None:
        self.before, marks.in_stock = marks.in_stock, self.in_stock

    def __exit__(self, *_: object) -> None:
        marks.in_stock = self.before


def is_marked_stock() -> bool:
    return not is_dynamo_compiling() and marks.in_stock


def overrides() -> list[Override]:
    """The active Override modes, outermost first. It is quick when there are none."""
    if not private.in_function_mode():
        return []
    return [mode for mode in private.function_modes() if isinstance(mode, Override)]


def _replace_modes(modes: Sequence[TorchFunctionMode]) -> None:
    """The base class's methods only pop and push, whatever a subclass's do."""
    for mode in private.function_modes():
        TorchFunctionMode.__exit__(mode, None, None, None)
    for mode in modes:
        TorchFunctionMode.__enter__(mode)


def remove_overrides(which: Callable[[Override], bool]) -> None:
    """Takes some of this thread's Override modes off its stack, wherever they are in it."""
    modes = private.function_modes()
    _replace_modes([mode for mode in modes if not (isinstance(mode, Override) and which(mode))])


@contextlib.contextmanager
def set_aside(which: Callable[[Override], bool]) -> Iterator[None]:
    """Turns off some of this thread's Override modes."""
    before = private.function_modes()
    remove_overrides(which)
    try:
        yield
    finally:
        _replace_modes(before)


def in_stock_block() -> bool:
    """Whether this call is inside `torchrand.stock`."""
    if is_marked_stock():
        return True
    return private.in_function_mode() and any([isinstance(x, StockMode) for x in overrides()])


def active_override() -> Override | None:
    """The Override that a stock call would meet first, or None."""
    found = overrides()
    return found[-1] if found else None


def warn_of_default_source(function: str) -> None:
    """torchrand's own calls ignore an override's generator, which their caller may not expect."""
    override = active_override()
    if override is not None and override.generator is not None:
        warn_once(
            function,
            f"torchrand.{function} draws from the default source, and not from the generator of "
            "the override or patch around it. Give it, or its layer, that generator as generator=",
        )
