"""The arguments that many public functions share, described once for all their docstrings."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping

from .._types import Decorated, Function

_EVERYWHERE = {
    "generator": "A `Generator` or `torch.Generator` to draw from, or a list with one for each row."
    "\n        Without this or `key`, it follows any block around it, or else `torch.manual_seed`.",
    "key": "A key, or a batch of keys for the leading dimensions. Equal keys give equal values.",
    "window": "A `Window`, to draw only this block of a larger draw.",
    "dtype": "The result's dtype.",
    "device": "The result's device.",
    "out": "A tensor to write the result into. An empty one is given new storage that fits.",
    "options": "`layout`, `requires_grad` and `pin_memory`, as in torch's factory functions.",
    "tensor": "The tensor to fill. A Parameter is filled as under `torch.no_grad`.",
    "training": "If False, nothing is drawn and the input is returned.",
    "inplace": "Whether to write the result into `input`.",
    "mask_shape": "The mask's shape, in which a 1 makes one draw serve a whole axis.",
}

# What the functions of one family share, besides.
FILL = {
    "size": "The result's shape. By default it is the shape to which the parameters broadcast.",
    "dtype": "The result's dtype. By default it follows `out`, then floating tensor parameters.",
    "device": "The result's device. By default it follows `out`, then any tensor parameters.",
    "Returns": "The draws. Gradients reach the parameters that are tensors.",
}
LIKE = {
    "input": "The tensor whose shape and layout the result takes.",
    "dtype": "The result's dtype, if that is not to be the input's.",
    "device": "The result's device, if that is not to be the input's.",
    "options": "`memory_format`, `layout`, `requires_grad` and `pin_memory`, as in torch.",
    "Returns": "The draws.",
}
IN_PLACE = {"Returns": "The tensor."}
PERTURBATION = {
    "input": "A floating tensor, which may be jagged.",
    "p": "The probability of dropping an element.",
    "Returns": "The result. With `p=0` that is the input itself, and a generator still advances.",
}
ON_ROWS = {"window": "Must be None, since the draw is not elementwise."}
TOKENS = {
    "temperature": "What the logits are divided by. 0 gives the argmax. Like the next three, it is"
    "\n        a number, or a tensor with one for each row.",
    "top_k": "Keeps the classes with this many highest logits. 0 and -1 keep all.",
    "top_p": "Keeps the fewest highest of those whose share of the mass reaches this. 1 keeps all.",
    "min_p": "Keeps those with at least this share of the highest probability. 0 keeps all.",
}
LAYER = {
    "generator": "A `Generator` to draw from. By default the layer follows any block or patch"
    "\n        around it, or else `torch.manual_seed`."
}


def _parts(function: Function) -> tuple[str, dict[str, str]]:
    """A docstring's opening, and its texts by argument or else by heading."""
    opening, *rest = re.split(r"\n\n(\w+):\n    ", inspect.getdoc(function) or "")
    parts = dict(zip(rest[::2], rest[1::2], strict=True))
    arguments = re.findall(r"\**(\w+): (.*(?:\n        .*)*)", parts.pop("Args", ""))
    return opening, parts | dict(arguments)


def documented(*families: Mapping[str, str]) -> Callable[[Decorated], Decorated]:
    """Adds to a docstring the shared texts for the arguments and sections that it leaves out."""

    def complete(function: Decorated) -> Decorated:
        opening, own = _parts(function)
        texts = {
            name: text for each in (_EVERYWHERE, *families, own) for name, text in each.items()
        }
        arguments = [
            f"{str(x).partition(name)[0]}{name}: {texts[name]}"  # with any stars
            for name, x in inspect.signature(function).parameters.items()
            if name in texts
        ]
        texts["Args"] = "\n    ".join(arguments)
        sections = [f"{x}:\n    {texts[x]}" for x in ("Args", "Returns", "Example") if x in texts]
        function.__doc__ = "\n\n".join([opening, *sections])
        return function

    return complete


def in_place_of(new: Function, **own: str) -> Callable[[Decorated], Decorated]:
    """Documents the in-place twin of `new` from its docstring. `own` has the other arguments."""
    texts, name = _parts(new)[1], new.__name__
    example = texts.get("Example", "").replace("size=3, ", "")
    example = example.replace(f"tr.{name}(", f"tr.{name}_(torch.empty(3), ")
    return documented(texts, IN_PLACE, {"Example": example}, own)
