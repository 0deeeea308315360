"""What every elementwise distribution shares: its operators, its checks and its in-place twin."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from . import _checks, _dtensor, _gpu, _keys, _memory, _native, _shortcut, _window
from ._checks import Rule
from ._operator import WINDOW, Operator, Writer
from ._source import Source, take_key

Param = float | Tensor
_CPU = torch.device("cpu")

# slope(draw, name, *params) is the derivative of each element by the parameter `name`.
# draw(law, *params) gives what any law draws from the same key, so that nothing else is saved.
Slope = Callable[..., Tensor | float]


@dataclass
class Into:
    """Stands for `size` when the draw fills an existing tensor."""

    tensor: Tensor


class Law:
    """An elementwise distribution, served by the C++ sampler of the same name.

    `rules` names the parameters, in order. `check(function, dtype, *numbers)` is for what involves
    several, or the dtype. Together they must refuse exactly what the sampler's `valid` refuses.
    """

    number_type, number_code, param_dtype = "float", "d", torch.float64  # for schemas and struct
    param_dtypes: Sequence[torch.dtype] = _checks.REAL

    def __init__(
        self,
        name: str,
        rules: dict[str, Rule],
        *,
        check: Callable[..., None] | None = None,
        slope: Slope | None = None,
        dtypes: Sequence[torch.dtype] = _checks.FLOATING,
        default_dtype: torch.dtype | None = None,
    ) -> None:
        self.name, self.rules, self.check_together, self.slope = name, rules, check, slope
        self.number_layouts = (self.number_code,) * len(rules)
        self.dtypes, self.default_dtype = dtypes, default_dtype
        if rules:  # first, or torch.ops would take one-element tensors for numbers
            self.from_tensors = self._define(".tensor", "Tensor")
        self.from_numbers = self._define("", self.number_type)

    def _define(self, overload: str, kind: str) -> tuple[Operator, Writer]:
        params = "".join(f"{kind} {name}, " for name in self.rules)
        pure = Operator(
            self.name + overload,
            f"Tensor key, SymInt[] size, {params}ScalarType? dtype=None, Device? device=None, "
            + WINDOW,
            check=self._check_raw,
            allocate=self._allocate,
            run=self._run,
            partial=self._partial,
            saves=["key", *self.rules],
        )

        def translate(tensor: Tensor, key: Tensor, *rest: Any) -> tuple[Any, ...]:
            return key, tensor.shape, *rest[:-2], tensor.dtype, tensor.device, *rest[-2:]

        def check(tensor: Tensor, *rest: Any) -> None:
            _checks.check_tensor(self.name + "_", "tensor", tensor, self.dtypes)
            self._check_raw(*translate(tensor, *rest))
            _memory.check_writable(self.name + "_", tensor, rest)

        arguments = f"Tensor(a!) tensor, Tensor key, {params}{WINDOW}"
        name = f"{self.name}_{overload}"
        return pure, Writer(
            name, arguments, pure, translate=translate, check=check, initialises=True
        )

    # The operators. After `size` come the parameters, dtype, device, window_shape, window_start.

    def _check_raw(self, key: Tensor, size: Sequence[int], *rest: Any) -> None:
        *params, dtype, device, whole, start = rest
        shape = _checks.as_shape(self.name, "size", size)
        _keys.check_batch(self.name, _keys.as_key(self.name, "key", key).shape, shape)
        _window.check_inside(self.name, shape, whole, start)
        _checks.check_dtype(self.name, "dtype", dtype or self.dtypes[0], self.dtypes)
        _checks.as_device(self.name, "device", device or "cpu")
        for name, tensor in self._tensors(self.name, params).items():
            _checks.check_broadcasts(self.name, name, tensor.shape, shape)

    def _allocate(self, key: Tensor, size: Sequence[int], *rest: Any) -> Tensor:
        *params, dtype, device, _, _ = rest
        tensors = [param for param in params if isinstance(param, Tensor)]
        device = device or _device_of([*tensors, key])
        return torch.empty(size, dtype=dtype or self.dtype_of(tensors), device=device)

    def _run(self, out: Tensor, key: Tensor, size: Sequence[int], *rest: Any) -> None:
        *params, _, _, whole, start = rest
        if params and type(params[0]) is float:
            drawn = _native.draw(self.name, out, key, (), params, whole, start)
        else:
            # Only a number of the kernel's own type can go to another device by value.
            tensors = [t if t.dim() else t.to(self.param_dtype) for t in self.as_tensors(params)]
            drawn = _native.draw(self.name, out, key, tensors, (), whole, start)
        if not drawn:
            self._check_values(self.name, params, out.dtype)
            raise ValueError(f"torchrand.{self.name}: invalid parameters {params}")

    def _partial(self, name: str, v: Tensor, arguments: dict[str, Any]) -> Tensor | None:
        if self.slope is None or name not in self.rules:
            return None
        params = [arguments[each] for each in self.rules]
        # A half-precision result is the float32 one, rounded, and its gradients sum in float32.
        drawn = arguments["dtype"] or self.dtype_of(params)
        dtype = torch.promote_types(drawn, torch.float32)
        window = arguments["window_shape"], arguments["window_start"]

        def draw(law: Law, *values: Param, dtype: torch.dtype = dtype) -> Tensor:
            return law.call(None, arguments["key"], v.shape, values, dtype, v.device, window)

        return v.to(dtype) * self.slope(draw, name, *params)

    # The functions.

    def draw(
        self,
        params: Sequence[Any],
        size: Any,
        dtype: torch.dtype | None,
        device: Any,
        generator: Any,
        key: Tensor | None,
        window: object,
        function: str | None = None,
    ) -> Tensor:
        """Checks everything, takes the key, and only then draws."""
        target = size.tensor if isinstance(size, Into) else None
        if device is None or device == "cpu" or device == _CPU:
            result = _shortcut.fill(self, params, target, size, dtype, generator, key, window)
            if result is not None:
                return result
        function = function or self.name + "_" * isinstance(size, Into)
        tensors = self._tensors(function, params)
        if isinstance(size, Into):
            _checks.check_tensor(function, "tensor", target, self.dtypes)
            size, dtype, device = size.tensor.shape, size.tensor.dtype, size.tensor.device
        elif size is None:
            size = _checks.broadcast(function, {name: t.shape for name, t in tensors.items()})
        shape = _checks.as_shape(function, "size", size)
        for name, tensor in tensors.items():
            _checks.check_broadcasts(function, name, tensor.shape, shape)

        dtype = self.dtype_of(list(tensors.values())) if dtype is None else dtype
        _checks.check_dtype(function, "dtype", dtype, self.dtypes)
        if device is None:
            device = _device_of(list(tensors.values()) or [torch.empty(0)])
        device = _checks.as_device(function, "device", device)
        for name, tensor in tensors.items():
            if tensor.is_meta:
                _checks.check_on(function, name, tensor, device)
        sharded = _dtensor.leader(function, target, params)
        if sharded is not None:
            block = _dtensor.Block(function, sharded)
            return self._draw_block(
                block, target is not None, params, shape, dtype, (generator, key, window)
            )
        whole, start = _window.unpack(function, window)
        _window.check_inside(function, shape, whole, start)
        params = self._check_values(function, params, dtype)
        if target is not None:
            _memory.check_writable(function, target, [key, *params])

        key = take_key(function, generator, key, shape, whole or shape, device)
        return self.call(target, key, shape, params, dtype, device, (whole, start))

    def _draw_block(
        self,
        block: _dtensor.Block,
        fills: bool,
        params: Sequence[Any],
        shape: Any,
        dtype: Any,
        source: Any,
    ) -> Tensor:
        function, tensor = block.function, block.tensor
        if tensor.shape != shape:
            raise _checks.bad_value(function, "size", "be a DTensor parameter's shape", shape)
        generator, key, window = block.source(source[0], source[1], source[2], shape)
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and not (fills and _memory.is_parameter(tensor))
        ):
            params = [block.local(name, params[i]) for i, name in enumerate(self.rules)]
            if fills and not _dtensor.is_recorded([tensor, *params]):
                self.draw(
                    params, Into(tensor.to_local()), None, None, generator, key, window, function
                )
                return block.written()
            local = self.draw(
                params, block.size, dtype, tensor.device, generator, key, window, function
            )
            return tensor.copy_(block.wrap(local)) if fills else block.wrap(local)

    def call(
        self,
        target: Tensor | None,
        key: Tensor,
        shape: Sequence[int],
        params: Sequence[Param],
        dtype: torch.dtype,
        device: torch.device,
        window: tuple[Any, Any] = (None, None),
    ) -> Tensor:
        """The right operator, for arguments that need no checks."""
        pure, writer = self.from_numbers
        if any([isinstance(param, Tensor) for param in params]):
            pure, writer = self.from_tensors
            params = [
                tensor
                if tensor.is_cpu and tensor.dim() == 0
                else _gpu.moved(self.name, tensor, device)
                for tensor in self.as_tensors(params)
            ]
        if target is None:
            return pure(key, shape, *params, dtype, device, *window)
        writer(target, key, *params, *window)
        return target

    def _tensors(self, function: str, params: Sequence[Any]) -> dict[str, Tensor]:
        named = {n: p for n, p in zip(self.rules, params, strict=True) if isinstance(p, Tensor)}
        for name, tensor in named.items():
            _checks.check_tensor(function, name, tensor, self.param_dtypes)
        return named

    def as_tensors(self, params: Sequence[Param]) -> list[Tensor]:
        return [
            p if isinstance(p, Tensor) else torch.full((), p, dtype=self.param_dtype, device="cpu")
            for p in params
        ]

    def dtype_of(self, tensors: Sequence[Tensor]) -> torch.dtype:
        """torch's promotion of the floating tensors, else the default."""
        if self.default_dtype is not None:
            return self.default_dtype
        floating = [tensor for tensor in tensors if tensor.is_floating_point()]
        dtypes = [t.dtype for t in [t for t in floating if t.dim()] or floating]
        dtype = dtypes[0] if dtypes else torch.get_default_dtype()
        for other in dtypes[1:]:
            dtype = torch.promote_types(dtype, other)
        return dtype

    def _check_values(self, function: str, params: Sequence[Any], dtype: torch.dtype) -> list[Any]:
        """Raises for a bad number, or a bad value in CPU tensors. Returns numbers as floats."""
        checked = [
            param if isinstance(param, Tensor) else rule.check(function, name, param, dtype)
            for (name, rule), param in zip(self.rules.items(), params, strict=True)
        ]
        tensors = [param for param in params if isinstance(param, Tensor)]
        if not tensors:
            if self.check_together and not torch.compiler.is_dynamo_compiling():
                self.check_together(function, dtype, *checked)
        elif all([tensor.is_cpu and _memory.is_concrete(tensor) for tensor in tensors]):
            tensors = self.as_tensors(checked)
            index = _native.find_invalid(self.name, tensors, dtype)
            if index >= 0:
                found = [t.reshape(-1)[index].item() for t in torch.broadcast_tensors(*tensors)]
                self._check_values(function, found, dtype)
        return checked


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    """As in torch's arithmetic, a CPU tensor gives way."""
    return ([tensor for tensor in tensors if not tensor.is_cpu] or tensors)[0].device


class InPlace(Protocol):
    def __call__(
        self,
        tensor: Tensor,
        *params: Param,
        generator: Source | None = None,
        key: Tensor | None = None,
        window: _window.Window | None = None,
        **named_params: Param,
    ) -> Tensor: ...


def in_place(new: Callable[..., Tensor]) -> InPlace:
    """The twin of a fill, which takes a tensor where that takes size, dtype and device."""
    name, signature, absent = (
        new.__name__ + "_",
        inspect.signature(new),
        ("size", "dtype", "device"),
    )
    kept = [param for param in signature.parameters.values() if param.name not in absent]
    names = [param.name for param in kept]
    positional = sum(param.kind is not param.KEYWORD_ONLY for param in kept)

    def twin(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        misfit = len(args) > positional
        for each in kwargs:
            misfit |= each not in names
        if misfit:
            raise TypeError(f"torchrand.{name} takes a tensor and then {', '.join(names)}")
        return new(*args, size=Into(tensor), **kwargs)

    first = inspect.Parameter(
        "tensor", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation="Tensor"
    )
    twin.__signature__ = signature.replace(parameters=[first, *kept])  # type: ignore[attr-defined]
    twin.__name__ = twin.__qualname__ = name
    twin.__module__ = new.__module__
    twin.__doc__ = f"Fills `tensor` as `{new.__name__}` would a new one, and returns it."
    return twin
