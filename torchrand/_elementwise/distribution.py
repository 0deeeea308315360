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

from .._arguments.dtypes import COMPLEX, FLOAT8, REAL, as_dtype
from .._arguments.errors import bad_value
from .._arguments.memory import (
    check_allocates,
    check_may_change,
    check_writable,
    is_concrete,
    is_parameter,
    is_recorded,
)
from .._arguments.options import read_options
from .._arguments.shapes import Shape, as_shape, broadcast, check_broadcasts, is_empty
from .._arguments.tensors import (
    PLAIN_TYPES,
    as_device,
    check_on,
    check_out,
    check_tensor,
    store,
)
from .._arguments.window import check_inside, unpack_window
from .._kernels.native import entry
from .._record.listening import listed
from .._sources.samples import refuse_samples, samples_of
from .._sources.source import SourceKeywords, take_key
from .._torch import private
from . import dtensor
from .complex_fill import OfParts, draw_complex
from .fill_operators import FillOperators, device_of
from .jagged import as_jagged, first_jagged, is_jagged, values_of, write_jagged


def _is_unrecorded(target: Any) -> bool:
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
        params: tuple[Any, ...],
        size: Any,
        dtype: Any,
        device: Any,
        generator: Any,
        key: Tensor | None,
        window: Any,
        out: Tensor | None = None,
        options: Mapping[str, Any] | None = None,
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

        source = generator, key, window
        function = function or self.name
        if out is None and not options:
            return self._draw_checked(function, params, size, dtype, device, source)
        return self._draw_with_keywords(function, params, size, dtype, device, source, out, options)

    def fill(
        self,
        params: tuple[Any, ...],
        tensor: Tensor,
        generator: Any,
        key: Tensor | None,
        window: Any,
        function: str | None = None,
    ) -> Tensor:
        """Draws into a tensor, and returns it."""
        is_usual = not is_dynamo_compiling() and _is_unrecorded(tensor)
        if is_usual and entry.fill(self.sampler, tensor, params, window, generator, key) is tensor:
            return tensor
        function = function or self.name + "_"
        if not is_jagged(tensor):
            check_tensor(function, "tensor", tensor, self._result_dtypes)
        source = generator, key, window
        return self._draw_checked(
            function, params, tensor.shape, tensor.dtype, tensor.device, source, tensor
        )

    def draw_like(
        self,
        function: str,
        params: tuple[Any, ...],
        input: Tensor,
        dtype: Any,
        device: Any,
        generator: Any,
        key: Tensor | None,
        window: Any,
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

    def _as_dtype(self, function: str, dtype: Any) -> torch.dtype:
        return as_dtype(function, "dtype", dtype, self._result_dtypes)

    def _shape_of(self, function: str, params: Sequence[Any]) -> Shape:
        """The shape to which the parameters broadcast."""
        shapes = [param.shape for param in params if isinstance(param, Tensor)]
        if len(shapes) == 1 or (len(shapes) == 2 and shapes[0] == shapes[1]):
            return shapes[0]
        pairs = zip(self.constraints, params, strict=True)
        return broadcast(function, {name: p.shape for name, p in pairs if isinstance(p, Tensor)})

    def _draw_with_keywords(
        self,
        function: str,
        params: Any,
        size: Any,
        dtype: Any,
        device: Any,
        source: SourceKeywords,
        out: Any,
        options: Any,
    ) -> Tensor:
        shape = size
        if size is None:
            has_tensors = any([isinstance(param, Tensor) for param in params])
            shape = self._shape_of(function, params) if has_tensors else getattr(out, "shape", ())
        if is_jagged(out) and not options and dtype in (None, out.dtype) and shape == out.shape:
            return self.fill(params, out, *source, function)

        if dtype is None:
            dtype = out.dtype if isinstance(out, Tensor) else self.dtype_of(params)
        dtype = self._as_dtype(function, dtype)
        requires_grad, pin_memory = read_options(function, options or {}, dtype)
        if out is None and not pin_memory:
            out = self.draw(params, size, dtype, device, *source, function=function)
            return out.requires_grad_() if requires_grad else out

        shape = as_shape(function, "size", shape)
        if out is None:
            out = torch.empty(shape, dtype=dtype, device=device, pin_memory=True)
        check_out(function, out, shape, dtype, device)
        if out.shape == shape:
            self.fill(params, out, *source, function)
        else:
            check_may_change(function, out, False)
            store(out, self.draw(params, shape, dtype, out.device, *source, function=function))
        return out.requires_grad_() if requires_grad else out

    def _draw_checked(
        self,
        function: str,
        params: Sequence[Any],
        size: Any,
        dtype: Any,
        device: Any,
        source: SourceKeywords,
        target: Tensor | None = None,
    ) -> Tensor:
        """Checks everything, takes the key, and only then draws."""
        jagged = first_jagged([target, *params])
        if jagged is not None:
            return self._draw_jagged(function, jagged, params, size, dtype, device, source, target)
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
            return draw_complex(self, function, parts, shape, dtype, device, source, target)
        sharded = dtensor.placed_like(function, target, params)
        if sharded is not None:
            block = dtensor.Block(function, sharded)
            return self._draw_block(block, target is not None, params, shape, dtype, source)

        generator, key, window = source
        whole, start = unpack_window(function, window)
        check_inside(function, shape, whole, start)
        if target is None:
            check_allocates(shape, dtype, device)
        has_values = is_dynamo_compiling() or (device.type != "meta" and not is_empty(shape))
        params = self.check_values(function, params, dtype, has_values)
        if target is not None:
            recorded = (
                is_recorded([target, *params]) and is_concrete(target) and not is_parameter(target)
            )
            check_writable(function, target, [key, *params], recorded)
        samples = samples_of(generator, key)
        if samples is None:
            key = take_key(function, generator, key, shape, whole or shape, device)
            result = self.call(target, key, shape, params, dtype, device, (whole, start))
            return listed(function, result, key, shape, None, whole, start)

        key, placed = samples.take(function, shape, device, window)
        args = key, placed.shape, [placed.view(x) for x in params], dtype, device, placed.window
        if target is None:
            target = placed.restore(self.call(None, *args)).contiguous()
        else:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter(target)):
                self.call(placed.view(target), *args)
        return listed(function, target, key, placed.shape, None, *placed.window)

    def _draw_jagged(
        self,
        function: str,
        jagged: Any,
        params: Any,
        size: Any,
        dtype: Any,
        device: Any,
        source: SourceKeywords,
        target: Any,
    ) -> Tensor:
        refuse_samples(function, source[0], source[1], "it is on a jagged tensor")
        if size is not None and target is None and size != jagged.shape:
            raise bad_value(function, "size", "be a jagged parameter's shape", size)
        pairs = zip(self.constraints, params, strict=True)
        own = tuple([values_of(function, name, param, jagged, target) for name, param in pairs])
        if target is None:
            return as_jagged(
                self.draw(own, None, dtype, device, *source, function=function), jagged
            )

        def draw(out: Tensor | None) -> Tensor:
            if out is not None:
                return self.fill(own, out, *source, function)
            return self.draw(own, jagged.values().shape, dtype, device, *source, function=function)

        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter(target)):
            return write_jagged(function, target, params, draw)

    def _draw_block(
        self,
        block: dtensor.Block,
        fills: bool,
        params: Any,
        shape: Any,
        dtype: Any,
        source: SourceKeywords,
    ) -> Tensor:
        function, tensor = block.function, block.tensor
        if tensor.shape != shape:
            raise bad_value(function, "size", "be a DTensor parameter's shape", shape)
        source = block.source(source[0], source[1], source[2], shape)
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and not (fills and is_parameter(tensor))
        ):
            own = tuple([block.local(name, params[i]) for i, name in enumerate(self.constraints)])
            if fills and not is_recorded([tensor, *own]):
                self.fill(own, tensor.to_local(), *source, function)
                return block.written()
            local = self.draw(own, block.size, dtype, tensor.device, *source, function=function)
            return tensor.copy_(block.wrap(local)) if fills else block.wrap(local)
