"""scaled_dot_product_attention, and its public operator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._arguments.devices import draws_through_cpu
from .._arguments.docstrings import documented
from .._arguments.memory import check_allocates
from .._arguments.numbers import as_number
from .._arguments.shapes import Shape, Sizes, is_empty
from .._arguments.window import Window
from .._elementwise.dtensor import is_dtensor
from .._functions.dropout import dropout
from .._operators.library import WINDOW, define_composite
from .._record.listening import unlisted
from .._sources.layouts import refusal
from .._sources.placement import Placement
from .._sources.sample_keys import samples_for_entry
from .._sources.source import Generators, Source, parse_source
from .._torch import compiler, private
from .copies import private_copies
from .derivatives import attend, in_steps
from .direct import offer
from .operands import (
    FUNCTION,
    WideValues,
    autocast_dtype,
    causal_as_given,
    check,
    check_scale,
    expanded,
    scale_of,
    with_overflows,
    with_rank,
)
from .problem import Problem
from .unfused import unfused

_Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]  # q, k, v and the mask


@documented()
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """torch's attention, with the mask that `dropout` would give its weights.

    The weights have the shape `(*batch, heads, L, S)`, which batched keys and `window` describe.
    They are never held whole, and backward keeps none of them.

    On the CPU, backward keeps copies of the operands, so that they may be written afterwards, as in
    stock. Forward mode, second derivatives, devices that draw through the CPU and DTensors do build
    the whole matrix: give a local shard a `window` to avoid that. Nested tensors are refused, and a
    floating mask gets a gradient.
    `is_causal` counts from the start of a window's block. A bad argument raises an error that is
    both a `RuntimeError` and a `ValueError`.

    Args:
        q: The queries, of shape `(*batch, heads, L, E)`.
        k: The keys, of shape `(*batch, heads, S, E)`.
        v: The values, of shape `(*batch, heads, S, Ev)`.
        attn_mask: True where a query may see a key, or else what is added to the scores. A query
            that sees none gives 0.
        dropout_p: The probability of dropping a weight. With 0 this is torch's own kernel, and no
            generator advances.
        is_causal: Whether query i sees only the keys up to i.
        scale: What the scores are multiplied by. By default it is 1 / sqrt(E).
        enable_gqa: Whether `k` and `v` may have fewer heads, each of which serves a group.

    Returns:
        The result, of shape `(*batch, heads, L, Ev)`.

    Example:
        >>> zeros = torch.zeros(2, 8)
        >>> tr.scaled_dot_product_attention(zeros, zeros, torch.eye(2), None, 0.5, key=tr.key(1))
        tensor([[1., 0.],
                [0., 0.]])
    """
    if key is window is None and not torch.compiler.is_dynamo_compiling():
        given = q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa
        if (result := offer(*given, generator)) is not None:
            return result
        if (samples := samples_for_entry(generator)) is not None:
            with private.no_function_modes():
                result = offer(*given, samples)
            if result is not None:
                return result

    def stock() -> Tensor:
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    p = as_number(FUNCTION, "dropout_p", dropout_p)
    source = parse_source(FUNCTION, generator, key, window)
    if p == 0:
        return stock()
    attn_mask, is_causal = causal_as_given(attn_mask, is_causal, q)
    shape = check(q, k, v, attn_mask, p, is_causal, enable_gqa)
    source.rows_of(shape)
    numbers = p, bool(is_causal), check_scale(scale, q)
    if is_empty(shape) or is_empty(v.shape):
        source.skip(shape, q.device)
        return stock()

    check_allocates((*shape[:-1], v.shape[-1]), q.dtype, q.device)
    if q.shape[-1] == 0:  # every score is 0
        q, k = F.pad(q, (0, 1)), F.pad(k, (0, 1))
    # The fused kernels need half precision, but a CPU would only convert it back.
    result_dtype = autocast_dtype(q)
    promoted = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    dtype = result_dtype if compiler.is_gpu(q.device) else promoted
    q, k, v = [_as_dtype(x, dtype) for x in (q, k, v)]
    attn_mask = attn_mask if attn_mask is None else with_overflows(attn_mask)
    if enable_gqa and k.shape[-3] != v.shape[-3]:
        k, v = [x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v)]
    if is_dtensor(q):
        drop = functools.partial(dropout, p=p, generator=generator, key=key, window=window)
        return unfused(q, k, v, attn_mask, numbers[1], scale_of(q, numbers[2]), drop).to(
            result_dtype
        )

    q, k, v, attn_mask = private_copies(q, k, v, attn_mask)
    wide = WideValues(v, shape)
    placed, (q, k, v, attn_mask) = _placed(
        source, shape, _aligned(q, k, wide.joined(v), attn_mask, shape)
    )
    # A checkpoint may recompute this call by `offer`, and must find operands of the same shapes.
    seen = placed.without_unit_runs()
    whole, start = seen.window[0] or shape, seen.window[1] or [0] * len(shape)
    operands = seen.view(q), seen.view(k), seen.view(v), seen.view(attn_mask)
    out = seen.restore(_attend(operands, numbers, seen.key, whole, start))
    return placed.listed(_as_dtype(wide.parted(out), result_dtype))


def _as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _aligned(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, shape: Sequence[int]
) -> _Operands:
    """The operands of weights of this shape, with its batch. They broadcast to that."""
    k, v = with_rank(k, len(shape)), with_rank(v, len(shape))
    groups = (*shape[:-3], max(k.shape[-3], v.shape[-3])) if len(shape) > 2 else ()
    mask = None if mask is None else with_rank(mask, len(shape))
    return expanded(q, shape[:-2]), expanded(k, groups), expanded(v, groups), mask


def _attend(
    operands: _Operands,
    numbers: tuple[float, bool, float | None],
    key: Tensor,
    whole: Sizes,
    start: Sizes,
) -> Tensor:
    q, k, v, mask = operands
    if q.dim() == 2:  # they have no heads
        with_heads = q[None], k[None], v[None], mask if mask is None else mask[None]
        return _attend(with_heads, numbers, key[None], (1, *whole), (0, *start))[0]
    args = *operands, key, *numbers, whole, start
    is_unfused = private.in_forward_mode() or draws_through_cpu(q.device)
    with unlisted():
        return in_steps(Problem(*args)) if is_unfused else attend(*args)


def _placed(source: Source, shape: Shape, operands: _Operands) -> tuple[Placement, _Operands]:
    """Takes the key. Inside `per_sample` the batch axis is the first, whatever the model's."""
    q, k, v, mask = operands
    if source.samples is None:
        return source.place(shape, q.device), operands
    if len(shape) == 2:
        raise refusal(FUNCTION, f"its weights of shape {shape} have no batch axis")
    samples = source.samples.along(0, heads=1)
    placed = parse_source(FUNCTION, samples, None, source.window).place(shape, q.device)
    if k.shape[0] not in (1, shape[0]):  # the heads are the batch axis, and are grouped
        k, v = [x.repeat_interleave(shape[0] // x.shape[0], 0) for x in (k, v)]
    k, v = [x.expand(shape[0], *x.shape[1:]) for x in (k, v)]
    return placed, (q, k, v, mask)


def _operator(q: Tensor, k: Tensor, v: Tensor, **named: Any) -> Tensor:
    whole, start = named.pop("window_shape", None), named.pop("window_start", None)
    window = None if whole is start is None else Window(whole, start)
    return scaled_dot_product_attention(q, k, v, **named, window=window)


define_composite(
    FUNCTION,
    "Tensor q, Tensor k, Tensor v, Tensor key, Tensor? attn_mask=None, float dropout_p=0.0, "
    f"bool is_causal=False, float? scale=None, bool enable_gqa=False, {WINDOW}",
    _operator,
)
