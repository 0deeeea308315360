"""Attention on the CPU, which is one call of the entry each way: see csrc/cpu/attention.h."""

from __future__ import annotations

import torch
from torch import Tensor

from .._kernels.native import entry
from .._operators.launch import Refused, in_memory
from .operands import FUNCTION, factors_of
from .problem import Problem

_MOST_DIMS = 25  # as in csrc/core/work.h
_ENOUGH_GROUPS = 16  # for the threads of most machines
_FEWEST_WEIGHTS = 2**14  # of a head, for which a copy of its keys costs little
_MOST_COPIED = 2**21  # elements of keys. The threads share a longer group by its blocks.


def runs(problem: Problem) -> bool:
    return problem.q.is_cpu and problem.q.dim() <= _MOST_DIMS


def _attend(problem: Problem, *others: Tensor | None) -> None:
    key = problem.key
    tensors = *problem[:4], *others, key if type(key) is tuple else key.cpu()  # type: ignore[union-attr]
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
    copies = _copies_of_groups(problem)
    if copies == 1:
        return _attend(problem, grad, dq, dk, dv, dmask)
    k, v = (x.repeat_interleave(copies, -3) for x in (problem.k, problem.v))
    terms = [torch.empty_like(x, dtype=problem.precision) for x in (k, v)]
    _attend(problem._replace(k=k, v=v), grad, dq, *terms, dmask)
    for total, own in zip((dk, dv), terms, strict=True):
        total.copy_(own.unflatten(-3, (-1, copies)).sum(-3))


def _copies_of_groups(problem: Problem) -> int:
    """Into how many parts backward splits each group of heads, since a thread takes a whole group.

    It does not depend on the number of threads, so the gradients do not either.
    """
    heads, keys = problem.heads_in_group, problem.k.shape[-2]
    if heads == 1 or problem.q.shape[-2] * keys < _FEWEST_WEIGHTS:
        return 1
    most = min(_ENOUGH_GROUPS // problem.k.shape[:-2].numel(), _MOST_COPIED // problem.k.numel())
    return max(n for n in range(1, max(most, 1) + 1) if heads % n == 0)
