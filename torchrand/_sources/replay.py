"""Lets a checkpoint's recomputation see each generator as the first run did, or refuses it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .._torch import private
from .._torch.checkpoints import recomputing


def _state_of(generator: Any) -> torch.Tensor:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    generator._follow_stream()
    return generator._state


def _put(generator: Any, state: torch.Tensor) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        generator._state = state


class Tape:
    """The state that each generator had when one checkpointed call first used it."""

    def __init__(self) -> None:
        self.states: dict[Any, torch.Tensor] = {}
        self.recorded = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        run, self.recorded = _Run(self, replaying=self.recorded), True
        with private.no_dispatch_modes():  # a selective checkpoint counts the operators it sees
            present = {generator: _state_of(generator) for generator in self.states}
            running_tapes.append(run)
            for generator, state in self.states.items():
                _put(generator, state.clone())
        try:
            yield
        finally:
            running_tapes.remove(run)
            for generator, state in present.items():
                _put(generator, state)
            if run.disturbed:
                raise RuntimeError(
                    "torchrand.checkpoint: another thread drew from a generator that it replays, "
                    "so the gradients would be wrong. Give each thread its own, from split()"
                )


class _Run:
    def __init__(self, tape: Tape, replaying: bool) -> None:
        self.tape, self.replaying, self.thread = tape, replaying, threading.get_ident()
        self.disturbed = False


running_tapes: list[_Run] = []  # of every thread


def _forget_other_threads() -> None:
    running_tapes[:] = [run for run in running_tapes if run.thread == threading.get_ident()]


os.register_at_fork(after_in_child=_forget_other_threads)


_trusted: ContextVar[object] = ContextVar("trusted", default=False)


@contextlib.contextmanager
def trusting(generator: torch.Generator) -> Iterator[None]:
    """Lets any checkpoint's recomputation use this generator, as it may in stock.

    A stock program that does so seeds or restores the generator itself.
    """
    token = _trusted.set(generator)
    try:
        yield
    finally:
        _trusted.reset(token)


def _is_replaying() -> bool:
    return any(run.replaying and run.thread == threading.get_ident() for run in list(running_tapes))


def note_on_tapes(generator: object) -> None:
    """Records a generator, torchrand's or torch's, that is about to be read or changed."""
    thread = threading.get_ident()
    for run in list(running_tapes) if generator not in (None, torch.default_generator) else ():
        if generator in run.tape.states:
            run.disturbed |= run.thread != thread and not _is_replaying()
        elif run.thread == thread and not run.replaying:
            with private.no_dispatch_modes():
                run.tape.states[generator] = _state_of(generator).clone()


def before_use(generator: object) -> None:
    """As `note_on_tapes`, and refuses a recomputation that no tape replays."""
    if generator is not _trusted.get() and recomputing() and not _is_replaying():
        raise RuntimeError(
            "torchrand: torch's checkpoint cannot replay a generator, so the gradients would be "
            "wrong. Use torchrand.checkpoint, a key, or the default source"
        )
    note_on_tapes(generator)
