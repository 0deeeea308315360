"""What a forward that may be recomputed ran under and took, and how a recomputation finds that.

replay.py decides which of these are open in a thread.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _settings
from .._torch import private, tickets
from .overrides import Override, StockMode

# A source, which is None for torch's generator, and the size of a draw or the name of a method.
Use = tuple[Hashable, Hashable]

_AMBIGUOUS = object()
_MOST_UNDER_HOOKS = 2**16  # uses. Hooks that only offload may be open for a whole run.


def refusal(finding: str, cure: str) -> RuntimeError:
    return RuntimeError(f"torchrand: {finding}, so the gradients would be wrong. {cure}")


def not_restored() -> RuntimeError:
    return refusal(
        "an autograd Function's backward is recomputing a draw, but torch's generator is not as it "
        "was at that draw in forward",
        "Have the Function restore it, with torch.set_rng_state or torch.manual_seed (in RevTorch, "
        "pass fix_random_seed=True), and let no other thread draw meanwhile. If the draw is meant "
        "to be a new one, make it under torch.no_grad(), or from a key",
    )


def _comparable(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return value
    with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
        return private.bytes_of(value.cpu())


class Region:
    """A forward that is recomputed from its start, as by torch's checkpoints and by hooks."""

    def __init__(self, is_torchs: bool, modes: list[Override], reason: str | None) -> None:
        self.is_torchs, self.uses = is_torchs, 0
        self.settings, self.modes, self.reason = _settings.current, modes, reason
        self.taken: dict[Use, dict[Hashable, Any]] = {}  # by turn, or for a Function by ticket

    def note(self, use: Use, ticket: Hashable, value: object) -> None:
        """Other libraries' hooks restore torch's generator, so its keys need no note."""
        if not self.is_torchs:
            self.uses += use[0] is not None
            if use[0] is None or self.uses > _MOST_UNDER_HOOKS:
                return
        values = self.taken.setdefault(use, {})
        values[len(values)] = value


class FunctionRegion(Region):
    """The forward of another library's autograd Function, which may recompute in any order."""

    def __init__(
        self,
        wrap_backward: Callable[[FunctionRegion], None],
        modes: list[Override],
        reason: str | None,
    ) -> None:
        super().__init__(False, modes, reason)
        self.tickets: set[Hashable] = set()
        self._wrap_backward: Callable[[FunctionRegion], None] | None = wrap_backward
        if StockMode.was_compiled and any(isinstance(mode, StockMode) for mode in self.modes):
            self.touch()  # such a graph would draw without telling anything of ours

    def touch(self) -> None:
        """Says that forward makes a random call. Backward is left alone unless it does."""
        wrap, self._wrap_backward = self._wrap_backward, None
        if wrap is not None:
            wrap(self)

    def note(self, use: Use, ticket: Hashable, value: object) -> None:
        self.touch()
        values = self.taken.setdefault(use, {})
        if ticket in values and _comparable(values[ticket]) != _comparable(value):
            value = _AMBIGUOUS
        values[ticket] = value
        if use[0] is not None:
            self.tickets.add(ticket)


class Replay:
    """One recomputation of a Region, whose uses come in forward's order."""

    def __init__(self, region: Region) -> None:
        if region.uses > _MOST_UNDER_HOOKS:
            finding = f"saved-tensor hooks recompute more than {_MOST_UNDER_HOOKS} draws at once"
            raise refusal(finding, "Use smaller checkpoints, or torch's own")
        self.region = region
        self._turns: collections.Counter[Use] = collections.Counter()
        self.undo: dict[Hashable, Callable[[], object] | None] = {}  # see replay.before_setting

    def is_idle(self) -> bool:
        """Whether this is a part of backward that recomputes nothing."""
        return False

    def find(self, use: Use, ticket: Hashable) -> Any:
        """What forward took at this use, or None."""
        self._turns[use] += 1
        return self.region.taken[use].get(self._turns[use] - 1)

    def check_new(self, use: Use, value: object) -> None:
        """Judges a kind of draw that forward made too, for which `find` had nothing."""
        if use[0] is not None:
            finding = "a checkpoint's function draws more in backward than it did in forward"
            raise refusal(finding, "Have it make the same draws each time")

    def undo_changes(self) -> None:
        for undo in filter(None, self.undo.values()):
            undo()


class FunctionReplay(Replay):
    """The whole backward of a Function, which may make new draws as well as its forward's."""

    region: FunctionRegion

    def __init__(self, region: FunctionRegion, has_grad: Callable[[], bool]) -> None:
        super().__init__(region)
        self._has_grad, self._had_grad = has_grad, torch.is_grad_enabled()
        self._backward_id, self._others = private.backward_id(), tickets.taken_by_other_threads()
        self._values: dict[Use, set[Hashable]] = {}

    def _is_building_a_graph(self) -> bool:
        """Whether backward has turned gradients on, which is the sign of a recomputation."""
        is_this_backward = private.backward_id() == self._backward_id
        return is_this_backward and not self._had_grad and self._has_grad()

    def is_idle(self) -> bool:
        return not (self._is_building_a_graph() or tickets.peek() in self.region.tickets)

    def find(self, use: Use, ticket: Hashable) -> Any:
        value = self.region.taken[use].get(ticket)
        if value is _AMBIGUOUS:
            raise refusal(
                "an autograd Function's forward drew twice with torch's generator in one state",
                "Give each of its parts a seed of its own, or use torch's checkpoint",
            )
        is_shared = tickets.taken_by_other_threads() != self._others
        if is_shared and value is not None and use[0] is not None:
            finding = "two threads are inside autograd Functions that restore torch's generator"
            raise refusal(finding, "Use torch's checkpoint, or a process for each")
        return value

    def check_new(self, use: Use, value: object) -> None:
        """A Function may have put a generator back by itself, and then the value is forward's."""
        if self._is_building_a_graph():
            if use not in self._values:
                self._values[use] = set(map(_comparable, self.region.taken[use].values()))
            if _comparable(value) not in self._values[use]:
                raise not_restored()
