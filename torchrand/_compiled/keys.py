"""Takes a graph's keys in one call, where each would otherwise cost a call of its own."""

import functools
import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._sources.tracing import anchor, in_order, key_operators, pin
from .._torch import compiler, graphs


def _run_of(node: Node) -> object:
    """A label that is equal for neighbouring nodes whose keys one call can take."""
    is_single = node.target in key_operators and node.meta["val"].dim() == 1
    is_internal = all(user.op != "output" for user in node.users)  # a result must not be a view
    return (node.target, *node.args[1:]) if is_single and is_internal else node


def _draw(draw: Any, count: int, device: torch.device, *args: Any) -> Tensor:
    keys = draw(anchor(device).view(count, 0), *args)
    pin(keys)
    return keys


def _merge(run: list[Node]) -> None:
    first = run[0]
    old_anchor: Any = first.args[0]
    draw = functools.partial(_draw, first.target, len(run), old_anchor.meta["val"].device)
    keys = graphs.insert(first, draw, *first.args[1:])
    for i, node in enumerate(run):
        for user in [user for user in node.users if user.target is pin]:
            node.graph.erase_node(user)
        graphs.replace(node, operator.itemgetter(i), keys)


def ordered_nodes(graph: Graph) -> list[Node]:
    """The calls that move a generator, directly or through an operator that wraps them."""
    ordered = set(map(id, in_order))
    return [node for node in graph.nodes if ordered & set(map(id, (node.target, *node.args)))]


def _may_draw(node: Node) -> bool:
    """Stock's attention is tagged as random whatever its rate."""
    if compiler.is_seeded(node.target):
        return graphs.named_arguments(node).get("dropout_p") != 0
    return any(map(compiler.is_seeded, node.args[:1]))  # in a wrapper that saves the state


def _hold_in_place(draw: Node) -> None:
    """Without a gradient, torch 2.11 moves stock's draw down to its first use, even past a key.

    So it gets a use at once, which inductor drops later. `pin` would keep an unused draw alive.
    """
    with draw.graph.inserting_after(draw):
        use = draw.graph.call_function(torch.ops.aten.alias.default, (draw,))
    use.meta["val"] = draw.meta["val"]


def draw_keys_together(graph: Graph) -> None:
    """Merges each run of keys that no other draw interrupts. Every draw keeps its place."""
    ours = set(ordered_nodes(graph))
    draws = [node for node in graph.nodes if node in ours or _may_draw(node)] if ours else []
    for node in draws:
        if node not in ours and isinstance(node.meta.get("val"), Tensor):
            _hold_in_place(node)
    for run in [list(run) for _, run in itertools.groupby(draws, _run_of)]:
        if len(run) > 1:
            _merge(run)
