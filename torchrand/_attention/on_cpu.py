"""Attention on the CPU, which is one call of the entry each way: see csrc/cpu/attention.h."""

from __future__ import annotations

from torch import Tensor

from .._kernels.native import entry
from .._operators.launch import Refused, in_memory, key_tensor
from .operands import FUNCTION, factors_of
from .problem import Problem

_MOST_DIMS = 25  # as in csrc/core/work.h


def runs(problem: Problem) -> bool:
    return problem.q.is_cpu and problem.q.dim() <= _MOST_DIMS


def _attend(problem: Problem, *others: Tensor | None) -> None:
    tensors = *problem[:4], *others, key_tensor(problem.key).cpu()
    rest = (
        (problem.whole, problem.start),
        (problem.p, problem.is_causal, *factors_of(problem.scale)),
    )
    if not entry.attend(tensors, *rest):
        plain = tuple(in_memory(x) if isinstance(x, Tensor) else x for x in tensors)
        if not entry.attend(plain, *rest):
            raise Refused(f"torchrand.{FUNCTION}: invalid arguments")


def forward(problem: Problem, out: Tensor) -> None:
    _attend(problem, out, None, None, None, None)


def backward(
    problem: Problem, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, dmask: Tensor | None
) -> None:
    """Writes the first three gradients, and adds to the mask's."""
    _attend(problem, grad, dq, dk, dv, dmask)
