"""The draws that stay stock's in compiled code.

Each call inside `torchrand.stock` becomes one node of Dynamo's graph, which leaves it to stock when
the graph is traced further or run. So the compiler's caches cannot confuse the graph with one whose
calls are served. The compiled graph then holds aten's operators, as does one from before `enable`,
and those reach our kernels whenever it runs, in backward too.
"""

import torch

from .._sources.overrides import marking_stock
from .._torch import compiler, private
from .._types import Args, Function, Kwargs
from .fallback import call_stock

# A node holds its function's name, which means the same to every process that shares a cache.
_functions: dict[str, Function] = {}
_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}


class _Seen:
    """What has happened since `enable`."""

    stock_block = False  # a `stock` block has been traced
    served_graph = False  # a draw of a compiled forward has been served as it ran

    def forget(self) -> None:
        self.stock_block = self.served_graph = False


seen = _Seen()


def _node(name: str, /, *args: object, **kwargs: object) -> object:
    with marking_stock(True):  # for the modes that are in force when Dynamo's own graph is run
        return call_stock(_functions[name], *args, **kwargs)


@private.at_trace_time
def _name_of(function: Function) -> str:
    seen.stock_block = True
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


def must_stay_stocks() -> bool:
    """Whether a compiled graph is making a draw that must not be served.

    A graph can also hold aten's draws that tracing did not reach, such as a subclass's inner ones,
    and those are served as it runs. Nothing tells the kinds apart, so what has been seen decides.
    """
    if not compiler.runs_compiled_graph():
        return False
    if seen.stock_block:
        return True
    if private.backward_id() == -1:
        seen.served_graph = True
    return not seen.served_graph  # then this backward's forward ran before `enable`
