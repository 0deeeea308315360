"""Replaying a torch.Generator, whether torchrand's function or stock's names it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from .._kernels.native import entry
from .._torch import private
from . import replay

T = TypeVar("T")


@dataclass(frozen=True)
class _Source:
    """A kernel is given a new Python object for a generator each time, so its address names it."""

    address: int
    generator: torch.Generator = field(compare=False)  # which keeps that address taken


class _Thread(threading.local):
    drawing_from: _Source | None = None  # one draw may pass through several of our kernels


_thread = _Thread()


def is_default(generator: torch.Generator) -> bool:
    return private.address_of(generator) == private.address_of(torch.default_generator)


def as_in_forward(generator: torch.Generator, draw: Callable[[], T]) -> T:
    """Calls `draw`. In a recomputation, the generator has the state that it had in forward."""
    if not entry.may_be_replayed() or is_default(generator):
        return draw()
    source = _Source(private.address_of(generator), generator)
    if source == _thread.drawing_from:
        return draw()
    present = generator.get_state()
    state = replay.recall(source, None, lambda: present)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread, "drawing_from", _thread.drawing_from)
        _thread.drawing_from = source
        # If the states are equal, the program has put the generator back, and expects it to move.
        if state is not present and private.bytes_of(state) != private.bytes_of(present):
            stack.callback(generator.set_state, present)
            generator.set_state(state)
        return draw()
