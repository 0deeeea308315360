"""Lets a checkpoint's recomputation see each Generator as the first run did, or refuses it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from . import _private

if TYPE_CHECKING:
    from ._generator import Generator


class Tape:
    """The state that each Generator had when one checkpointed call first used it."""

    def __init__(self) -> None:
        self.states: dict[Generator, Tensor] = {}
        self.recorded = self.replaying = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.replaying, self.recorded = self.recorded, True
        present = {generator: generator._state for generator in self.states}
        with _private.no_dispatch_modes():  # a selective checkpoint counts the operators it sees
            for generator, state in self.states.items():
                generator._state = state.clone()
        _running.tapes.append(self)
        try:
            yield
        finally:
            _running.tapes.pop()
            for generator, state in present.items():
                generator._state = state


class _Running(threading.local):
    def __init__(self) -> None:
        self.tapes: list[Tape] = []


_running = _Running()


def is_watching() -> bool:
    return bool(_running.tapes)


def before_use(generator: Generator | None) -> None:
    """Records a Generator that is about to be read or changed."""
    tapes = _running.tapes
    if _private.recomputing() and not any(tape.replaying for tape in tapes):
        raise RuntimeError(
            "torchrand: torch's checkpoint cannot replay a torchrand.Generator, so the gradients "
            "would be wrong. Use torchrand.checkpoint, a key, or the default source"
        )
    for tape in tapes:
        if generator is not None and not tape.replaying and generator not in tape.states:
            with _private.no_dispatch_modes():
                tape.states[generator] = generator._state.clone()
