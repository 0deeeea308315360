"""Copying chosen slices of a tensor with torch's operators, which autograd and tracers follow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.dtypes import FLOAT8
from .._arguments.memory import is_recorded
from .._operators.launch import key_tensor
from .._operators.library import define_opaque, library
from .._operators.saved import keep, restore
from .._torch import private

_UNINDEXED = {torch.uint16, torch.uint32, torch.uint64, *FLOAT8}  # torch cannot gather them
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def take_slices(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim`. Any dimensions of `index` before its last are the input's first."""
    # torch would save the index where saved-tensor hooks can round it.
    may_be_hooked = torch.compiler.is_compiling() or private.saved_tensor_hooks(True)
    is_transformed = private.transforming() or private.in_forward_mode()
    if may_be_hooked and is_recorded([input]) and not is_transformed:
        return _take(input, dim, index)
    return _gather(input, dim, index)


def _spread(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """The index for every element of a result of this shape."""
    thin = [size if i < index.dim() - 1 or i == dim else 1 for i, size in enumerate(shape)]
    return index.reshape(thin).expand(shape)


def _gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if input.dtype in _UNINDEXED:
        return _gather(input.view(_SIGNED[input.element_size()]), dim, index).view(input.dtype)
    if index.dim() == 1 and not private.transforming():  # vmap loops over index_select's backward
        return input.index_select(dim, index)
    shape = [*input.shape[:dim], index.shape[-1], *input.shape[dim + 1 :]]
    return input.gather(dim, _spread(index, dim, shape))


def _keep_index(ctx: Any, inputs: tuple[Tensor, int, Tensor], output: Tensor) -> None:
    input, ctx.dim, index = inputs
    ctx.shape, ctx.index = input.shape, keep(index)


def _scatter(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    index = key_tensor(restore(ctx.index, grad))
    spread = _spread(index, ctx.dim, grad.shape)
    return grad.new_zeros(ctx.shape).scatter_add(ctx.dim, spread, grad), None, None


def _gather_contiguous(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return _gather(input, dim, index).contiguous()


_take = define_opaque(
    "_take(Tensor input, int dim, Tensor index) -> Tensor", _gather_contiguous, _gather_contiguous
)
torch.library.register_autograd(_take, _scatter, setup_context=_keep_index, lib=library)
