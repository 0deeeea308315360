"""Attention's two passes on plain tensors: each allocates its results, and picks the kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from . import blockwise, fused, on_cpu
from .problem import Problem
from .unfused import without_autocast


def _like(x: Tensor) -> Tensor:
    """An empty tensor in x's layout, which a model's projection then takes without a copy."""
    return torch.empty_like(x) if x.dim() <= 4 else x.new_empty(x.shape)


def allocate(problem: Problem) -> tuple[Tensor, Tensor | None]:
    """The result, laid out as stock's is, and the statistics if the fused kernels cover it."""
    q, width, is_fused = problem.q, problem.v.shape[-1], fused.covers(problem)
    *rows, own_width = q.shape
    out = _like(q) if is_fused and own_width == width else q.new_empty((*rows, width))
    if not is_fused:
        return out, None
    return out, q.new_empty((*rows, fused.STATISTICS), dtype=torch.float32)


def forward(problem: Problem) -> tuple[Tensor, Tensor | None]:
    out, statistics = allocate(problem)
    if out.numel() == 0 or problem.k.numel() == 0:  # which vmap and the compiler cannot foresee
        out.zero_()
    elif statistics is not None and fused.runs(problem):
        fused.forward(problem, out, statistics)
        return out, statistics
    elif on_cpu.runs(problem):
        on_cpu.forward(problem, out)
    else:
        with without_autocast(out):
            blockwise.forward(problem, out)
    return out, None if statistics is None else statistics.zero_()


def allocate_gradients(problem: Problem, wants_mask: bool) -> list[Tensor]:
    """Those of q, k and v, and if it is wanted that of the mask."""
    q, k, v, mask = problem[:4]
    found = [_like(q), _like(k), _like(v)]
    return [*found, mask.new_empty(mask.shape)] if wants_mask and mask is not None else found


def backward(
    problem: Problem, grad: Tensor, out: Tensor | None, statistics: Tensor | None, wants_mask: bool
) -> list[Tensor]:
    """`out` and `statistics` are forward's if the fused kernels cover the problem, or None."""
    gradients = allocate_gradients(problem, wants_mask)
    dq, dk, dv, *dmask = gradients
    if grad.numel() == 0 or problem.k.numel() == 0:
        return [x.zero_() for x in gradients]
    if out is not None and statistics is not None and not dmask and fused.runs(problem):
        fused.backward(problem, grad, out, statistics, dq, dk, dv)
        return gradients
    total = None
    if dmask:
        total = dmask[0].zero_().to(torch.promote_types(dmask[0].dtype, problem.precision))
    if on_cpu.runs(problem):
        on_cpu.backward(problem, grad, dq, dk, dv, total)
    else:
        with without_autocast(grad):
            blockwise.backward(problem, grad, dq, dk, dv, total)
    return gradients if total is None else [dq, dk, dv, total.to(dmask[0].dtype)]
