"""Rewrites each forward and backward graph that draws, just before inductor lowers it.

By then it is settled what backward keeps and what it recomputes, so nothing here can change that.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._operators.library import ops
from .._torch import compiler, graphs
from .keys import draw_keys_together, ordered_nodes
from .masks import EXPANSIONS


def rewrite(graph: Graph) -> None:
    _drop_idle_snapshots(graph)
    draw_keys_together(graph)
    _copy_keys_once(graph)
    for node in [node for node in graph.nodes if _is_ours_on_gpu(node)]:
        first = node.args[0]
        if node.target is ops._restore.default:
            # It needs the gradient no longer, which would have to be written out for it.
            graphs.replace(node, lambda stored: stored.view(torch.int64), first)
        elif torch.Tag.pt2_compliant_tag in node.target.tags:  # it draws
            if graphs.will_be_captured():
                _move_operands(node)
            if node.target in EXPANSIONS and graphs.has_known_sizes(node):
                arguments = graphs.named_arguments(node).values()
                graphs.replace(node, EXPANSIONS[node.target], *arguments)


def _drop_idle_snapshots(graph: Graph) -> None:
    """A key needs no copy if only our operators read that, since backward then does not keep it."""
    for node in graph.find_nodes(op="call_function", target=ops._snapshot.default):
        if all(map(_is_ours, node.users)):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "torchrand"


def _is_ours_on_gpu(node: Node) -> bool:
    value = node.meta.get("val")
    return _is_ours(node) and isinstance(value, Tensor) and compiler.is_gpu(value.device)


def _move_operands(node: Node) -> None:
    """A key or a parameter on the CPU goes to a kernel by value, and so would be frozen."""
    device = node.meta["val"].device
    for operand in node.all_input_nodes:
        value = operand.meta.get("val")
        if isinstance(value, Tensor) and value.device != device:
            node.replace_input_with(operand, graphs.insert(node, lambda x: x.to(device), operand))


def _with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _copy_keys_once(graph: Graph) -> None:
    """Takes the CPU's keys at the start of the graph, and sends them to each GPU together."""
    copies = [node for node in graph.nodes if node.target is ops._keys_on.default]
    by_device: dict[Any, list[Node]] = {}
    for copy in copies:
        needed = _with_ancestors(copy.all_input_nodes)
        if needed.isdisjoint(copies) and isinstance(copy.meta["val"].numel(), int):
            by_device.setdefault(copy.args[1], []).append(copy)
    for device, group in by_device.items():
        if len(group) > 1:
            _merge(graph, device, group)


def _merge(graph: Graph, device: torch.device, copies: list[Node]) -> None:
    keys = [key for copy in copies for key in graphs.named_arguments(copy)["keys"]]
    # Every default key goes first, and not only these, or their order would change.
    early = _with_ancestors([*keys, *ordered_nodes(graph)])
    rest = next(node for node in graph.nodes if node not in early and node.op != "placeholder")
    for node in [node for node in graph.nodes if node in early and node > rest]:
        rest.prepend(node)
    merged = graphs.insert(rest, lambda keys: ops._keys_on(keys, device), keys)
    ends = itertools.accumulate(copy.meta["val"].numel() for copy in copies)
    for copy, end in zip(copies, ends, strict=True):
        graphs.replace(copy, _part(end - copy.meta["val"].numel(), end), merged)


def _part(start: int, end: int) -> Callable[[Tensor], Tensor]:
    return lambda whole: whole[start:end]


graphs.rewriters.append(rewrite)
