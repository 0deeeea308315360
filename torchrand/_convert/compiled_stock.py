"""The draws that stay stock's in compiled code.

Each call inside `torchrand.stock` becomes one node of Dynamo's graph, which leaves it to stock when
the graph is traced further or run. So the compiler's caches cannot confuse the graph with one whose
calls are served. The compiled graph then holds aten's operators, as does one from before `enable`,
and those reach our kernels whenever it runs, in backward too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._sources.overrides import marking_stock
from .._torch import compiler, private
from .fallback import call_stock

# A node holds its function's name, which means the same to every process that shares a cache.
_functions: dict[str, Callable[..., Any]] = {}
# Which of these have been traced since `enable`: "stock", and "subclass" for a draw on one.
traced: set[str] = set()
_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}


def _node(name: str, /, *args: Any, **kwargs: Any) -> Any:
    with marking_stock(True):  # for the modes that are in force when Dynamo's own graph is run
        return call_stock(_functions[name], *args, **kwargs)


@private.at_trace_time
def _name_of(function: Callable[..., Any]) -> str:
    traced.add("stock")
    if not _functions:
        torch.compiler.allow_in_graph(_node)
    name = f"{getattr(function, '__module__', 'Tensor')}.{function.__name__}"
    _functions[name] = function
    return name


def trace(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The node hides the call from the modes further out, such as that of the default device."""
    if function in _FACTORIES and kwargs.get("device") is None and kwargs.get("out") is None:
        kwargs = {**kwargs, "device": torch.empty(0).device}
    return _node(_name_of(function), *args, **kwargs)


def is_running() -> bool:
    """Whether a compiled graph is making a draw that must stay stock's.

    The inner draws of a subclass are also aten's in a graph, but are served as it runs. The two
    kinds cannot be told apart, so once there are such draws, only a `stock` block outranks them.
    """
    return traced != {"subclass"} and compiler.runs_compiled_graph()
