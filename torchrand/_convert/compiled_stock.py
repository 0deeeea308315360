"""The draws that stay stock's in compiled code.

Each call inside `torchrand.stock` becomes one node of Dynamo's graph, which leaves it to stock when
the graph is traced further or run. So the compiler's caches cannot confuse the graph with one whose
calls are served.
"""

import torch

from .._sources import replay
from .._sources.overrides import StockMode
from .._torch import private
from .._types import Args, Function, Kwargs
from .fallback import IN_STOCK, call_stock

# A node holds its function's name, which means the same to every process that shares a cache.
_functions: dict[str, Function] = {}
_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}


def _node(name: str, /, *args: object, **kwargs: object) -> object:
    return call_stock(IN_STOCK, _functions[name], *args, **kwargs)


@private.at_trace_time
def _name_of(function: Function) -> str:
    StockMode.was_compiled = True
    replay.touch()
    if not _functions:
        torch.compiler.allow_in_graph(_node)
    name = f"{getattr(function, '__module__', 'Tensor')}.{function.__name__}"
    _functions[name] = function
    return name


def trace(function: Function, args: Args, kwargs: Kwargs) -> object:
    """The node hides the call from the modes further out, such as that of the default device."""
    if function in _FACTORIES and kwargs.get("device") is None and kwargs.get("out") is None:
        kwargs = {**kwargs, "device": torch.empty(0).device}
    return _node(_name_of(function), *args, **kwargs)
