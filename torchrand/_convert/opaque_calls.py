"""The calls whose draws a function mode cannot reach, since they are made inside a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import dispatcher
from .._types import Function
from .arguments import argument


def _recurrent_drops(*args: Any) -> bool:
    """After the weights come has_biases, num_layers, dropout and train."""
    layers, p, train = args[5:8] if isinstance(args[3], list | tuple) else args[4:7]
    return layers > 1 and p > 0 and train


def _is_on(place: int, name: str, default: object, *args: object, **kwargs: object) -> bool:
    """Whether the argument at this place, or of this name, is anything but 0 or False."""
    return argument(args, kwargs, place, name, default) != 0


# Each such function, with a test of whether a call with given arguments draws.
HIDDEN: dict[Function, Callable[..., bool]] = {
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrent_drops),
    **dict.fromkeys([torch.rrelu, torch.rrelu_], functools.partial(_is_on, 3, "training", False)),
    torch.native_dropout: functools.partial(_is_on, 2, "train", True),
    **{
        function: functools.partial(_is_on, place, "dropout_p", "attention" not in operator)
        for operator, place in dispatcher.HIDDEN_CALLS.items()
        for function in dispatcher.spellings(operator)
    },
}
