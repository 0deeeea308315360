"""A shortcut for plain draws on the CPU. The cost of a small one is otherwise all in Python.

Each function gives None, having changed nothing, unless the call is both plain and valid. The full
path then serves it, or says what is wrong.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _native, _private
from ._generator import Generator

if TYPE_CHECKING:
    from ._law import Law

_draw = ctypes.CDLL(str(_native.CPU_LIBRARY)).torchrand_draw_flat
# FlatDraw of csrc/ops/cpu.cpp, by the type of its parameters.
_PACK = {
    kind: struct.Struct(f"=16s6q4{code}").pack for kind, code in (("float", "d"), ("SymInt", "q"))
}
_CODES = {
    torch.bool: 0,
    torch.int32: 6,
    torch.int64: 8,
    torch.float16: 13,
    torch.bfloat16: 14,
    torch.float32: 15,
    torch.float64: 16,
}  # DType
_CPU = torch.device("cpu")
_PLAIN = (Tensor, torch.nn.Parameter)
_PADDING = [(0,) * (4 - count) for count in range(5)]


def _is_eager() -> bool:
    return not (
        torch.compiler.is_compiling()
        or _private.in_function_mode()
        or _private.dispatch_modes()
        or _private.transforming()
        or _private.profiling()
        or _private.jit_tracing()
        or _private.in_forward_mode()
    )


def _is_flat(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and not _private.is_special(tensor)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.data_ptr() != 0
    )


_is_valid = functools.lru_cache(256)(_draw)


def _take_key(generator: Any, key: Any, count: int) -> tuple[Tensor, int, int, int] | None:
    """A tensor, and the seed and offset that a mask makes of it, and that mask."""
    if key is None and generator is None:  # as _tracing.random_key, but & is cheaper on integers
        key, mask = torch.randint(-(2**63), 2**63 - 1, (2,), device=_CPU), -8
    elif key is None and type(generator) is Generator:
        key, mask = generator.reserve(count), -1
    elif generator is None and _is_flat(key) and key.dtype is torch.int64 and key.shape == (2,):
        mask = -1
    else:
        return None
    seed, offset = key.tolist()
    return key, seed & mask, offset & mask, mask


def fill(
    law: Law, params: Any, target: Any, size: Any, dtype: Any, generator: Any, key: Any
) -> Tensor | None:
    """Into `target`, or else a new tensor on the CPU."""
    if not _is_eager():
        return None
    for param in params:
        if not (type(param) is int and -(2**53) <= param <= 2**53) and (
            type(param) is not float or law.number_type != "float"
        ):
            return None
    if target is None:
        for extent in size if type(size) in (tuple, list, torch.Size) else (size := (size,)):
            if type(extent) is not int or not 0 <= extent < 2**20:
                return None
        if math.prod(size) > 2**30:
            return None
        if dtype is None:
            dtype = law.default_dtype or torch.get_default_dtype()
    elif _is_flat(target) and not (
        target.is_inference() or (target.requires_grad and torch.is_grad_enabled())
    ):
        dtype = target.dtype
    else:
        return None
    if dtype not in law.dtypes or dtype not in _CODES:
        return None

    pack, code, numbers = _PACK[law.number_type], _CODES[dtype], (*params, *_PADDING[len(params)])
    if not _is_valid(pack(law.name_bytes, code, 0, 0, 0, 0, 0, *numbers)):
        return None
    out = torch.empty(*size or [()], dtype=dtype) if target is None else target
    if not out.is_cpu or (key is not None and dtype is torch.int64 and out is target):
        return None  # the default tensor type is CUDA's; or the key could lie inside the target
    source = _take_key(generator, key, count := out.numel())
    if source is None:
        return None
    _draw(pack(law.name_bytes, code, count, out.data_ptr(), 0, source[1], source[2], *numbers))
    if target is not None:
        torch.autograd.graph.increment_version(target)
    return out


def dropout(constants: Any, input: Any, p: Any, generator: Any, key: Any) -> Tensor | None:
    if not (_is_eager() and type(p) is float and 0 <= p <= 1 and _is_flat(input)):
        return None
    code = _CODES.get(input.dtype, 0)
    source = (
        _take_key(generator, key, input.numel()) if code and input.is_floating_point() else None
    )
    if source is None:
        return None
    if input.requires_grad and torch.is_grad_enabled():
        return _Dropout.apply(input, (code, source, constants(p)))
    return _drop(input, code, source[1], source[2], constants(p))


def _drop(input: Tensor, code: int, seed: int, offset: int, constants: Any) -> Tensor:
    out = torch.empty_like(input)
    _draw(
        _PACK["float"](
            b"dropout",
            code,
            out.numel(),
            out.data_ptr(),
            input.data_ptr(),
            seed,
            offset,
            *constants,
        )
    )
    return out


class _Dropout(_private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        input, (code, (key, seed, offset, mask), constants) = args
        ctx.save_for_backward(key)
        ctx.call = code, mask, constants
        return _drop(input, code, seed, offset, constants)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (key,), (code, mask, (p, scale, _, _)) = grads, ctx.saved_tensors, ctx.call
        if _is_eager() and _is_flat(grad) and not torch.is_grad_enabled():
            seed, offset = key.tolist()
            return _drop(grad, code, seed & mask, offset & mask, (p, scale, 0.0, 0.0)), None
        return _native.ops.affine_dropout.default(grad, key & mask, p, scale), None
