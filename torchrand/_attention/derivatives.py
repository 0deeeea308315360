"""Attention under autograd, through its operators or past the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.memory import is_recorded
from .._functions.dropout import DROPOUT
from .._kernels.native import entry
from .._operators.derivatives import savable
from .._operators.launch import key_tensor
from .._operators.library import library
from .._operators.saved import keep, restore
from .._torch import private
from .._types import Args, Function
from . import fused, passes
from .operators import ARGUMENTS, OPERANDS, attention_op, backward_op, forward_kernel
from .problem import Problem
from .unfused import unfused


def in_steps(problem: Problem) -> Tensor:
    def drop(weights: Tensor) -> Tensor:
        return DROPOUT.pure(weights, problem.key, problem.p, None, problem.whole, problem.start)

    operands = problem.q, problem.k, problem.v, problem.mask
    return unfused(*operands, problem.is_causal, problem.scale, drop)


def _gradients_in_steps(problem: Problem, grad: Tensor, *operands: object) -> tuple[Tensor, ...]:
    """The gradients of the first operands, as a differentiable function of them."""
    rest = problem[len(operands) :]
    return torch.func.vjp(lambda *xs: in_steps(Problem(*xs, *rest)), *operands)[1](grad)


def _is_direct(args: Args) -> bool:
    """Whether nothing could tell that the dispatcher was skipped. It is a third of a small call."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return entry.can_read(*[x for x in args if isinstance(x, Tensor)])


def attend(*args: Any) -> Tensor:
    """The result of the Problem with these fields."""
    if not _is_direct(args):
        return attention_op(*args)[0]
    problem = Problem(*args)
    return attend_directly(problem, keep(problem.key) if is_recorded(args) else None)  # type: ignore[arg-type]


def attend_directly(problem: Problem, kept_key: object) -> Tensor:
    """For a problem that the entry can read. Nothing may change `kept_key` before backward."""
    operands = problem[:OPERANDS]
    if is_recorded(operands):
        return _Direct.apply(*operands, problem, kept_key)
    return passes.forward(problem)[0]


def _below(operator: Function, args: Args) -> Any:
    # A Function turns both modes off, but the levels of torch.func further in need them.
    further_in = private.transforming()
    with torch.set_grad_enabled(further_in), private.forward_grad(further_in):  # noqa: SIM117
        with private.below_autograd():
            return operator(*args)


def _save(ctx: Any, args: Args, kept_key: object, *others: Tensor | None) -> None:
    ctx.save_for_backward(*[x if x is None else savable(x) for x in (*args[:OPERANDS], *others)])
    ctx.key, ctx.numbers = kept_key, args[OPERANDS + 1 : ARGUMENTS]


def _saved(ctx: Any, grad: Tensor) -> tuple[Problem, Args]:
    saved, key = ctx.saved_tensors, restore(ctx.key, grad)
    return Problem(*saved[:OPERANDS], key, *ctx.numbers), saved[OPERANDS:]  # type: ignore[call-arg]


def _with_key_tensor(problem: Problem) -> Problem:
    return problem._replace(key=key_tensor(problem.key))


def _padded(gradients: Sequence[Tensor], count: int) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (count - len(gradients))


def _gradients(ctx: Any, grad: Tensor) -> Sequence[Tensor]:
    """Those of q, k and v, and of the mask if it needs one."""
    (problem, (out, statistics)), wants_mask = _saved(ctx, grad), ctx.needs_input_grad[3]
    if not torch.is_grad_enabled() and _is_direct(
        (*problem[: OPERANDS + 1], grad, out, statistics)
    ):
        return passes.backward(problem, grad, out, statistics, wants_mask)
    problem, count = _with_key_tensor(problem), 3 + wants_mask
    if private.in_forward_mode():
        return _gradients_in_steps(problem, grad, *problem[:count])
    out = out if out is None else out.detach()
    return backward_op(*problem, grad, out, statistics, wants_mask)[:count]


# Without the fused kernels the result is not kept, and so may be changed in place.


class _Direct(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        problem, kept_key = args[OPERANDS:]
        out, statistics = passes.forward(problem)
        _save(ctx, problem, kept_key, None if statistics is None else out, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _padded(_gradients(ctx, grad), OPERANDS + 2)


_Direct.call_backward_directly()


class _Forward(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        out, statistics = forward_kernel(*args) if _is_direct(args) else _below(attention_op, args)
        ctx.mark_non_differentiable(statistics)
        results = (out, statistics) if fused.covers(Problem(*args)) else (None, None)
        _save(ctx, args, keep(args[OPERANDS]), *results)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
        return _padded(_gradients(ctx, grad), ARGUMENTS)


class _Backward(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        _save(ctx, args, keep(args[OPERANDS]), args[ARGUMENTS])
        ctx.count = 3 + args[-1]
        return _below(backward_op, args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        problem, (grad,) = _saved(ctx, grads[0])
        first = functools.partial(_gradients_in_steps, _with_key_tensor(problem))
        grad_of_grad, *found = torch.func.vjp(first, grad, *problem[: ctx.count])[1](
            grads[: ctx.count]
        )
        return *_padded(found, ARGUMENTS), grad_of_grad, None, None, None


def _recording(operator: Function, function: type[private.SingleLevelFunction]) -> Function:
    def kernel(*args: object) -> object:
        if not is_recorded(args):
            with private.below_autograd():
                return operator(*args)
        with private.single_level():
            return function.apply(*args)

    return kernel


for _operator, _function in (attention_op, _Forward), (backward_op, _Backward):
    library.impl(_operator, _recording(_operator, _function), "Autograd")
