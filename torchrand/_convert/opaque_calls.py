"""The calls whose draws a function mode cannot reach, since they are made inside a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import dispatcher


def _recurrent_drops(*args: Any) -> bool:
    """After the weights come has_biases, num_layers, dropout and train."""
    layers, p, train = args[5:8] if isinstance(args[3], list | tuple) else args[4:7]
    return layers > 1 and p > 0 and train


def _is_on(place: int, name: str, default: object, *args: Any, **kwargs: Any) -> bool:
    """Whether the argument at this place, or of this name, is anything but 0 or False."""
    return (args[place] if place < len(args) else kwargs.get(name, default)) != 0


# Each, with what says from its arguments whether it draws.
HIDDEN: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrent_drops),
    **dict.fromkeys([torch.rrelu, torch.rrelu_], functools.partial(_is_on, 3, "training", False)),
    torch.native_dropout: functools.partial(_is_on, 2, "train", True),
    **{
        function: functools.partial(_is_on, place, "dropout_p", "attention" not in operator)
        for operator, place in dispatcher.HIDDEN_CALLS.items()
        for function in dispatcher.spellings(operator)
    },
}
