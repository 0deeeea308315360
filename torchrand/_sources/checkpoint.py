"""Activation checkpointing that replays Generators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from .._torch import compiler
from .replay import Tape

# What has stock's kernels show a tape the generators that they are given.
watchers: list[Callable[[], None]] = []


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's activation checkpoint, whose recomputation also replays Generators.

    It replays a `torch.Generator` that a stock call names too, under `enable`, `override`, `patch`
    or `per_sample`. Under plain `enable()`, stock's draws then take a few microseconds more.

    Args:
        function: What to run now, and again during backward.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments, and those of `torch.utils.checkpoint.checkpoint`.
            `use_reentrant` is False by default.

    Returns:
        What `function` returns.

    Example:
        >>> layer = tr.nn.Dropout(generator=tr.Generator(0))
        >>> x = torch.ones(100, requires_grad=True)
        >>> y = tr.checkpoint(lambda x: layer(x) * x, x)
        >>> y.sum().backward()
        >>> torch.equal(x.grad, 2 * y)
        True
    """
    kwargs.setdefault("use_reentrant", False)
    tape, traced = Tape(), torch.compiler.is_dynamo_compiling()
    before = traced and compiler.allow_writes_in_compiled_checkpoint(True)

    def run(*args: object, **kwargs: object) -> object:
        if traced:
            compiler.allow_writes_in_compiled_checkpoint(before)  # Dynamo has read it by now
        if torch.compiler.is_dynamo_compiling():
            # Here a Generator is a pure function of its state, so recomputation is right as it is.
            return function(*args, **kwargs)
        for watch in watchers:
            watch()
        with tape.running():
            return function(*args, **kwargs)

    return torch.utils.checkpoint.checkpoint(run, *args, **kwargs)
