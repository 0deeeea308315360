"""Finding the blocks that decide the source of stock calls: `override`, `stock` and their kin."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._arguments.errors import SourceMismatch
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

    was_compiled = False  # whether any graph holds a draw that was traced under one


class _Thread(threading.local):
    # Why the call that this thread is inside is stock's, or None. No draw in such a call is served.
    # A mode is off while it handles a call, so this is also how the others learn of a StockMode.
    reason: str | None = None
    replays_named = False  # whether it is inside torchrand.checkpoint, under `enable`
    # In a backward that runs in its forward's blocks, says whether those are off for now.
    is_idle: Callable[[], bool] = bool
    replayed: Sequence[Override] = ()


marks = _Thread()


class marking_stock:
    """Marks the calls inside as stock's for this reason, or for None takes the mark away."""

    def __init__(self, reason: str | None) -> None:
        self.reason = reason

    def __enter__(self) -> None:
        self.before, marks.reason = marks.reason, self.reason

    def __exit__(self, *_: object) -> None:
        marks.reason = self.before


def is_marked_stock() -> bool:
    return not is_dynamo_compiling() and marks.reason is not None


def overrides() -> list[Override]:
    """The active Override modes, outermost first. It is quick when there are none."""
    if not private.in_function_mode():
        return []
    found = [mode for mode in private.function_modes() if isinstance(mode, Override)]
    if is_dynamo_compiling() or not marks.replayed:
        return found
    return [mode for mode in found if not is_off(mode)]


def is_off(mode: Override) -> bool:
    """Whether backward is making a draw of its own, which this block of its forward's must miss."""
    return mode in marks.replayed and mode.generator is not None and marks.is_idle()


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


def set_aside(which: Callable[[Override], bool]) -> contextlib.AbstractContextManager[None]:
    """Turns off some of this thread's Override modes."""
    return _without(which) if private.function_modes() else contextlib.nullcontext()


@contextlib.contextmanager
def _without(which: Callable[[Override], bool]) -> Iterator[None]:
    before = private.function_modes()
    remove_overrides(which)
    try:
        yield
    finally:
        _replace_modes(before)


@contextlib.contextmanager
def only(modes: Sequence[Override], is_idle: Callable[[], bool]) -> Iterator[None]:
    """Puts a forward's modes in place of this thread's. They are off whenever `is_idle()`."""
    stack, before = private.function_modes(), (marks.replayed, marks.is_idle)
    try:
        marks.replayed, marks.is_idle = modes, is_idle
        _replace_modes([*[mode for mode in stack if not isinstance(mode, Override)], *modes])
        yield
    finally:
        marks.replayed, marks.is_idle = before
        _replace_modes(stack)


def in_stock_block() -> bool:
    """Whether this call is inside `torchrand.stock`, or inside a call that was left to stock."""
    if is_marked_stock():
        return True
    return private.in_function_mode() and any([isinstance(x, StockMode) for x in overrides()])


def active_override() -> Override | None:
    """The Override that a stock call would meet first, or None."""
    found = overrides()
    return found[-1] if found else None


def overriding_generator() -> Any:
    """The generator of the `override` or `patch` around a draw that names no source, or None."""
    override = active_override()
    return None if override is None or is_marked_stock() else override.generator


def generator_without_rows(function: str) -> Any:
    """As `overriding_generator`, for a draw to which a list would add a dimension unasked."""
    generator = overriding_generator()
    if isinstance(generator, (list, tuple)):
        raise SourceMismatch(
            f"torchrand.{function} has no rows for the list of generators of the override or patch "
            "around it. Name its generator or key"
        )
    return generator
