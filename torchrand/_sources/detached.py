"""Refuses a recomputation that is detached from its forward, and so cannot be replayed.

GradCache runs a forward without gradients, and again from a gradient hook. A pipeline may run it in
one autograd Function, and again in another. Both restore torch's generator during backward with no
replay running, which is how they are known. A program may also restore that generator by hand, and
expect a `per_sample` block to repeat its draws, though a block goes on counting.
"""

from __future__ import annotations

import collections
import threading
import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._torch import private
from .overrides import overrides
from .regions import refusal

_CURE = (
    "Draw from keys, or from torch's seed under torchrand.enable() with no block around the "
    "forward; or use a checkpoint that recomputes in its own backward"
)
# The saved states of torch's generator that were followed by a draw which a block served.
_before_blocks = WeakTensorKeyDictionary()
# The tally of the `per_sample` block that drew next, for each saved state.
_next_tallies = WeakTensorKeyDictionary()


class _Thread(threading.local):
    saved: weakref.ref[Tensor] | None = None  # the state that was last saved, until the next draw
    restored_at: object = None
    rewound: tuple[object, object] | None = None  # such a state's tally, and when it was restored

    def __init__(self) -> None:
        self.before_counting: collections.deque[weakref.ref[Tensor]] = collections.deque(maxlen=4)


_thread = _Thread()


def moment() -> object:
    """What stays the same while backward runs one node and its hooks. Outside one it is None."""
    return None if private.backward_id() == -1 else (private.backward_id(), private.node_number())


def note_saving(state: Tensor) -> None:
    _thread.saved = weakref.ref(state) if overrides() else None
    _thread.before_counting.append(weakref.ref(state))


def note_rewinding(state: Tensor) -> None:
    """Says that code outside torch has restored a state, and that no replay is running."""
    tally = _next_tallies.get(state) if isinstance(state, Tensor) else None
    _thread.rewound = None if tally is None else (tally, moment())


def note_counting(tally: object) -> None:
    """Says that the `per_sample` block with this tally makes a new draw."""
    thread = _thread
    while thread.before_counting:
        if (state := thread.before_counting.pop()()) is not None:
            _next_tallies[state] = tally
    if thread.rewound is not None:
        rewound, thread.rewound = thread.rewound, None
        if rewound == (tally, moment()):
            raise RuntimeError(
                "torchrand.per_sample: torch's generator was put back so as to repeat a forward, "
                "as GradCache does, but a block goes on counting and would give other masks. Run "
                "each pass in a new per_sample(key, ids), which repeats them. To shield other "
                "draws and repeat nothing, use torch.random.fork_rng"
            )


def awaits_a_draw() -> bool:
    return _thread.saved is not None


def note_draw(is_in_autograd: bool) -> None:
    """Says that a block serves a draw. One that autograd has seen is not made again by a hook."""
    saved, _thread.saved = _thread.saved, None
    if saved is not None and (state := saved()) is not None and not is_in_autograd:
        _before_blocks[state] = True


def note_restoring(state: Tensor) -> None:
    """For a backward in which no replay is running."""
    _thread.restored_at = moment()
    if isinstance(state, Tensor) and state in _before_blocks:
        finding = "backward is recomputing a forward apart from it, and so outside its blocks"
        raise refusal(finding, _CURE)


def refuse_generator(set_at: object) -> None:
    """For a Generator's draw in such a backward. One that was set there is the program's affair."""
    if torch.is_grad_enabled() and _thread.restored_at == moment() != set_at:
        finding = "backward is recomputing a forward apart from it, and cannot replay a Generator"
        raise refusal(finding, _CURE)
