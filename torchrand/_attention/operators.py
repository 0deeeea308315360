"""The operators of attention's two passes, with their fake and vmap rules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._operators.library import define_opaque, library
from .._record.listening import list_operator
from .._torch import compiler, graphs
from .._types import Dims, Function, VmapInfo
from . import passes
from .operands import FUNCTION
from .problem import Problem

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor key, float p, bool is_causal, "
    "float? scale, SymInt[] window_shape, SymInt[] window_start"
)
OPERANDS, ARGUMENTS = 4, len(Problem._fields)  # the operands are the tensors before the key


# An operator returns an empty tensor for what it does not compute.


def _with_statistics(out: Tensor, statistics: Tensor | None) -> tuple[Tensor, Tensor]:
    if statistics is None:
        statistics = out.new_empty((*out.shape[:-1], 0), dtype=torch.float32)
    return out, statistics


def _with_mask(gradients: list[Tensor]) -> tuple[Tensor, ...]:
    return (*gradients, gradients[0].new_empty(0))[:4]


def _allocate(*args: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*args)
    if compiler.is_gpu(problem.q.device) and compiler.is_tracing():
        graphs.rewrite_before_lowering()
    return _with_statistics(*passes.allocate(problem))


def forward_kernel(*args: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*args)
    out, statistics = _with_statistics(*passes.forward(problem))
    size = *out.shape[:-1], problem.k.shape[-2]
    list_operator(FUNCTION, out, problem.key, size, None, problem.whole, problem.start)
    return out, statistics


def _allocate_gradients(*args: Any) -> tuple[Tensor, ...]:
    return _with_mask(passes.allocate_gradients(Problem(*args[:ARGUMENTS]), args[-1]))


def _backward(*args: Any) -> tuple[Tensor, ...]:
    return _with_mask(passes.backward(Problem(*args[:ARGUMENTS]), *args[ARGUMENTS:]))


attention_op = define_opaque(
    f"_attention({_PROBLEM}) -> (Tensor, Tensor)", forward_kernel, _allocate
)
backward_op = define_opaque(
    f"_attention_backward({_PROBLEM}, Tensor grad, Tensor? out, Tensor? statistics, "
    "bool wants_mask) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _allocate_gradients,
)


def _mapping(operator: Function) -> Function:
    """One call, in which vmap's dimension is the first of the batch, the key's too."""

    def rule(info: VmapInfo, dims: Dims, *args: Any) -> object:
        rows, mapped = info.batch_size, list(args)
        for i, (x, dim) in enumerate(zip(args, dims, strict=True)):
            if isinstance(x, Tensor):
                mapped[i] = x.expand(rows, *x.shape) if dim is None else x.movedim(dim, 0)
        whole, start = args[ARGUMENTS - 2 : ARGUMENTS]
        mapped[ARGUMENTS - 2 : ARGUMENTS] = [rows, *whole], [0, *start]
        results = operator(*mapped)
        return results, tuple(0 if x.dim() > 1 else None for x in results)

    return rule


for _operator in attention_op, backward_op:
    torch.library.register_vmap(_operator, _mapping(_operator), lib=library)
