"""Editing the graphs that inductor is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .._types import Function, Kwargs
from .lookup import require
from .patches import Patch, applies
from .redirects import once_imported, redirect

_FEATURE, _INDUCTOR = "compiling a draw", "torch._inductor.compile_fx"

rewriters: list[Callable[[Graph], None]] = []


def _run_before(passes: str, rewrite: Callable[[GraphModule], None]) -> None:
    """Has inductor call `rewrite` before its own passes of this name."""

    def with_ours(stock: Function) -> Function:
        def run(module: GraphModule, *args: object, **kwargs: object) -> object:
            rewrite(module)
            return stock(module, *args, **kwargs)

        return run

    caller = require(_FEATURE, f"{_INDUCTOR}:_recursive_{passes}")
    redirect(_FEATURE, caller, passes, with_ours)


@applies(Patch.INDUCTOR_REWRITES)
def rewrite_before_lowering() -> None:
    """Has inductor call the rewriters on each forward and backward graph."""

    def rewrite_all(module: GraphModule) -> None:
        for rewrite in rewriters:
            rewrite(module.graph)

    _run_before("post_grad_passes", rewrite_all)


def rewrite_before_tracing(rewrite: Callable[[GraphModule], None]) -> None:
    """Has inductor call `rewrite` on each of Dynamo's graphs, before its backward is traced."""
    apply = applies(Patch.WRITTEN_OUT_ATTENTION)(_run_before)
    once_imported(_INDUCTOR, lambda: apply("pre_grad_passes", rewrite))


def will_be_captured() -> bool:
    return require(_FEATURE, "torch._inductor.config:triton.cudagraphs")


def has_known_sizes(node: Node) -> bool:
    """Whether none of the sizes among its arguments depends on a tensor's values."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # slow to import

    return not free_unbacked_symbols([each.meta["val"] for each in node.all_input_nodes])


def named_arguments(node: Node) -> Kwargs:
    """An operator's arguments in order, with their defaults."""
    named = node.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True)
    assert named is not None  # an overload has one signature
    return named.kwargs


def insert(before: Node, function: Function, *args: Any) -> Node:
    """Traces function(*args), whose arguments may hold nodes, into the graph. Gives its result."""
    from torch.fx.experimental.proxy_tensor import make_fx  # which is slow to import

    decompositions = require(_FEATURE, "torch._inductor.decomposition:select_decomp_table")()
    nodes: dict[Node, None] = {}
    map_arg(args, nodes.setdefault)

    def of_values(*values: Any) -> object:
        return function(*map_arg(args, dict(zip(nodes, values, strict=True)).__getitem__))

    values = [node.meta["val"] for node in nodes]
    with require(_FEATURE, "torch._guards:detect_fake_mode")(values):
        traced = make_fx(of_values, decompositions)(*values).graph
    inputs = dict(zip(traced.find_nodes(op="placeholder"), nodes, strict=True))
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(traced, inputs)  # type: ignore[return-value]


def replace(node: Node, function: Function, *args: object) -> None:
    node.replace_all_uses_with(insert(node, function, *args))
    node.graph.erase_node(node)
