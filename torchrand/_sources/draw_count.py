"""Counts the draws of each `per_sample` block. Every thread has its own stack of counts.

Compiled code reaches the stack through operators, and saves each number that backward needs.
"""

from __future__ import annotations

import contextvars
import os
import threading

import torch
from torch import Tensor

from .._arguments.warning import warn_once
from .._operators.library import define_side_effect
from .._torch import compiler
from . import detached, replay
from .regions import not_restored
from .stray_draws import Watch
from .tracing import anchor, define_in_order, in_order, pin, saved_key


class Tally:
    """How many draws a block has made in all its passes. Compiled code leaves a tensor here."""

    def __init__(self, drawn: int | Tensor = 0) -> None:
        self.drawn = drawn


class Count:
    """One pass through a block."""

    def __init__(self, tally: Tally) -> None:
        self.tally, self.watch, self.outer = tally, Watch(), _of_task.get()
        self.has_drawn = self.used_ids = False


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


def _pop() -> Count:
    counts, own = _thread.counts, _of_task.get()
    count = own if own is not None and own in counts else counts[-1]
    counts.remove(count)
    _of_task.set(count.outer)
    return count


def _begin(tally: Tally) -> Tensor:
    count = Count(tally)
    _thread.counts.append(count)
    _of_task.set(count)
    return count.watch.state


def _next(uses_ids: bool) -> int:
    count = _of_task.get()
    if count is None or _thread.counts[-1:] != [count]:
        raise not_restored() if replay.is_replaying() else interleaved()
    count.watch.check_seed()
    detached.note_counting(count.tally)
    count.has_drawn = True
    count.used_ids |= uses_ids
    number = int(count.tally.drawn)
    count.tally.drawn = number + 1
    return number


def count_draw(uses_ids: bool) -> int:
    """Counts a draw in eager code, and says how many came before it."""
    replay.note_draw_in_block()
    return replay.recall(Count, None, lambda: _next(uses_ids))


def _end(_: object = None) -> None:
    count = _pop()
    count.watch.check()
    if replay.foreign_functions_begun() != count.watch.functions:
        replay.erase_tickets()
    if count.has_drawn and not count.used_ids:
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
    lambda anchor: _begin(Tally()).clone(),
    lambda anchor: anchor.new_empty(_STATE_BYTES, dtype=torch.uint8),
)
_count_draw = define_in_order(
    "_count_draw(Tensor anchor) -> Tensor",
    lambda anchor: anchor.new_full((), count_draw(True), dtype=torch.int64),
    lambda anchor: anchor.new_empty((), dtype=torch.int64),
    torch.Tag.nondeterministic_seeded,
)
_end_counting = define_side_effect("_end_counting(Tensor state)", _end)
in_order.append(_end_counting)


def _resume(drawn: Tensor) -> None:
    _thread.counts[-1].tally.drawn = int(drawn)


# These two carry a block's tally into a compiled pass, and out of it.
_resume_counting = define_side_effect("_resume_counting(Tensor drawn)", _resume)
in_order.append(_resume_counting)
_draws_so_far = define_in_order(
    "_draws_so_far(Tensor anchor) -> Tensor",
    lambda anchor: anchor.new_full((), int(_thread.counts[-1].tally.drawn), dtype=torch.int64),
    lambda anchor: anchor.new_empty((), dtype=torch.int64),
)


def begin(tally: Tally) -> None:
    if not compiler.is_compiling():
        _begin(tally)
        return
    pin(_begin_counting(anchor()))
    _resume_counting(torch.zeros((), dtype=torch.int64, device="cpu") + tally.drawn)


def next_number(uses_ids: bool = True) -> int | Tensor:
    """How many draws came before this one: an int, or in compiled code a tensor."""
    return saved_key(_count_draw, False) if compiler.is_compiling() else count_draw(uses_ids)


def end(tally: Tally, is_checked: bool) -> None:
    """A block that has raised needs no other error, and so is not checked."""
    if compiler.is_compiling():
        tally.drawn = _draws_so_far(anchor())
        _end_counting(tally.drawn)  # whose argument keeps inductor from counting later
    elif is_checked:
        _end()
    else:
        _pop()


def forget(tally: Tally) -> None:
    """Ends any pass that an interrupt has left half begun or half ended."""
    while _thread.counts and _thread.counts[-1].tally is tally:
        _of_task.set(_thread.counts.pop().outer)


def check_generator(culprit: str = "something") -> None:
    """Raises if torch's generator has moved since the innermost block last allowed it to."""
    for count in () if replay.is_replaying() else _thread.counts[-1:]:
        count.watch.check(culprit)


def allow_generator() -> None:
    """Tells this thread's blocks that the draws so far were meant to move torch's generator."""
    for count in _thread.counts:
        count.watch.allow()
