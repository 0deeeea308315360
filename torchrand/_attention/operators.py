"""The operators of attention's two passes, with their fake, autograd and vmap rules."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._arguments.memory import is_recorded
from .._arguments.tensors import PLAIN_TYPES
from .._functions.dropout import DROPOUT
from .._operators.derivatives import savable
from .._operators.launch import key_tensor
from .._operators.library import define_opaque, is_unwatched, library
from .._operators.saved import keep, restore
from .._record.listening import list_operator
from .._torch import compiler, graphs, private
from .._types import Args, Dims, Function, VmapInfo
from . import blockwise, fused, on_cpu
from .operands import FUNCTION
from .problem import Problem
from .unfused import unfused, without_autocast

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor key, float p, bool is_causal, "
    "float? scale, SymInt[] window_shape, SymInt[] window_start"
)
_OPERANDS, _ARGUMENTS = 4, len(Problem._fields)  # the operands are the tensors before the key


def _like(x: Tensor) -> Tensor:
    """An empty tensor in x's layout, which a model's projection then takes without a copy."""
    return torch.empty_like(x) if x.dim() <= 4 else x.new_empty(x.shape)


def _allocate(*args: Any) -> tuple[Tensor, Tensor]:
    """The result, laid out as stock's is, and the statistics that the fused kernels need."""
    problem = Problem(*args)
    q, width = problem.q, problem.v.shape[-1]
    if compiler.is_gpu(q.device) and compiler.is_tracing():
        graphs.rewrite_before_lowering()
    is_fused = fused.covers(problem)
    out = _like(q) if is_fused and q.shape[-1] == width else q.new_empty((*q.shape[:-1], width))
    return out, q.new_empty((*q.shape[:-1], fused.STATISTICS * is_fused), dtype=torch.float32)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    problem, (out, statistics) = Problem(*args), _allocate(*args)
    if out.numel() == 0 or problem.k.numel() == 0:  # which vmap and the compiler cannot foresee
        return out.zero_(), statistics.zero_()
    if fused.runs(problem):
        fused.forward(problem, out, statistics)
    else:
        with without_autocast(out):
            _path_of(problem).forward(problem, out)
        statistics.zero_()
    size = *out.shape[:-1], problem.k.shape[-2]
    list_operator(FUNCTION, out, problem.key, size, None, problem.whole, problem.start)
    return out, statistics


def _allocate_gradients(*args: Any) -> tuple[Tensor, ...]:
    (q, k, v, mask), wants_mask = args[:_OPERANDS], args[-1]
    dmask = mask.new_empty(mask.shape) if wants_mask else q.new_empty(0)
    return _like(q), _like(k), _like(v), dmask


def _backward(*args: Any) -> tuple[Tensor, ...]:
    problem, (grad, out, statistics, wants_mask) = Problem(*args[:_ARGUMENTS]), args[_ARGUMENTS:]
    dq, dk, dv, dmask = _allocate_gradients(*args)
    if grad.numel() == 0 or problem.k.numel() == 0:
        return dq.zero_(), dk.zero_(), dv.zero_(), dmask.zero_()
    if out is not None and not wants_mask and fused.runs(problem):
        fused.backward(problem, grad, out, statistics, dq, dk, dv)
        return dq, dk, dv, dmask
    total = dmask.zero_().to(torch.promote_types(dmask.dtype, problem.precision))
    with without_autocast(grad):
        path = _path_of(problem)
        path.backward(problem, grad, dq, dk, dv, total if wants_mask else None)
    return dq, dk, dv, total.to(dmask.dtype)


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


def _path_of(problem: Problem) -> Any:
    """The module that computes what the fused kernels do not cover."""
    return on_cpu if on_cpu.runs(problem) else blockwise


def _is_plain(x: Tensor) -> bool:
    """Whether its memory holds its values, which the dispatcher would otherwise see to."""
    return type(x) in PLAIN_TYPES and not (
        private.is_special(x) or x.is_neg() or private.is_zero_tensor(x)
    )


def _is_direct(args: Args) -> bool:
    """Whether nothing could tell that the dispatcher was skipped. It is a third of a small call."""
    return is_unwatched() and all([_is_plain(x) for x in args if isinstance(x, Tensor)])


def attend(*args: object) -> Tensor:
    """The result of the Problem with these fields."""
    if not _is_direct(args):
        return _attend(*args)[0]
    return (_Forward.apply if is_recorded(args[:_OPERANDS]) else _forward)(*args)[0]


def _below(operator: Function, args: Args) -> Any:
    # A Function turns both modes off, but the levels of torch.func further in need them.
    further_in = private.transforming()
    with torch.set_grad_enabled(further_in), private.forward_grad(further_in):  # noqa: SIM117
        with private.below_autograd():
            return operator(*args)


def _save(ctx: Any, args: Args, *others: Tensor | None) -> None:
    ctx.save_for_backward(*[x if x is None else savable(x) for x in (*args[:_OPERANDS], *others)])
    ctx.key, ctx.numbers = keep(args[_OPERANDS]), args[_OPERANDS + 1 : _ARGUMENTS]


def _saved(ctx: Any, grad: Tensor) -> tuple[Problem, Args]:
    saved, key = ctx.saved_tensors, key_tensor(restore(ctx.key, grad))
    return Problem(*saved[:_OPERANDS], key, *ctx.numbers), saved[_OPERANDS:]  # type: ignore[call-arg]


def _padded(gradients: tuple[Tensor | None, ...], count: int) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (count - len(gradients))


class _Forward(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        out, statistics = _forward(*args) if _is_direct(args) else _below(_attend, args)
        ctx.mark_non_differentiable(statistics)
        # Without the fused kernels the result is not kept, and so may be changed in place.
        _save(ctx, args, *((out, statistics) if fused.covers(Problem(*args)) else (None, None)))
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
        (problem, (out, statistics)), count = _saved(ctx, grad), 3 + ctx.needs_input_grad[3]
        if private.in_forward_mode():
            found = _gradients_in_steps(problem, grad, *problem[:count])
        else:
            out = out if out is None else out.detach()
            args = *problem, grad, out, statistics, count == 4
            is_direct = not torch.is_grad_enabled() and _is_direct(args)
            found = (_backward if is_direct else _attend_backward)(*args)[:count]
        return _padded(found, _ARGUMENTS)


class _Backward(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        _save(ctx, args, args[_ARGUMENTS])
        ctx.count = 3 + args[-1]
        return _below(_attend_backward, args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        problem, (grad,) = _saved(ctx, grads[0])
        first = functools.partial(_gradients_in_steps, problem)
        by_grad, *found = torch.func.vjp(first, grad, *problem[: ctx.count])[1](grads[: ctx.count])
        return *_padded(tuple(found), _ARGUMENTS), by_grad, None, None, None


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
