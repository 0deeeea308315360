"""Takes a graph's default keys in one call, where each would otherwise cost a call of its own."""

import functools
import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._sources.tracing import in_order, key_operators, pin
from .._torch import graphs


def _run_of(node: Node) -> object:
    """A label that is equal for neighbouring nodes whose keys one call can take."""
    is_single = node.target in key_operators and node.meta["val"].dim() == 1
    is_internal = all(user.op != "output" for user in node.users)  # a result must not be a view
    return (node.target, *node.args[1:]) if is_single and is_internal else node


def _draw(draw: Any, count: int, *rest: Any) -> Tensor:
    keys = draw(torch.empty(count, 0, device="cpu"), *rest)
    pin(keys)
    return keys


def _merge(run: list[Node]) -> None:
    first = run[0]
    keys = graphs.insert(first, functools.partial(_draw, first.target, len(run), *first.args[1:]))
    for i, node in enumerate(run):
        for user in [user for user in node.users if user.target is pin]:
            node.graph.erase_node(user)
        graphs.replace(node, operator.itemgetter(i), keys)


def ordered_nodes(graph: Graph) -> list[Node]:
    """The calls that move torch's generator, directly or through an operator that wraps them."""
    ordered = set(map(id, in_order))
    return [node for node in graph.nodes if ordered & set(map(id, (node.target, *node.args)))]


def draw_keys_together(graph: Graph) -> None:
    """Merges each run of neighbouring keys. The keys and their order stay as they were."""
    for run in [list(run) for _, run in itertools.groupby(ordered_nodes(graph), _run_of)]:
        if len(run) > 1:
            _merge(run)
