"""The arguments that many public functions share, described once for all their docstrings."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_KEYS = """\
generator: A `Generator` or `torch.Generator` to draw from, or a list with one for each row.
    Without this or `key`, the draw follows `torch.manual_seed`.
key: A key, or a batch of keys for the leading dimensions. Equal keys give equal values."""
_PLACE = """\
dtype: The result's dtype.
device: The result's device."""
_OUT = "out: A tensor to write the result into. An empty one is given new storage that fits."
_OPTIONS = "**options: `layout`, `requires_grad` and `pin_memory`, as in torch's factory functions."

_SHARED = {
    "source": f"{_KEYS}\nwindow: A `Window`, to draw only this block of a larger draw.",
    "source_without_window": f"{_KEYS}\nwindow: Must be None, since the draw is not elementwise.",
    "token_settings": """\
temperature: What the logits are divided by. 0 gives the argmax. Like the next three, it is a
    number, or a tensor with one for each row.
top_k: Keeps the classes with this many highest logits. 0 and -1 keep all.
top_p: Keeps the fewest highest of those whose share of their mass reaches this. 1 keeps all.
min_p: Keeps those with at least this share of the highest probability. 0 keeps all.""",
    "out": _OUT,
    "factory": f"{_PLACE}\n{_OUT}\n{_OPTIONS}",
    "fill": f"""\
size: The result's shape. By default it is the shape to which the parameters broadcast.
dtype: The result's dtype. By default it follows `out`, then any floating tensor parameters.
device: The result's device. By default it follows `out`, then any tensor parameters.
{_OUT}
{_OPTIONS}""",
    "like": """\
input: The tensor whose shape and layout the result takes.
dtype: The result's dtype, if that is not to be the input's.
device: The result's device, if that is not to be the input's.
**options: `memory_format`, `layout`, `requires_grad` and `pin_memory`, as in torch.""",
    "tensor": "tensor: The tensor to fill. A Parameter is filled as under `torch.no_grad`.",
    "training": "training: If False, nothing is drawn and the input is returned.",
    "inplace": f"inplace: Whether to write the result into `input`.\n{_OUT}",
    "mask_shape": "mask_shape: The mask's shape, in which a 1 makes one draw serve a whole axis.",
}


def documented(function: _Function) -> _Function:
    """Replaces each line of the docstring that is a name in braces with that description."""
    function.__doc__ = function.__doc__ and re.sub(
        r"^( *)\{(\w+)\}$",
        lambda line: textwrap.indent(_SHARED[line[2]], line[1]),
        function.__doc__,
        flags=re.MULTILINE,
    )
    return function
