"""The one autograd Function, which serves every operator in backward and in forward mode.

torch.library.register_autograd would give silent zeros under torch.func.jvp.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._torch import private
from .._types import Args
from .launch import Key
from .saved import keep, restore

# derivative(i, v, key, saved, others) is v times the derivative of an operator's result by its
# input i. The inputs are its tensors other than the key, and `saved` holds them if it asked for
# that. `others` are its arguments that are no tensors. Every Jacobian here is symmetric, so one
# function serves both modes.
Derivative = Callable[[int, Tensor, Key, Sequence[Tensor], Args], Tensor]


def zero_derivative(_: int, v: Tensor, *__: object) -> Tensor:
    return torch.zeros_like(v)


class Recorded(private.SingleLevelFunction):
    """Enters a call into autograd's graph: `apply(*inputs, (result, saves, call))`.

    `result` is the result, or a function that computes it. If it is the first input, that has been
    changed in place. `call` is (derivative, key, others). `saves` says whether to keep the inputs.
    It may be None in place of False, if forward mode is off and nothing can change the key.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        result, saves, call = inputs[-1]
        if callable(result):
            result = result()
        elif result is inputs[0]:
            ctx.mark_dirty(result)
        ctx.materialize_grads = False
        if saves is None:
            ctx.call = call
            return result
        ctx.call = call if type(call[1]) is tuple else (call[0], keep(call[1]), call[2])
        saved = [savable(tensor) for tensor in inputs[:-1]] if saves else []
        ctx.save_for_backward(*saved)
        if private.in_forward_mode():
            ctx.save_for_forward(*saved)
            ctx.result = result.shape, result.dtype, result.device
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # The engine sums each gradient to its input's shape, and casts it.
        (derivative, key, others), needed = ctx.call, ctx.needs_input_grad
        saved = ctx.saved_tensors  # which raises if the graph was freed
        if grad is None:
            return (None,) * len(needed)
        if grad.layout is not torch.strided and not grad.is_nested:
            grad = grad.to_dense()
        if type(key) is not tuple:
            key = restore(key, grad)
        if len(needed) == 2:
            return derivative(0, grad, key, saved, others), None
        args = grad, key, saved, others
        return tuple([derivative(i, *args) if need else None for i, need in enumerate(needed)])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        (derivative, key, others), (shape, dtype, device) = ctx.call, ctx.result
        if not dtype.is_floating_point:
            return None
        with private.forward_grad(private.transforming()):  # for an outer jvp
            # The saved tensors' tangents at this level are not wanted again.
            saved = [
                unpack_dual(x).primal if x.is_floating_point() else x for x in ctx.saved_tensors
            ]
            terms = [
                derivative(i, v.to(device).expand(shape), restore(key, v), saved, others)
                for i, v in enumerate(tangents)
                if v is not None and v.is_floating_point()
            ]
            return sum(terms[1:], terms[0]).to(dtype, copy=True)


Recorded.call_backward_directly()


def savable(tensor: Tensor) -> Tensor:
    """Copies an inference tensor, which autograd would refuse to save after the draw was made."""
    return tensor.clone() if not private.is_special(tensor) and tensor.is_inference() else tensor
