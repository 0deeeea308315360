"""The copies of attention's operands that backward keeps on the CPU.

Stock's attention with dropout keeps only its own temporaries there, so programs write to the
operands afterwards, as in `x += attention(x, ...)`. Its kernels for a GPU keep the operands.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._arguments.memory import is_concrete, is_recorded
from .._torch import compiler, private

_last_mask: Callable[[], Tensor | None] = lambda: None  # noqa: E731


def _unexpanded(x: Tensor) -> Tensor:
    """One element along each axis that was expanded, unless each must get its own gradient."""
    if x.requires_grad or 0 not in x.stride():
        return x
    return x[tuple([slice(None if stride else 1) for stride in x.stride()])]


def _copy(x: Tensor) -> Tensor:
    own = _unexpanded(x)
    return x.clone() if own is x else own.clone().expand(x.shape)


def _copy_of_mask(mask: Tensor) -> Tensor:
    """A mask grows with the square of the length, so layers with equal masks share one copy."""
    global _last_mask
    if mask.requires_grad or not is_concrete(mask) or private.in_forward_mode():
        return _unexpanded(mask).clone()
    mask, last = _unexpanded(mask), _last_mask()
    if last is None or last.dtype is not mask.dtype or not torch.equal(last, mask):
        last = mask.clone()
        _last_mask = weakref.ref(last)
    return last


def private_copies(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Copies the operands for backward, or returns them if no copy is needed."""
    if not (q.is_cpu and is_recorded([q, k, v, mask])):
        return q, k, v, mask
    if compiler.is_compiling():  # inductor drops needless copies
        return q.clone(), k.clone(), v.clone(), mask if mask is None else mask.clone()
    q_copy = _copy(q)
    k_copy = q_copy if k is q else _copy(k)
    v_copy = q_copy if v is q else k_copy if v is k else _copy(v)
    return q_copy, k_copy, v_copy, mask if mask is None else _copy_of_mask(mask)
