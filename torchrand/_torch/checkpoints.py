"""Seeing torch's checkpoint recompute, and changing what it recomputes. It has no hook for either.

A slip here would give wrong gradients in silence, so each is tried on a tiny checkpoint first.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable

import torch.utils.checkpoint

from .._types import Function
from . import frames, private
from .lookup import isolated, require, unsupported
from .patches import Patch, applies

_WRAPPING = "converting a program"


class _Thread(threading.local):
    in_wrapper = is_proving = False


_thread = _Thread()


def _answers(question: Callable[[], object]) -> list[object]:
    """What `question` gives inside each kind of checkpoint: in forward, and then in backward.

    Call it in a new thread, where none of the user's modes or checkpoints is active.
    """
    answers, _thread.is_proving = [], True

    def region(x: torch.Tensor) -> torch.Tensor:
        answers.append(question())
        return x.sin()

    checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)  # its wrapper imports Dynamo
    for reentrant in (False, True):
        x = torch.ones((), device="cpu", requires_grad=True)
        checkpoint(region, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
    return answers


def _is_called_by_recomputation() -> bool:
    return any(
        frame.f_code.co_filename == torch.utils.checkpoint.__file__
        and frame.f_code.co_name in ("recompute_fn", "backward")
        for frame in frames.outwards()
    )


@functools.cache
def _prove_recomputing() -> None:
    if isolated(lambda: _answers(_is_called_by_recomputation)) != [False, True] * 2:
        feature = "drawing from a generator during backward"
        raise unsupported(feature, "a checkpoint's recomputation cannot be recognised")


def recomputing() -> bool:
    """Whether torch's checkpoint is running a function again, however deep the call."""
    if private.backward_id() == -1:
        return False
    _prove_recomputing()
    return _is_called_by_recomputation()


def _wrapped(wrap: Callable[[Function], Function], function: Function) -> Function:
    """Wraps a function, and marks its calls. A proof skips `wrap`, whose lock its caller holds."""
    function = function if _thread.is_proving else wrap(function)

    def run(*args: object, **kwargs: object) -> object:
        before, _thread.in_wrapper = _thread.in_wrapper, True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.in_wrapper = before

    return run


def _first_and_later(first: Function, later: Function) -> Function:
    """A reentrant checkpoint calls the one function that it is given, in both passes."""
    pending = [first]
    return lambda *args: (pending.pop() if pending else later)(*args)


@applies(Patch.CHECKPOINT_RECOMPUTATION)
def wrap_recomputation(wrap: Callable[[Function], Function]) -> None:
    """From now on, torch's checkpoints call wrap(function) in forward, and recompute with that."""
    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" if hasattr(torch.utils.checkpoint, name + "_impl") else ""  # in newer versions
    steps: Function = require(_WRAPPING, f"torch.utils.checkpoint:{name}")
    reentrant = require(_WRAPPING, "torch.utils.checkpoint:CheckpointFunction")
    apply = reentrant.apply

    def wrapped_steps(function: Function, /, *args: object, **kwargs: object) -> object:
        return steps(_wrapped(wrap, function), *args, **kwargs)

    # The composable checkpoint has its own reference, if it was imported before now.
    for module in ("torch.utils.checkpoint", "torch.distributed._composable.checkpoint_activation"):
        if module in sys.modules and vars(sys.modules[module]).get(name) is steps:
            setattr(sys.modules[module], name, wrapped_steps)
    reentrant.apply = staticmethod(lambda f, *a: apply(_first_and_later(f, _wrapped(wrap, f)), *a))


@functools.cache
def prove_wrapping() -> None:
    if isolated(lambda: _answers(lambda: _thread.in_wrapper)) != [False, True] * 2:
        raise unsupported(_WRAPPING, "a checkpoint's recomputation cannot be reached")


def prove_wrapping_if_used() -> None:
    """A checkpoint imports Dynamo, which takes seconds. Until that has happened, none has run."""
    if "torch._dynamo" in sys.modules:
        prove_wrapping()


def recomputes_unwrapped() -> bool:
    """Whether this is the recomputation of a forward from before `wrap_recomputation`."""
    return not _thread.in_wrapper and recomputing()
