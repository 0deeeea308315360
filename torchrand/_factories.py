"""rand, randn and their _like forms, with the keywords of their namesakes in torch."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor

from . import _checks, _dtensor, _private
from ._checks import Device, Size
from ._continuous import NORMAL, UNIFORM
from ._law import Into, Law
from ._operator import define_composite
from ._source import Source
from ._window import Window


def _check_keywords(
    function: str,
    dtype: torch.dtype,
    layout: torch.layout | None,
    requires_grad: bool,
    unknown: dict[str, object],
) -> None:
    if unknown:
        raise TypeError(f"torchrand.{function} takes no keyword {', '.join(unknown)}")
    if layout not in (None, torch.strided):
        raise _checks.bad_type(function, "layout", "torch.strided", layout)
    _checks.check_flag(function, "requires_grad", requires_grad)
    if requires_grad:
        _checks.check_dtype(function, "a dtype that requires grad", dtype, _checks.FLOATING)


def create(
    function: str,
    law: Law,
    params: tuple[Any, ...],
    size: Any,
    source: tuple[Any, Any, Any],
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    **unknown: object,
) -> Tensor:
    """A draw with torch's factory keywords. `source` is (generator, key, window)."""
    dtype = torch.float64 if dtype is float else dtype
    if out is layout is None and requires_grad is pin_memory is False and not unknown:
        return law.draw(params, size, dtype, device, *source, function)
    chosen = dtype or getattr(out, "dtype", law.default_dtype) or torch.get_default_dtype()
    _check_keywords(function, chosen, layout, requires_grad, unknown)
    if out is None and not pin_memory:
        result = law.draw(params, size, dtype, device, *source, function)
        return result.requires_grad_() if requires_grad else result

    shape = _checks.as_shape(function, "size", size)
    if out is None:
        out = torch.empty(shape, dtype=dtype or law.default_dtype, device=device, pin_memory=True)
    _checks.check_out(function, out, shape, chosen, device)
    if out.shape == shape:
        law.draw(params, Into(out), None, None, *source, function)
    else:
        out.set_(law.draw(params, shape, chosen, out.device, *source, function))  # type: ignore[call-overload]
    return out.requires_grad_() if requires_grad else out


def create_like(
    function: str,
    law: Law,
    params: tuple[Any, ...],
    input: Tensor,
    source: tuple[Any, Any, Any],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
    **unknown: object,
) -> Tensor:
    _checks.check_tensor(function, "input", input, (*_checks.REAL, *_checks.FLOAT8))
    dtype = input.dtype if dtype is None else dtype
    _checks.check_dtype(function, "dtype", dtype, law.dtypes)
    _check_keywords(function, dtype, layout, requires_grad, unknown)
    device = input.device if device is None else _checks.as_device(function, "device", device)
    plain = _private.transforming() or (
        memory_format is torch.preserve_format and input.is_contiguous()
    )
    if plain and not pin_memory and not _dtensor.is_dtensor(input):  # then a pure operator will do
        out = law.draw(params, input.shape, dtype, device, *source, function)
        return out.requires_grad_() if requires_grad else out
    out = torch.empty_like(input, dtype=dtype, device=device, memory_format=memory_format)
    out = law.draw(
        params, Into(out.pin_memory() if pin_memory else out), None, None, *source, function
    )
    return out.requires_grad_() if requires_grad else out


class _New(Protocol):
    def __call__(self, *size: Size, **keywords: Any) -> Tensor: ...


class _Like(Protocol):
    def __call__(self, input: Tensor, **keywords: Any) -> Tensor: ...


def _standard(name: str, law: Law, doc: str) -> tuple[_New, _Like]:
    def new(
        *size: Size,
        generator: Source | None = None,
        key: Tensor | None = None,
        window: Window | None = None,
        **keywords: Any,
    ) -> Tensor:
        if (len(size) > 0) == ("size" in keywords):
            raise TypeError(f"torchrand.{name}: give the size, once")
        shape = keywords.pop("size", size[0] if len(size) == 1 else size)
        return create(name, law, (0.0, 1.0), shape, (generator, key, window), **keywords)

    def like(
        input: Tensor,
        *,
        generator: Source | None = None,
        key: Tensor | None = None,
        window: Window | None = None,
        **keywords: Any,
    ) -> Tensor:
        source = generator, key, window
        return create_like(f"{name}_like", law, (0.0, 1.0), input, source, **keywords)

    for function, suffix in ((new, ""), (like, "_like")):
        function.__name__ = function.__qualname__ = name + suffix
        function.__doc__ = f"{doc} It takes the keywords of torch.{name}{suffix} too."
    overload = law.from_numbers[0].overload
    define_composite(
        name,
        "Tensor key, SymInt[] size, ScalarType? dtype=None, Device? device=None",
        lambda key, size, *rest: overload(key, size, 0.0, 1.0, *rest),
    )
    return new, like


rand, rand_like = _standard("rand", UNIFORM, "Uniform on [0, 1).")
randn, randn_like = _standard("randn", NORMAL, "Standard normal.")
