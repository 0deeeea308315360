"""Seeing torch's checkpoint recompute, and changing what it recomputes. It has no hook for either.

A slip here would give wrong gradients in silence, so each is tried on a tiny checkpoint first.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from . import private
from .lookup import isolated, require, unsupported

Function = Callable[..., Any]


def _answers(question: Callable[[], object]) -> list[object]:
    """What `question` gives inside each kind of checkpoint: in forward, and then in backward."""
    answers = []

    def region(x: torch.Tensor) -> torch.Tensor:
        answers.append(question())
        return x.sin()

    checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)  # its wrapper imports Dynamo
    for reentrant in (False, True):
        x = torch.ones((), device="cpu", requires_grad=True)
        checkpoint(region, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
    return answers


def _is_called_by_recomputation() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_torchs = code.co_filename == torch.utils.checkpoint.__file__
        if is_torchs and code.co_name in ("recompute_fn", "backward"):
            return True
        frame = frame.f_back
    return False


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


def wrap_checkpointed(wrap: Callable[[Function], Function]) -> None:
    """From now on, torch's checkpoints run and recompute wrap(function)."""
    feature, name = "torchrand.override", "_checkpoint_without_reentrant_generator"
    name += "_impl" if hasattr(torch.utils.checkpoint, name + "_impl") else ""  # in newer versions
    steps: Function = require(feature, f"torch.utils.checkpoint:{name}")
    reentrant = require(feature, "torch.utils.checkpoint:CheckpointFunction")
    apply, wrapped = reentrant.apply, []

    def noted(function: Function) -> Function:
        if getattr(function, "__module__", None) == __name__:
            wrapped.append(function)
        return wrap(function)

    # The composable checkpoint has its own reference, if it was imported before now.
    for module in ("torch.utils.checkpoint", "torch.distributed._composable.checkpoint_activation"):
        if module in sys.modules and vars(sys.modules[module]).get(name) is steps:
            setattr(sys.modules[module], name, lambda f, *a, **k: steps(noted(f), *a, **k))
    reentrant.apply = staticmethod(lambda f, *a: apply(noted(f), *a))
    isolated(lambda: _answers(lambda: None))
    if len(wrapped) < 2:
        raise unsupported(feature, "a checkpoint's recomputation cannot be reached")
