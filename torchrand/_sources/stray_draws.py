"""Finds the draws that go round `per_sample`, as TorchScript's do, by watching torch's generator.

A block takes nothing from that generator. So if it has moved, either some draw was not made the
sample's own, or another thread drew.
"""

import contextlib
import threading
import time

import torch
from torch import Tensor

from .._arguments.warning import warn_once
from .._torch import private


def _is_same(one: Tensor, other: Tensor) -> bool:
    unwatched = private.no_dispatch_modes if private.dispatch_modes() else contextlib.nullcontext
    with private.no_function_modes(), unwatched():
        return one.equal(other)


def _other_threads() -> dict[int, int]:
    """The CPU time that each has used. A pool's idle threads, such as inductor's, drew nothing."""
    times = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id is not None:
            # Linux's clock for a thread. pthread_getcpuclockid may crash if that has just ended.
            with contextlib.suppress(OSError):
                times[thread.native_id] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return times


class Watch:
    """The states that torch's CPU generator may have during a block. `fork_rng` returns to one."""

    def __init__(self) -> None:
        self.threads = _other_threads()
        self.states: list[Tensor] = []
        self.seeds: set[int] = set()
        self.allow()

    def allow(self) -> None:
        self.states.append(torch.default_generator.get_state())
        self.seeds.add(torch.default_generator.initial_seed())

    def check_seed(self) -> None:
        """A check that is quick enough for every draw."""
        if torch.default_generator.initial_seed() not in self.seeds:
            self.check()

    def check(self, culprit: str = "something") -> None:
        state = torch.default_generator.get_state()
        if any(_is_same(state, each) for each in reversed(self.states)):
            return
        message = (
            f"torchrand.per_sample: {culprit} seeded torch's generator, or made a draw from it "
            "that is not the sample's own. TorchScript, C++ and other threads can do that"
        )
        if culprit == "something" and _other_threads() != self.threads:
            self.allow()
            warn_once("per_sample's watch", f"{message}. If it was another thread, all is well")
        else:
            torch.default_generator.set_state(self.states[-1])
            raise RuntimeError(message)
