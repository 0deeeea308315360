"""Refuses a recomputation that is detached from its forward, and so cannot be replayed.

GradCache runs a forward without gradients, and again from a gradient hook. A pipeline may run it in
one autograd Function, and again in another. Both restore torch's generator during backward with no
replay running, which is how they are known.
"""

from __future__ import annotations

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


class _Thread(threading.local):
    saved: weakref.ref[Tensor] | None = None  # the state that was last saved, until the next draw
    restored_at: object = None


_thread = _Thread()


def moment() -> object:
    """What stays the same while backward runs one node and its hooks. Outside one it is None."""
    return None if private.backward_id() == -1 else (private.backward_id(), private.node_number())


def note_saving(state: Tensor) -> None:
    _thread.saved = weakref.ref(state) if overrides() else None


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
