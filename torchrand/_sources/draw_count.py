"""Counts the draws of each `per_sample` block. Every thread has its own stack of counts.

Compiled code reaches the stack through operators, and saves each number that backward needs.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._arguments.warning import warn_once
from .._operators.library import define_side_effect
from .._torch import compiler
from .stray_draws import Watch
from .tracing import anchor, define_in_order, in_order, pin, saved_key


class Count:
    """One pass through a block. A checkpoint's recomputation has one with no `watch`."""

    def __init__(self, drawn: int, watch: Watch | None) -> None:
        self.drawn, self.watch, self.used_ids = drawn, watch, False
        self.outer = _of_task.get()
        self.keys_ahead: dict[int, Tensor] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.counts: list[Count] = []


_thread = _Thread()
# The asyncio tasks of a thread share its modes, and so its blocks. This tells whose a block is.
_of_task: contextvars.ContextVar[Count | None] = contextvars.ContextVar("count", default=None)


def _forget_in_child() -> None:
    _thread.counts.clear()
    _of_task.set(None)


os.register_at_fork(after_in_child=_forget_in_child)


def interleaved() -> RuntimeError:
    return RuntimeError(
        "torchrand.per_sample: another task or generator ran while a block was open. Do not await "
        "or yield inside one"
    )


def _push(count: Count) -> None:
    _thread.counts.append(count)
    _of_task.set(count)


def _pop() -> Count:
    counts, own = _thread.counts, _of_task.get()
    count = own if own is not None and own in counts else counts[-1]
    counts.remove(count)
    _of_task.set(count.outer)
    return count


def _begin(_: object = None) -> Tensor:
    watch = Watch()
    _push(Count(0, watch))
    return watch.states[0]


def _count(uses_ids: bool) -> int:
    count = _of_task.get()
    if count is None or _thread.counts[-1:] != [count]:
        raise interleaved()
    if count.watch is not None:
        count.watch.check_seed()
    count.used_ids |= uses_ids
    count.drawn += 1
    return count.drawn - 1


def _end(_: object = None) -> None:
    count = _pop()
    if count.watch is not None:
        count.watch.check()
    if count.drawn and not count.used_ids:
        message = (
            "torchrand.per_sample: no draw in this block had a batch axis, so its ids changed "
            "nothing. To augment one item at a time, use torchrand.data.seeded, with a key for "
            "each. For a collator that mixes samples, give the loader per_sample_collate=False"
        )
        warn_once("per_sample", message)


_STATE_BYTES = len(torch.default_generator.get_state())
# Exported programs name these three, so they keep their schemas. Nothing reads the state.
_begin_counting = define_in_order(
    "_begin_counting(Tensor anchor) -> Tensor",
    lambda anchor: _begin().clone(),
    lambda anchor: anchor.new_empty(_STATE_BYTES, dtype=torch.uint8),
)
_count_draw = define_in_order(
    "_count_draw(Tensor anchor) -> Tensor",
    lambda anchor: anchor.new_full((), _count(True), dtype=torch.int64),
    lambda anchor: anchor.new_empty((), dtype=torch.int64),
    torch.Tag.nondeterministic_seeded,
    saved=True,
)
_end_counting = define_side_effect("_end_counting(Tensor state)", _end)
in_order.append(_end_counting)


def begin() -> None:
    if compiler.is_compiling():
        pin(_begin_counting(anchor()))
    else:
        _begin()


def next_number(uses_ids: bool = True) -> int | Tensor:
    """How many draws came before this one: an int, or in compiled code a tensor."""
    return saved_key(_count_draw, False) if compiler.is_compiling() else _count(uses_ids)


def keys_ahead() -> dict[int, Tensor]:
    """Where the innermost block keeps its samples' keys for the next draws, by their numbers."""
    return _thread.counts[-1].keys_ahead


def end() -> None:
    if compiler.is_compiling():
        _end_counting(anchor())
    else:
        _end()


def abandon() -> None:
    """Ends a block that has raised, and so needs no other error."""
    if compiler.is_compiling():
        _end_counting(anchor())
    else:
        _pop()


def check_generator(culprit: str = "something") -> None:
    """Raises if torch's generator has moved since the innermost block last allowed it to."""
    for count in _thread.counts[-1:]:
        if count.watch is not None:
            count.watch.check(culprit)


def allow_generator() -> None:
    """Tells this thread's blocks that the draws so far were meant to move torch's generator."""
    for count in _thread.counts:
        if count.watch is not None:
            count.watch.allow()


def replaying() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes contexts in which the count starts from what it is now."""
    drawn = _thread.counts[-1].drawn if _thread.counts else 0

    @contextlib.contextmanager
    def replay() -> Iterator[None]:
        _push(Count(drawn, None))
        try:
            yield
        finally:
            _pop()

    return replay
