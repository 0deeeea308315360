"""Replaying a torch.Generator, whether torchrand's function or stock's names it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from .._kernels.native import entry
from .._torch import private
from . import replay

T = TypeVar("T")


class _Source(int):
    """A generator's address, since a kernel is given a new Python object for it each time."""

    generator: torch.Generator  # which keeps that address taken


class _Thread(threading.local):
    drawing_from: _Source | None = None  # one draw may pass through several of our kernels


_thread = _Thread()


def is_default(generator: torch.Generator) -> bool:
    return private.address_of(generator) == private.address_of(torch.default_generator)


def as_in_forward(generator: torch.Generator, draw: Callable[[], T]) -> T:
    """Calls `draw`. In a recomputation, the generator has the state that it had in forward."""
    if not entry.may_be_replayed():
        return draw()
    source, outer = _Source(private.address_of(generator)), _thread.drawing_from
    if source == outer or is_default(generator):
        return draw()
    source.generator, present = generator, generator.get_state()
    state = replay.recall(source, None, lambda: present)
    # If the states are equal, the program has put the generator back, and expects it to move.
    is_swapped = state is not present and private.bytes_of(state) != private.bytes_of(present)
    try:
        _thread.drawing_from = source
        if is_swapped:
            generator.set_state(state)
        return draw()
    finally:
        _thread.drawing_from = outer
        if is_swapped:
            generator.set_state(present)
