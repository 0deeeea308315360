"""Finds attention that a compiled model writes out, as `dropout(softmax(q @ k.mT)) @ v`.

Inductor fuses that by a pattern which holds stock's dropout, and so misses it under `enable`. Here
it becomes one call, in Dynamo's graph, so that backward keeps none of the weights.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _settings
from .._arguments.devices import has_kernels
from .._attention.function import scaled_dot_product_attention
from .._attention.unfused import without_autocast
from .._torch import compiler, dispatcher, graphs
from .arguments import argument

_PRODUCTS = "matmul", "bmm"
_CASTS = "to", "type", "type_as", "float", "half", "bfloat16"
# What may stand between the two products, beside the attention's own steps. None of it draws,
# writes to a tensor or changes a mode.
_HARMLESS = {
    *_CASTS,
    *("getitem", "getattr", "size", "view", "reshape", "transpose", "permute", "expand"),
    *("unsqueeze", "squeeze", "contiguous", "repeat_interleave", "linear", "tril", "triu"),
    *("ones", "full", "bool", "eq", "ne", "invert", "logical_not", "add", "sub", "mul", "truediv"),
}


class _Attention(NamedTuple):
    steps: list[Node]  # from the last product back to the first
    p: float
    scale: float
    mask: Node | None  # what is added to the scores, or is True where they are filled with -inf


def _name(node: object) -> str:
    """Of a function, method or operator, which the graph may spell in any of these ways."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    return getattr(node.target, "__name__", str(node.target))


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _argument(node: Node, place: int, name: str, default: object = None) -> Any:
    return argument(node.args, node.kwargs, place, name, default)


def _backwards(last: Node) -> Iterator[Node]:
    """The first argument of each step, for as long as nothing else uses it."""
    node: Any = last
    while node.args and isinstance(node := node.args[0], Node) and len(node.users) == 1:
        yield node


def _is_cast(node: Node) -> bool:
    """From one floating dtype to another."""
    if _name(node) not in _CASTS:
        return False
    after, before = _value(node), _value(node.args[0])
    return (
        after.is_floating_point() and before.is_floating_point() and after.device == before.device
    )


def _rate(node: Node) -> float | None:
    if node.target not in (F.dropout, torch.dropout):
        return None
    p = _argument(node, 1, "p", 0.5)
    trains = _argument(node, 2, "training", node.kwargs.get("train", True))
    return p if isinstance(p, float) and 0 < p < 1 and trains is True else None


def _factor(node: Node) -> float | None:
    by = _argument(node, 1, "other")
    if type(by) not in (int, float) or by == 0 or node.kwargs:
        return None
    return {"mul": by, "truediv": 1 / by, "div": 1 / by}.get(_name(node))


def _mask(node: Node) -> Node | None:
    mask = _argument(node, 1, "other")
    if not isinstance(_value(mask), Tensor) or node.kwargs:
        return None
    fills = _name(node) == "masked_fill" and node.args[2] == -math.inf
    adds = _name(node) == "add" and _value(mask).is_floating_point()
    return mask if (fills or adds) and _value(mask).device == _value(node).device else None


def _match(last: Node) -> _Attention | None:
    """The attention that ends in this product, if there is one."""
    chain, steps, scale, mask = _backwards(last), [last], 1.0, None

    def step() -> Node:
        for node in chain:
            steps.append(node)
            if not _is_cast(node):
                return node
        return last

    if (p := _rate(step())) is None or _name(softmax := step()) != "softmax":
        return None
    if _argument(softmax, 1, "dim") not in (-1, _value(softmax).dim() - 1):
        return None
    if (mask := _mask(node := step())) is not None:
        node = step()
    while (factor := _factor(node)) is not None:
        scale, node = scale * factor, step()
    is_found = node is not last and _name(node) in _PRODUCTS
    return _Attention(steps, p, scale, mask) if is_found else None


def _is_operand(x: Tensor) -> bool:
    is_plain = dispatcher.is_traced_tensor(x) and has_kernels(x.device)
    return is_plain and x.is_floating_point() and x.dim() >= 2


def _can_replace(found: _Attention) -> bool:
    last, first = found.steps[0], found.steps[-1]
    if any(len(product.args) != 2 or product.kwargs for product in (first, last)):
        return False
    operands = [_value(x) for x in (*first.args, last.args[1])]
    if not all(map(_is_operand, operands)):
        return False
    shapes = [_value(step).shape for step in found.steps[1:]]  # a mask must not enlarge the scores
    if len({len(shape) for shape in shapes}) > 1 or not compiler.is_known(shapes[0] == shapes[-1]):
        return False
    between = [node for node in first.graph.nodes if first < node < last]
    others = [node for node in between if node not in found.steps and node.op != "get_attr"]
    return all(_name(node) in _HARMLESS for node in others)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    p: float,
    scale: float,
    *dtypes: torch.dtype,
) -> Tensor:
    """`k` is transposed. The dtypes are the two products', and the wider one serves both."""
    dtype = torch.promote_types(*dtypes)
    if mask is not None:
        precision = torch.promote_types(dtype, torch.float32)
        mask = ~mask if mask.dtype is torch.bool else mask.to(precision)
    q, k, v = q.to(dtype), k.to(dtype).mT, v.to(dtype)
    with without_autocast(q):
        # Stock's inductor would choose stock's fused kernel, which has a mask of its own.
        if compiler.is_gpu(q.device) and not _settings.converts_everything():
            mask = mask if mask is None or mask.dtype is torch.bool else mask.to(dtype)
            result = F.scaled_dot_product_attention(q, k, v, mask, p, scale=scale)
        else:
            result = scaled_dot_product_attention(q, k, v, mask, p, scale=scale)
    return result.to(dtypes[1]).contiguous()


def _rewrite(module: GraphModule) -> None:
    if _settings.current is None:
        return
    for last in [node for node in module.graph.nodes if _name(node) in _PRODUCTS]:
        if _value(last) is not None and (found := _match(last)) and _can_replace(found):
            args = *found.steps[-1].args, last.args[1], found.mask, found.p, found.scale
            dtypes = [_value(product).dtype for product in (found.steps[-1], last)]
            with module.graph.inserting_before(last):
                call = module.graph.call_function(_attend, (*args, *dtypes))
            last.replace_all_uses_with(call, propagate_meta=True)
            for step in found.steps:
                module.graph.erase_node(step)
            module.recompile()


@functools.cache
def recognise_attention() -> None:
    graphs.rewrite_before_tracing(_rewrite)
