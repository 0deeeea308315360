"""Finds the draws that go round `per_sample`, as TorchScript's do, by watching other generators.

A block takes nothing from torch's generators, Python's or NumPy's. So if one has moved, either some
draw was not made the sample's own, or another thread drew.
"""

import torch

from .._arguments.warning import warn_once
from .global_generators import TORCHS, other_threads, states
from .replay import foreign_functions_begun

_GPUS = "a GPU's generator"
_CURE = "If this is meant, make the call inside torchrand.stock()"
_FINDINGS = {
    TORCHS: f"seeded {TORCHS}, or made a draw from it that is not the sample's own. TorchScript, "
    "C++ and other threads can do that",
    _GPUS: f"drew from {_GPUS}, so its values depend on the batch. Another library's kernel can do "
    "that, such as flash-attn's with dropout: use torch's attention in its place",
}


class StrayDraw(RuntimeError):
    """A generator has moved during a block."""


def _states() -> dict[str, object]:
    found = states()
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        found[_GPUS] = tuple([each.get_offset() for each in torch.cuda.default_generators])
    return found


class Watch:
    """The states that the generators may have during a block. `fork_rng` returns to one."""

    def __init__(self) -> None:
        self.threads, self.functions = other_threads(), foreign_functions_begun()
        self.allowed: dict[str, list[object]] = {}
        self.seeds: set[int] = set()
        self.allow()

    def allow(self) -> None:
        generator = torch.default_generator
        self.state, self.seed = generator.get_state(), generator.initial_seed()
        self.seeds.add(self.seed)
        for name, state in _states().items():
            if state not in self.allowed.setdefault(name, []):
                self.allowed[name].append(state)

    def check_seed(self) -> None:
        """A check that is quick enough for every draw."""
        if torch.default_generator.initial_seed() not in self.seeds:
            self.check()

    def check(self, culprit: str = "something") -> None:
        moved = [
            name for name, now in _states().items() if now not in self.allowed.get(name, [now])
        ]
        if not moved:
            return
        is_seeded = torch.default_generator.initial_seed() != self.seed
        if is_seeded and foreign_functions_begun() != self.functions:
            return self.allow()  # reversible layers seed torch, so as to recompute
        finding = f"drew from {moved[0]} or seeded it, so its values depend on the batch"
        message = f"torchrand.per_sample: {culprit} {_FINDINGS.get(moved[0], finding)}. {_CURE}"
        if culprit == "something" and other_threads() != self.threads:
            self.allow()
            warn_once("per_sample's watch", f"{message}. If it was another thread, all is well")
        else:
            torch.default_generator.set_state(self.state)
            raise StrayDraw(message)
