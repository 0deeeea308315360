"""Finds the draws that go round `per_sample`, as TorchScript's do, by watching torch's generator.

A block takes nothing from that generator. So if it has moved, either some draw was not made the
sample's own, or another thread drew.
"""

import contextlib
import threading
import time

import torch

from .._arguments.warning import warn_once
from .._torch.tickets import without_ticket
from .replay import foreign_functions_begun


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
        self.threads, self.functions = _other_threads(), foreign_functions_begun()
        self.states: set[bytes] = set()
        self.seeds: set[int] = set()
        self.allow()

    def allow(self) -> None:
        generator = torch.default_generator
        self.state, self.seed = generator.get_state(), generator.initial_seed()
        self.states.add(without_ticket(self.state))
        self.seeds.add(self.seed)

    def check_seed(self) -> None:
        """A check that is quick enough for every draw."""
        if torch.default_generator.initial_seed() not in self.seeds:
            self.check()

    def check(self, culprit: str = "something") -> None:
        if without_ticket(torch.default_generator.get_state()) in self.states:
            return
        is_seeded = torch.default_generator.initial_seed() != self.seed
        if is_seeded and foreign_functions_begun() != self.functions:
            return self.allow()  # reversible layers seed torch, so as to recompute
        message = (
            f"torchrand.per_sample: {culprit} seeded torch's generator, or made a draw from it "
            "that is not the sample's own. TorchScript, C++ and other threads can do that"
        )
        if culprit == "something" and _other_threads() != self.threads:
            self.allow()
            warn_once("per_sample's watch", f"{message}. If it was another thread, all is well")
        else:
            torch.default_generator.set_state(self.state)
            raise RuntimeError(message)
