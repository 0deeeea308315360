"""Counts the draws of a `per_sample` block, in the seed of torch's CPU generator.

Every checkpoint restores that generator, and so the count. Nothing is drawn from it inside the
block: if it has moved, some draw was not made the sample's own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._operators.library import define_side_effect
from .._torch import compiler, private
from .tracing import anchor, compiled_key, define_in_order, in_order

_FIRST = 0x5A3F1E << 32  # the seed that counts no draws yet. A user's is unlikely to be near it.


def count_so_far(culprit: str = "something") -> int:
    """Returns the number of the block's draws so far. It raises if anything moved the generator."""
    generator = torch.default_generator
    seed, state = generator.initial_seed(), generator.get_state()
    unwatched = private.no_dispatch_modes if private.dispatch_modes() else contextlib.nullcontext
    with private.no_function_modes(), unwatched():
        if 0 <= seed - _FIRST < 2**32 and state.equal(generator.manual_seed(seed).get_state()):
            return seed - _FIRST
    generator.set_state(state)
    raise RuntimeError(
        f"torchrand.per_sample: {culprit} seeded torch's generator, or made a draw from it that is "
        "not the sample's own. TorchScript, C++ and other threads can do that, and so can a "
        "checkpoint with preserve_rng_state=False"
    )


def _begin(_: object = None) -> Tensor:
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(_FIRST)
    return state


def _count() -> int:
    number = count_so_far()
    torch.default_generator.manual_seed(_FIRST + number + 1)
    return number


def _end(state: Tensor) -> None:
    try:
        count_so_far()
    finally:
        torch.default_generator.set_state(state)


_STATE_BYTES = len(torch.default_generator.get_state())
_begin_counting = define_in_order(
    "_begin_counting(Tensor anchor) -> Tensor",
    _begin,
    lambda anchor: anchor.new_empty(_STATE_BYTES, dtype=torch.uint8),
)
_count_draw = define_in_order(
    "_count_draw(Tensor anchor) -> Tensor",
    lambda anchor: anchor.new_full((), _count(), dtype=torch.int64),
    lambda anchor: anchor.new_empty((), dtype=torch.int64),
    torch.Tag.nondeterministic_seeded,
)
_end_counting = define_side_effect("_end_counting(Tensor state)", _end)
in_order.append(_end_counting)


def begin() -> Tensor:
    """Returns the state that `end` or `abandon` puts back."""
    return _begin_counting(anchor()) if compiler.is_compiling() else _begin()


def next_number() -> int | Tensor:
    """How many draws came before this one: an int, or in compiled code a tensor."""
    return compiled_key(_count_draw, False) if compiler.is_compiling() else _count()


def end(state: Tensor) -> None:
    (_end_counting if compiler.is_compiling() else _end)(state)


def abandon(state: Tensor) -> None:
    """Ends a block that has raised, and so needs no other error."""
    torch.default_generator.set_state(state)


class Pause:
    """Gives the generator the last state of `outside`, until `end` stores it and counts on."""

    def __init__(self, outside: list[Tensor]) -> None:
        if torch.compiler.is_dynamo_compiling():  # a graph's draws would not stay inside the pause
            compiler.break_graph("torchrand.stock cannot be compiled inside torchrand.per_sample")
        self.outside, self.count = outside, count_so_far()
        torch.default_generator.set_state(outside[-1])

    def end(self) -> None:
        self.outside[-1] = torch.default_generator.get_state()
        torch.default_generator.manual_seed(_FIRST + self.count)


def replaying(outside: list[Tensor]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes contexts in which a Pause starts from the state that it would start from now."""
    state = outside[-1]

    @contextlib.contextmanager
    def replay() -> Iterator[None]:
        outside.append(state)
        try:
            yield
        finally:
            outside.pop()

    return replay
