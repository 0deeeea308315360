"""Activation checkpointing that also replays the generators that stock's calls name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from .replay import follow_checkpoints

# What has stock's kernels replay the generators that they are given, for the length of a block.
watchers: list[Callable[[], contextlib.AbstractContextManager[None]]] = []


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's activation checkpoint, which is not reentrant unless you ask for that.

    Any checkpoint replays torchrand's draws. This one also replays a `torch.Generator` that a stock
    call names under plain `enable()`. Stock's draws then take a few microseconds more.

    Args:
        function: What to run now, and again during backward.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments, and those of `torch.utils.checkpoint.checkpoint`.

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

    def run(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        with watchers[0]():
            return function(*args, **kwargs)

    follow_checkpoints()
    return torch.utils.checkpoint.checkpoint(run, *args, **{"use_reentrant": False, **kwargs})
