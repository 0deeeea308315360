"""Lets a checkpoint's recomputation see each generator as the first run did, or refuses it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from . import _private


def _state_of(generator: Any) -> Any:
    return generator.get_state() if isinstance(generator, torch.Generator) else generator._state


def _put(generator: Any, state: Any) -> None:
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
        with _private.no_dispatch_modes():  # a selective checkpoint counts the operators it sees
            present = {generator: _state_of(generator) for generator in self.states}
            _runs.append(run)
            for generator, state in self.states.items():
                _put(generator, state.clone())
        try:
            yield
        finally:
            _runs.remove(run)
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


_runs: list[_Run] = []  # of every thread


def is_watching() -> bool:
    return bool(_runs)


def before_use(generator: Any) -> None:
    """Records a generator, torchrand's or torch's, that is about to be read or changed."""
    thread, runs = threading.get_ident(), list(_runs)
    replaying = any(run.replaying and run.thread == thread for run in runs)
    if not replaying and _private.recomputing():
        raise RuntimeError(
            "torchrand: torch's checkpoint cannot replay a generator, so the gradients would be "
            "wrong. Use torchrand.checkpoint, a key, or the default source"
        )
    for run in runs if generator is not None else ():
        if generator in run.tape.states:
            run.disturbed |= run.thread != thread and not replaying
        elif run.thread == thread and not run.replaying:
            with _private.no_dispatch_modes():
                run.tape.states[generator] = _state_of(generator).clone()
