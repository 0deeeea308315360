"""The operators of attention's two passes, with their fake, autograd and vmap rules."""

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
from .._operators.library import define_opaque, library
from .._operators.saved import keep, restore
from .._record.listening import list_operator
from .._torch import compiler, graphs, private
from .._types import Args, Dims, Function, VmapInfo
from . import fused, passes
from .operands import FUNCTION
from .problem import Problem
from .unfused import unfused

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor key, float p, bool is_causal, "
    "float? scale, SymInt[] window_shape, SymInt[] window_start"
)
_OPERANDS, _ARGUMENTS = 4, len(Problem._fields)  # the operands are the tensors before the key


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


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*args)
    out, statistics = _with_statistics(*passes.forward(problem))
    size = *out.shape[:-1], problem.k.shape[-2]
    list_operator(FUNCTION, out, problem.key, size, None, problem.whole, problem.start)
    return out, statistics


def _allocate_gradients(*args: Any) -> tuple[Tensor, ...]:
    return _with_mask(passes.allocate_gradients(Problem(*args[:_ARGUMENTS]), args[-1]))


def _backward(*args: Any) -> tuple[Tensor, ...]:
    return _with_mask(passes.backward(Problem(*args[:_ARGUMENTS]), *args[_ARGUMENTS:]))


_attend = define_opaque(f"_attention({_PROBLEM}) -> (Tensor, Tensor)", _forward, _allocate)
_attend_backward = define_opaque(
    f"_attention_backward({_PROBLEM}, Tensor grad, Tensor? out, Tensor? statistics, "
    "bool wants_mask) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _allocate_gradients,
)


# Derivatives.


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
        return _attend(*args)[0]
    problem = Problem(*args)
    return attend_directly(problem, keep(problem.key) if is_recorded(args) else None)  # type: ignore[arg-type]


def attend_directly(problem: Problem, kept_key: object) -> Tensor:
    """For a problem that the entry can read. Nothing may change `kept_key` before backward."""
    operands = problem[:_OPERANDS]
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
    ctx.save_for_backward(*[x if x is None else savable(x) for x in (*args[:_OPERANDS], *others)])
    ctx.key, ctx.numbers = kept_key, args[_OPERANDS + 1 : _ARGUMENTS]


def _saved(ctx: Any, grad: Tensor) -> tuple[Problem, Args]:
    saved, key = ctx.saved_tensors, restore(ctx.key, grad)
    return Problem(*saved[:_OPERANDS], key, *ctx.numbers), saved[_OPERANDS:]  # type: ignore[call-arg]


def _with_key_tensor(problem: Problem) -> Problem:
    return problem._replace(key=key_tensor(problem.key))


def _padded(gradients: Sequence[Tensor], count: int) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (count - len(gradients))


def _gradients(ctx: Any, grad: Tensor) -> Sequence[Tensor]:
    """Those of q, k and v, and of the mask if it needs one."""
    (problem, (out, statistics)), wants_mask = _saved(ctx, grad), ctx.needs_input_grad[3]
    if not torch.is_grad_enabled() and _is_direct(
        (*problem[: _OPERANDS + 1], grad, out, statistics)
    ):
        return passes.backward(problem, grad, out, statistics, wants_mask)
    problem, count = _with_key_tensor(problem), 3 + wants_mask
    if private.in_forward_mode():
        return _gradients_in_steps(problem, grad, *problem[:count])
    out = out if out is None else out.detach()
    return _attend_backward(*problem, grad, out, statistics, wants_mask)[:count]


# Without the fused kernels the result is not kept, and so may be changed in place.


class _Direct(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        problem, kept_key = args[_OPERANDS:]
        out, statistics = passes.forward(problem)
        _save(ctx, problem, kept_key, None if statistics is None else out, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _padded(_gradients(ctx, grad), _OPERANDS + 2)


_Direct.call_backward_directly()


class _Forward(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        out, statistics = _forward(*args) if _is_direct(args) else _below(_attend, args)
        ctx.mark_non_differentiable(statistics)
        results = (out, statistics) if fused.covers(Problem(*args)) else (None, None)
        _save(ctx, args, keep(args[_OPERANDS]), *results)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
        return _padded(_gradients(ctx, grad), _ARGUMENTS)


class _Backward(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        _save(ctx, args, keep(args[_OPERANDS]), args[_ARGUMENTS])
        ctx.count = 3 + args[-1]
        return _below(_attend_backward, args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        problem, (grad,) = _saved(ctx, grads[0])
        first = functools.partial(_gradients_in_steps, _with_key_tensor(problem))
        by_grad, *found = torch.func.vjp(first, grad, *problem[: ctx.count])[1](grads[: ctx.count])
        return *_padded(found, _ARGUMENTS), by_grad, None, None, None


def _recording(operator: Function, function: type[private.SingleLevelFunction]) -> Function:
    def kernel(*args: object) -> object:
        if not (torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in args)):
            with private.below_autograd():
                return operator(*args)
        with private.single_level():
            return function.apply(*args)

    return kernel


def _mapping(operator: Function) -> Function:
    """One call, in which vmap's dimension is the first of the batch, the key's too."""

    def rule(info: VmapInfo, dims: Dims, *args: Any) -> object:
        rows, mapped = info.batch_size, list(args)
        for i, (x, dim) in enumerate(zip(args, dims, strict=True)):
            if isinstance(x, Tensor):
                mapped[i] = x.expand(rows, *x.shape) if dim is None else x.movedim(dim, 0)
        whole, start = args[_ARGUMENTS - 2 : _ARGUMENTS]
        mapped[_ARGUMENTS - 2 : _ARGUMENTS] = [rows, *whole], [0, *start]
        results = operator(*mapped)
        return results, tuple(0 if x.dim() > 1 else None for x in results)

    return rule


for _operator, _function in (_attend, _Forward), (_attend_backward, _Backward):
    library.impl(_operator, _recording(_operator, _function), "Autograd")
    torch.library.register_vmap(_operator, _mapping(_operator), lib=library)
