"""A shortcut for eager draws on the CPU. The cost of a small one is otherwise all in Python.

Each function gives None, having changed nothing, unless the call is both plain and valid. The full
path then serves it, or says what is wrong. Every call and loop here shows in the time.
"""

from __future__ import annotations

import array
import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _native, _plan, _private
from ._generator import Generator
from ._operator import dense
from ._plan import ONE_KEY, Layout, Plan, accepts, draw
from ._tracing import KEY_MASK, KEY_RANGE
from ._window import Window

if TYPE_CHECKING:
    from ._effect import Effect
    from ._law import Law

_PLAIN = (Tensor, torch.nn.Parameter)
_are_integers = frozenset([int]).issuperset
_DEFAULT = None, ONE_KEY  # what _look_at gives for no generator, key or window


class _Declined(Exception):
    pass


class _Scratch(threading.local):
    """Where a default key is drawn when nothing will keep it."""

    def __init__(self) -> None:
        with torch.inference_mode(False), _private.no_dispatch_modes():
            self.key = torch.empty(2, dtype=torch.int64, device="cpu")


_scratch = _Scratch()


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


def _look_at_params(law: Law, params: Any, tensors_too: bool) -> tuple[Any, Any]:
    """Their layouts and values. Only a new output is sure not to overlap a tensor."""
    found: list[Any] = []
    for param, code in zip(params, law.number_layouts, strict=True):
        kind = type(param)
        if (kind is float and code == "d") or (kind is int and -(2**53) <= param <= 2**53):
            found.append((code, param))
        else:
            found.append(_look(param))
            if not tensors_too or (param.requires_grad and torch.is_grad_enabled()):
                raise _Declined
    layouts, values = zip(*found, strict=True)
    return layouts, values


def _look_at(generator: Any, key: Any, window: Any) -> tuple[Any, Layout]:
    """The window and the key's layout, as a plan takes them."""
    if window is not None:
        if type(window) is not Window:
            raise _Declined
        window = _integers(window[0]), _integers(window[1])
    if generator is None:
        return window, ONE_KEY if key is None else _look(key)[0]
    if key is None and type(generator) is Generator and generator._state.is_cpu:
        return window, ONE_KEY
    raise _Declined


def _draw(plan: Plan, out: Tensor, values: Any, generator: Any, key: Any) -> Tensor:
    """Takes the key, draws, and returns the key."""
    key_mask = -1
    if generator is not None:
        key = generator.reserve(plan.positions)
    elif key is None:
        key_mask, key = KEY_MASK, _scratch.key.random_(*KEY_RANGE)
    if not draw(plan.description, plan.pack(key_mask, out.data_ptr(), key.data_ptr(), *values)):
        raise _Declined
    return key


def fill(
    law: Law, params: Any, out: Any, size: Any, dtype: Any, generator: Any, key: Any, window: Any
) -> Tensor | None:
    """Into `out`, or else a new tensor on the CPU."""
    if _private.is_watched():
        return None
    try:
        layouts, values = law.number_layouts, params
        for param in params:
            if type(param) is not float or law.number_type != "float":
                layouts, values = _look_at_params(law, params, out is None)
                break
        source = (
            _DEFAULT if generator is key is window is None else _look_at(generator, key, window)
        )

        if fills := out is not None:
            layout, address = _look(out)
            plan = _plan.for_target(law, layout, source, layouts)
            # A parameter is filled as under no_grad.
            recorded = out.requires_grad and torch.is_grad_enabled() and not out.is_leaf
            if recorded or out.is_inference():
                return None
            if key is not None and plan and key.data_ptr() - address in plan.near:
                return None
        elif dtype is None or type(dtype) is torch.dtype:
            size = size if size is None else (size,) if type(size) is int else _integers(size)
            plan = _plan.for_new(law, size, dtype, torch.get_default_dtype(), source, layouts)
        else:
            return None
        # A generator may move only once the draw is sure.
        if plan is None or (
            key is None and not accepts(plan.description, plan.pack(0, 0, 0, *values))
        ):
            return None
        if not fills:
            dtype, size, strides = plan.out
            out = torch.empty_strided(size, strides, dtype=dtype)
            if not out.is_cpu:  # the default tensor type is CUDA's
                return None
        _draw(plan, out, values, generator, key)
    except _Declined:
        return None
    if fills:
        _private.increment_version((out,))
    return out


def apply(
    effect: Effect,
    inputs: Any,
    numbers: Any,
    inplace: bool,
    mask: Any,
    generator: Any,
    key: Any,
    window: Any,
) -> Tensor | None:
    """Into a new tensor or a lone input. Where autograd records, it serves only the dropouts."""
    if _private.is_watched():
        return None
    try:
        input = inputs[0]
        layout, address = _look(input)
        layouts: Any = (layout,)
        values: Any = (address,)
        recorded = input.requires_grad
        if len(inputs) == 2:
            layouts, values = zip((layout, address), _look(inputs[1]), strict=True)
            recorded |= inputs[1].requires_grad
        recorded = recorded and torch.is_grad_enabled()
        constants = effect.plain_constants(numbers, layout[0])
        if constants is None or (recorded and effect.sampler != "dropout"):
            return None
        mask = None if mask is None else _integers(mask)
        source = (
            _DEFAULT if generator is key is window is None else _look_at(generator, key, window)
        )
        dtype = layout[0] if recorded else effect.dtype(inputs, numbers)
        if not inplace:
            out = torch.empty_like(input) if recorded else torch.empty_like(input, dtype=dtype)
        elif len(inputs) == 1 and _may_write(input, recorded):
            out = input
        else:
            return None
        plan = _plan.for_effect(
            effect, (dtype, out.stride()), layouts, len(constants), mask, source
        )
        if plan is None:
            return None
        if recorded:
            call = plan, out, values + constants, generator, key, (effect, layout, mask, source)
            return _Dropout.apply(input, call)
        _draw(plan, out, values + constants, generator, key)
    except _Declined:
        return None
    if inplace:
        _private.increment_version((out,))
    return out


def _may_write(input: Tensor, recorded: bool) -> bool:
    """Whether autograd is sure to have no objection."""
    if recorded:
        return not input.is_leaf and _private.base_of(input) is input
    return not input.is_inference()


class _Dropout(_private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, call: Any) -> Tensor:
        plan, out, values, generator, given, geometry = call
        key, held = _draw(plan, out, values, generator, given), None
        if out is input:
            ctx.mark_dirty(out)
        ctx.set_materialize_grads(False)
        # Saving a tensor costs a tenth of the call. But hooks must see what the full path saves,
        # since a checkpoint may recompute one path through the other.
        if given is not None or _private.saved_tensor_hooks(True):
            ctx.save_for_backward(key.clone() if key is _scratch.key else key)
        else:
            held = array.array("q", key.tolist())
        ctx.call = plan, held, values, geometry
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        plan, held, (_, p, scale, _, _), (effect, planned, mask, (window, planned_key)) = ctx.call
        (key,) = ctx.saved_tensors or (None,)  # which raises if the graph was freed
        if not (_private.is_watched() or torch.is_grad_enabled()):
            try:
                layout, address = _look(grad)
                key_layout, key_address = (ONE_KEY, held.buffer_info()[0]) if held else _look(key)
                out = torch.empty_like(grad)
                if (layout, key_layout, out.stride()) != (planned, planned_key, plan.out[2]):
                    result, source = (layout[0], out.stride()), (window, key_layout)
                    plan = _plan.for_effect(effect, result, (layout,), 4, mask, source)
            except _Declined:
                plan = None
            if plan is not None:
                values = plan.pack(-1, out.data_ptr(), key_address, address, p, scale, 0.0, 0.0)
                if draw(plan.description, values):
                    return out, None
        key = torch.tensor(held.tolist(), device="cpu") if held else key
        operator = _native.ops.affine_dropout.default
        return operator(dense(grad), key, p, scale, 0.0, 0.0, mask, *window or ()), None
