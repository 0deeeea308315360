"""The calls inside `torchrand.stock` that Dynamo traces.

Each becomes one node, which leaves the call to stock when the graph is traced further or run. The
compiler's caches therefore cannot confuse the graph with one whose calls are served.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._sources.overrides import marking_stock
from .._torch import frames, private
from .leaving import call_stock

functions: list[Callable[..., Any]] = []  # a node holds its function's place in this list
_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}


def _node(number: int, /, *args: Any, **kwargs: Any) -> Any:
    with marking_stock(True):  # for the modes that are in force when Dynamo's own graph is run
        return call_stock(functions[number], *args, **kwargs)


@private.at_trace_time
def _number_of(function: Callable[..., Any]) -> int:
    if not functions:
        torch.compiler.allow_in_graph(_node)
    if function not in functions:
        functions.append(function)
    return functions.index(function)


def trace(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The node hides the call from the modes further out, such as that of the default device."""
    if function in _FACTORIES and kwargs.get("device") is None and kwargs.get("out") is None:
        kwargs = {**kwargs, "device": torch.empty(0).device}
    return _node(_number_of(function), *args, **kwargs)


def is_running() -> bool:
    """Whether a compiled graph is making such a call. Its other draws are torchrand's operators."""
    return len(functions) > 0 and frames.in_compiled_graph()
