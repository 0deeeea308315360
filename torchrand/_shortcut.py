"""A shortcut for eager draws on the CPU. The cost of a small one is otherwise all in Python.

Each function gives None, having changed nothing, unless the call is both plain and valid. The full
path then serves it, or says what is wrong.
"""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _checks, _native, _private
from ._generator import Generator
from ._plan import ONE_KEY, Layout, Plan, accepts, draw, plan
from ._tracing import KEY_MASK, KEY_RANGE
from ._window import Window

if TYPE_CHECKING:
    from ._effect import Effect
    from ._law import Law

_PLAIN = (Tensor, torch.nn.Parameter)
_are_integers = frozenset([int]).issuperset
_MOST_ELEMENTS = 2**40  # so that torch.empty can only fail for want of memory


class _Declined(Exception):
    pass


class _Scratch(threading.local):
    """Where a default key is drawn when nothing will keep it."""

    key: Tensor | None = None


_scratch = _Scratch()


def _is_eager() -> bool:
    return not (_private.is_watched() or _private.in_function_mode() or _private.in_forward_mode())


def _look(tensor: Any) -> tuple[Layout, int]:
    """The layout and address of a tensor that is plain memory."""
    if type(tensor) in _PLAIN and tensor.is_cpu:
        try:
            if (address := tensor.data_ptr()) and not tensor.is_neg():
                return (tensor.dtype, tensor.shape, tensor.stride()), address
        except RuntimeError:  # it is nested, sparse or a wrapper
            pass
    raise _Declined


def _integers(sequence: Any) -> tuple[int, ...]:
    if type(sequence) in (tuple, list, torch.Size) and _are_integers(map(type, sequence)):
        return tuple(sequence)
    raise _Declined


def _is_recorded(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _draw(
    sampler: str,
    out: Tensor,
    layouts: list[Any],
    values: list[Any],
    source: tuple[Any, Any, Any],
    mask: Any = None,
    keeps_key: bool = False,
) -> Tensor:
    """Draws into `out` from operands with these layouts and values, and returns the key."""
    generator, key, window = source
    if window is not None:
        if type(window) is not Window:
            raise _Declined
        window = _integers(window[0]), _integers(window[1])
    layout, address = _look(out)
    if key is None and (
        generator is None or (type(generator) is Generator and generator._state.is_cpu)
    ):
        key_layout, key_address = ONE_KEY, 0
    elif generator is None:
        key_layout, key_address = _look(key)
    else:
        raise _Declined
    found: Plan | None = plan(sampler, window, mask, layout, key_layout, *layouts)
    if found is None:
        raise _Declined
    description, pack, positions = found

    key_mask = -1
    if key is None:  # a generator may move only once the draw is sure
        if not accepts(description, pack(0, address, 0, *values)):
            raise _Declined
        if generator is not None:
            key = generator.reserve(positions)
        else:
            key_mask, key = KEY_MASK, None if keeps_key else _scratch.key
            if key is None:
                key = torch.empty_strided((2,), (1,), dtype=torch.int64, device="cpu")
                if not keeps_key and not key.is_inference():
                    _scratch.key = key
            key.random_(*KEY_RANGE)
        key_address = key.data_ptr()
    if not draw(description, pack(key_mask, address, key_address, *values)):
        raise _Declined
    return key


def _new(law: Law, tensors: list[Tensor], size: Any, dtype: Any) -> Tensor:
    if size is None:
        try:
            size = _checks.broadcast("", {str(i): each.shape for i, each in enumerate(tensors)})
        except ValueError:
            raise _Declined from None
    size = (size,) if type(size) is int else _integers(size)
    dtype = law.dtype_of(tensors) if dtype is None else dtype
    if dtype not in law.dtypes or min(size, default=1) < 1 or math.prod(size) > _MOST_ELEMENTS:
        raise _Declined
    return torch.empty(*size or [()], dtype=dtype)  # which parses integers faster than a tuple


def fill(
    law: Law, params: Any, target: Any, size: Any, dtype: Any, source: tuple[Any, Any, Any]
) -> Tensor | None:
    """Into `target`, or else a new tensor on the CPU."""
    if not _is_eager():
        return None
    layouts: list[Any] = []
    values, tensors, code = [], [], law.number_code
    try:
        for param in params:
            kind = type(param)
            if (kind is float and code == "d") or (kind is int and -(2**53) <= param <= 2**53):
                layouts.append(code)
            else:
                tensors.append(param)
                layout, param = _look(param)
                layouts.append(layout)
                # A target could overlap it.
                if (
                    target is not None
                    or layout[0] not in law.param_dtypes
                    or _is_recorded(tensors[-1])
                ):
                    raise _Declined
            values.append(param)

        if target is None:
            _draw(law.name, out := _new(law, tensors, size, dtype), layouts, values, source)
            return out
        if type(target) not in _PLAIN or _is_recorded(target) or target.is_inference():
            return None
        dtype = target.dtype
        if dtype not in law.dtypes or (dtype is torch.int64 and source[1] is not None):
            return None  # the key could lie inside the target
        _draw(law.name, target, layouts, values, source)
    except _Declined:
        return None
    _private.increment_version(target)
    return target


def apply(effect: Effect, inputs: Any, numbers: Any, mask: Any, source: Any) -> Tensor | None:
    """Into a new tensor. Of the effects that autograd records, it serves the dropouts."""
    if not _is_eager():
        return None
    layouts: list[Any] = []
    values: list[Any] = []
    try:
        recorded = False
        for input in inputs:
            layout, address = _look(input)
            layouts.append(layout)
            values.append(address)
            recorded |= _is_recorded(input)
            if layout[0] not in effect.input_dtypes or (recorded and effect.sampler != "dropout"):
                return None
        mask = None if mask is None else _integers(mask)
        constants = effect.plain_constants(numbers, layouts[0][0])
        if constants is None:
            return None
        layouts += "d" * len(constants)
        values += constants
        if recorded:
            return _Dropout.apply(inputs[0], (layouts, values, source, mask))
        out = torch.empty_like(inputs[0], dtype=effect.dtype(inputs, numbers))
        _draw(effect.sampler, out, layouts, values, source, mask)
        return out
    except _Declined:
        return None


class _Dropout(_private.SingleLevelFunction):
    """It saves what the full path does, since a checkpoint may recompute one through the other."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        input, (layouts, values, source, mask) = args
        out = torch.empty_like(input)
        ctx.save_for_backward(_draw("dropout", out, layouts, values, source, mask, keeps_key=True))
        window = source[2] and Window(tuple(source[2][0]), tuple(source[2][1]))
        ctx.call = values[1], values[2], mask, window
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (key,), (p, scale, mask, window) = grads, ctx.saved_tensors, ctx.call
        if _is_eager() and not torch.is_grad_enabled():
            try:
                layout, address = _look(grad)
                out, values = torch.empty_like(grad), [address, p, scale, 0.0, 0.0]
                _draw("dropout", out, [layout, *"dddd"], values, (None, key, window), mask)
                return out, None
            except _Declined:
                pass
        operator = _native.ops.affine_dropout.default
        return operator(grad, key, p, scale, 0.0, 0.0, mask, *window or ()), None
