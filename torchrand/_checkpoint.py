"""Activation checkpointing that replays Generators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from . import _private
from ._replay import Tape


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.utils.checkpoint.checkpoint, whose recomputation also replays torchrand.Generators.

    It takes the same keywords; `use_reentrant` is False by default.
    """
    kwargs.setdefault("use_reentrant", False)
    tape, traced = Tape(), torch.compiler.is_dynamo_compiling()
    before = traced and _private.allow_writes_in_compiled_checkpoint(True)

    def run(*args: Any, **kwargs: Any) -> Any:
        if traced:
            _private.allow_writes_in_compiled_checkpoint(before)  # Dynamo has read it by now
        if torch.compiler.is_dynamo_compiling():
            # Here a Generator is a pure function of its state, so recomputation is right as it is.
            return function(*args, **kwargs)
        with tape.running():
            return function(*args, **kwargs)

    return torch.utils.checkpoint.checkpoint(run, *args, **kwargs)
