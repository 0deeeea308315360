"""From a fill function's arguments to its result.

Each method first offers the call to the entry. What that declines is being traced, is spelled in an
unusual way, or is wrong: Python's checks then say what is wrong, or else call the operator.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.devices import Device, as_device
from .._arguments.dtypes import COMPLEX, FLOAT8, REAL, as_dtype
from .._arguments.errors import bad_value
from .._arguments.memory import (
    as_initialiser,
    check_allocates,
    check_may_change,
    check_writable,
    is_concrete,
    is_parameter,
    is_recorded,
)
from .._arguments.options import read_options
from .._arguments.shapes import Shape, Size, Sizes, as_shape, broadcast, check_broadcasts, is_empty
from .._arguments.tensors import PLAIN_TYPES, check_on, check_out, check_tensor, store
from .._arguments.window import Window, unpack_window
from .._kernels.native import entry
from .._sources.sample_keys import is_parameter_fill, outside_blocks, samples_of
from .._sources.source import AnyGenerator, Keywords, Source, parse_source
from .._torch import private
from . import dtensor
from .complex_fill import OfParts, draw_complex
from .fill_operators import FillOperators, Param, device_of
from .jagged import draw_jagged, first_jagged, is_jagged
from .local import LocalDraw


def _is_unrecorded(target: Tensor) -> bool:
    """Whether it is a plain tensor whose filling autograd ignores, as it does a Parameter's."""
    return type(target) in PLAIN_TYPES and (target.is_leaf or not torch.is_grad_enabled())


class Distribution(FillOperators):
    """An elementwise distribution. `function` is the name that errors carry, if not its own.

    With `of_parts` it has complex results too. That turns its parameters into those of the real and
    imaginary parts.
    """

    def __init__(self, *args: Any, of_parts: OfParts | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.of_parts = of_parts
        self._result_dtypes = (*self.dtypes, *COMPLEX) if of_parts else self.dtypes

    def draw(
        self,
        params: tuple[Param, ...],
        size: Size | None,
        dtype: torch.dtype | None,
        device: Device | None,
        generator: AnyGenerator,
        key: Tensor | None,
        window: Window | None,
        out: Tensor | None = None,
        options: Mapping[str, object] | None = None,
        function: str | None = None,
    ) -> Tensor:
        """Draws a new tensor, or into `out`, with the keywords of torch's factory functions."""
        if not options and not is_dynamo_compiling() and (out is None or _is_unrecorded(out)):
            sampler = self.sampler
            result = (
                entry.draw_new(sampler, size, dtype, device, params, window, generator, key)
                if out is None
                else entry.draw_out(
                    sampler, out, size, dtype, device, params, window, generator, key
                )
            )
            if isinstance(result, tuple):
                new, used = result
                args = used, new.shape, *self.as_tensors(params), new.dtype, new.device
                return self.from_tensors[0].record((*args, *unpack_window(self.name, window)), new)
            if result is not None:
                return result

        source = parse_source(function or self.name, generator, key, window)
        if out is None and not options:
            return self._draw_checked(source, params, size, dtype, device)
        return self._draw_with_keywords(source, params, size, dtype, device, out, options)

    def fill(
        self,
        params: tuple[Param, ...],
        tensor: Tensor,
        generator: AnyGenerator,
        key: Tensor | None,
        window: Window | None,
        function: str | None = None,
    ) -> Tensor:
        """Draws into a tensor, and returns it."""
        is_usual = not is_dynamo_compiling() and _is_unrecorded(tensor)
        if is_usual and entry.fill(self.sampler, tensor, params, window, generator, key) is tensor:
            return tensor
        function = function or self.name + "_"
        if not is_jagged(tensor):
            check_tensor(function, "tensor", tensor, self._result_dtypes)
        source = parse_source(function, generator, key, window)
        if key is None and (source.samples or samples_of()) and is_parameter_fill(tensor):
            named = generator if source.samples is None else None
            with outside_blocks():
                return self.fill(params, tensor, named, None, window, function)
        return self._draw_checked(source, params, tensor.shape, tensor.dtype, tensor.device, tensor)

    def draw_like(
        self,
        function: str,
        params: tuple[Param, ...],
        input: Tensor,
        dtype: torch.dtype | None,
        device: Device | None,
        generator: AnyGenerator,
        key: Tensor | None,
        window: Window | None,
        options: Mapping[str, Any],
    ) -> Tensor:
        """Draws a tensor of the input's shape and layout, with the keywords of torch.rand_like."""
        if not options and not is_dynamo_compiling():
            result = entry.draw_like(
                self.sampler, input, dtype, device, params, window, generator, key
            )
            if result is not None:
                return result

        if not is_jagged(input):
            check_tensor(function, "input", input, (*REAL, *FLOAT8, *COMPLEX))
        dtype = self._as_dtype(function, input.dtype if dtype is None else dtype)
        device = input.device if device is None else as_device(function, "device", device)
        memory_format = options.get("memory_format") or torch.preserve_format
        options = {name: value for name, value in options.items() if name != "memory_format"}
        if is_jagged(input) and options.get("layout") is torch.jagged:
            options = {**options, "layout": None}
        requires_grad, pin_memory = read_options(function, options, dtype)
        is_row_major = private.transforming() or (
            memory_format is torch.preserve_format and input.is_contiguous()
        )
        if is_row_major and not (pin_memory or is_jagged(input) or dtensor.is_dtensor(input)):
            out = self.draw(
                params, input.shape, dtype, device, generator, key, window, function=function
            )
        else:
            out = torch.empty_like(input, dtype=dtype, device=device, memory_format=memory_format)
            out = out.pin_memory() if pin_memory else out
            self.fill(params, out, generator, key, window, function)
        return out.requires_grad_() if requires_grad else out

    # What the entry has declined.

    def _as_dtype(self, function: str, dtype: object) -> torch.dtype:
        return as_dtype(function, "dtype", dtype, self._result_dtypes)

    def _shape_of(self, function: str, params: Sequence[Param]) -> Shape:
        """The shape to which the parameters broadcast."""
        shapes = [param.shape for param in params if isinstance(param, Tensor)]
        if len(shapes) == 1 or (len(shapes) == 2 and shapes[0] == shapes[1]):
            return shapes[0]
        pairs = zip(self.names, params, strict=True)
        return broadcast(function, {name: p.shape for name, p in pairs if isinstance(p, Tensor)})

    def _draw_with_keywords(
        self,
        source: Source,
        params: tuple[Param, ...],
        size: Size | None,
        dtype: torch.dtype | None,
        device: Device | None,
        out: Tensor | None,
        options: Mapping[str, object] | None,
    ) -> Tensor:
        function, keywords, shape = source.function, source.keywords(), size
        if size is None:
            has_tensors = any([isinstance(param, Tensor) for param in params])
            shape = self._shape_of(function, params) if has_tensors else getattr(out, "shape", ())
        is_as_asked = out is not None and is_jagged(out) and dtype in (None, out.dtype)
        if out is not None and is_as_asked and not options and shape == out.shape:
            return self.fill(params, out, *keywords, function)

        if dtype is None:
            dtype = out.dtype if isinstance(out, Tensor) else self.dtype_of(params)
        dtype = self._as_dtype(function, dtype)
        requires_grad, pin_memory = read_options(function, options or {}, dtype)
        if out is None and not pin_memory:
            out = self.draw(params, size, dtype, device, *keywords, function=function)
            return out.requires_grad_() if requires_grad else out

        shape = as_shape(function, "size", shape)
        if out is None:
            out = torch.empty(shape, dtype=dtype, device=device, pin_memory=True)
        check_out(function, out, shape, dtype, device)
        if out.shape == shape:
            self.fill(params, out, *keywords, function)
        else:
            check_may_change(function, out, False)
            store(out, self.draw(params, shape, dtype, out.device, *keywords, function=function))
        return out.requires_grad_() if requires_grad else out

    def _draw_checked(
        self,
        source: Source,
        params: Sequence[Param],
        size: Size | None,
        dtype: torch.dtype | None,
        device: Device | None,
        target: Tensor | None = None,
    ) -> Tensor:
        """Checks everything, takes the key, and only then draws."""
        function, jagged = source.function, first_jagged([target, *params])
        if jagged is not None:
            source.refuse_samples("it is on a jagged tensor")
            if size is not None and target is None and size != jagged.shape:
                raise bad_value(function, "size", "be a jagged parameter's shape", size)
            with as_initialiser(target):
                local = self._locally(function, dtype, device)
                return draw_jagged(source, jagged, self._named(params), target, local)
        tensors = self.check_tensors(function, params)
        shape = as_shape(
            function, "size", self._shape_of(function, params) if size is None else size
        )
        dtype = self._as_dtype(function, self.dtype_of(params) if dtype is None else dtype)
        if device is None:
            device = device_of(list(tensors.values())) if tensors else torch.empty(0).device
        device = as_device(function, "device", device)
        for name, tensor in tensors.items():
            check_broadcasts(function, name, tensor.shape, shape)
            if tensor.is_meta:
                check_on(function, name, tensor, device)
        if self.of_parts is not None and dtype in COMPLEX:
            parts = self.of_parts(*self.check_values(function, params, COMPLEX[dtype], False))
            local = self._locally(function, COMPLEX[dtype], device)
            return draw_complex(source, parts, shape, dtype, device, target, local)
        sharded = dtensor.placed_like(function, target, params)
        if sharded is not None:
            if sharded.shape != shape:
                raise bad_value(function, "size", "be a DTensor parameter's shape", shape)
            block = dtensor.Block(function, sharded)
            local = self._locally(function, dtype, sharded.device)
            with as_initialiser(target):
                return block.draw(source, shape, self._named(params), target, local)

        source.rows_of(shape)
        if target is None:
            check_allocates(shape, dtype, device)
        has_values = is_dynamo_compiling() or (device.type != "meta" and not is_empty(shape))
        params = self.check_values(function, params, dtype, has_values)
        if target is not None:
            recorded = (
                is_recorded([target, *params]) and is_concrete(target) and not is_parameter(target)
            )
            check_writable(function, target, [source.key, *params], recorded)
        placed = source.place(shape, device)
        views = [placed.view(x) for x in params]
        args = placed.key, placed.shape, views, dtype, device, placed.window
        if target is None:
            return placed.listed(placed.restore(self.call(None, *args)).contiguous())
        with placed.filling(target):
            self.call(placed.view(target), *args)
        return placed.listed(target)

    def _named(self, params: Sequence[Param]) -> dict[str, Param]:
        return dict(zip(self.names, params, strict=True))

    def _locally(
        self, function: str, dtype: torch.dtype | None, device: Device | None
    ) -> LocalDraw:
        def draw(
            params: tuple[Param, ...], keywords: Keywords, out: Tensor | None, size: Sizes | None
        ) -> Tensor:
            if out is not None:
                return self.fill(params, out, *keywords, function)
            return self.draw(params, size, dtype, device, *keywords, function=function)

        return draw
