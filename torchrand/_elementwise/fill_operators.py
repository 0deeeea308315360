"""The operators of an elementwise distribution: new and in place, of numbers and of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.constraints import Reader, check_parameters
from .._arguments.devices import CPU, as_device, draws_through_cpu
from .._arguments.dtypes import FLOATING, REAL, as_dtype
from .._arguments.memory import as_initialiser, is_concrete
from .._arguments.numbers import as_number
from .._arguments.shapes import Sizes, as_shape, check_broadcasts
from .._arguments.tensors import check_on, check_tensor
from .._arguments.window import check_inside
from .._kernels import cuda
from .._kernels.native import Sampler, entry
from .._operators.launch import Key, launch
from .._operators.library import WINDOW
from .._operators.mutating import MutatingOperator
from .._operators.operator import Operator
from .._operators.through_cpu import on_cpu, sent
from .._sources.keys import as_key, check_key_batch
from .._types import Args

Param = float | Tensor

# derivative(draw, name, *params) is the derivative of each element by the parameter `name`.
# draw(distribution, *params) gives what any distribution draws from the same key, so that nothing
# else has to be saved.
ParamDerivative = Callable[..., Tensor | float]


class FillOperators:
    """Registers the operators of the C++ sampler `name`, whose parameters have these `names`."""

    number_type, param_dtype = "float", torch.float64  # of a number, in schemas and as a tensor
    param_dtypes: Sequence[torch.dtype] = REAL

    def __init__(
        self,
        name: str,
        *names: str,
        read: Reader = as_number,
        derivative: ParamDerivative | None = None,
        dtypes: Sequence[torch.dtype] = FLOATING,
        default_dtype: torch.dtype | None = None,
    ) -> None:
        self.name, self.names, self.read = name, names, read
        self.derivative, self.dtypes, self.default_dtype = derivative, dtypes, default_dtype
        self.sampler = Sampler(name, dtypes, self.param_dtypes, default_dtype)
        if names:  # first, or torch.ops would take one-element tensors for numbers
            self.from_tensors = self._define(".tensor", "Tensor")
        self.from_numbers = self._define("", self.number_type)

    def _define(self, overload: str, kind: str) -> tuple[Operator, MutatingOperator]:
        params = "".join(f"{kind} {name}, " for name in self.names)
        pure = Operator(
            self.name + overload,
            f"Tensor key, SymInt[] size, {params}ScalarType? dtype=None, Device? device=None, "
            + WINDOW,
            allocate=self._allocate,
            run=self._run,
            check=self._check,
            derivative=self._times_derivative,
            saves=True,
        )

        def translate(tensor: Tensor, key: Key, *rest: object) -> Args:
            return key, tensor.shape, *rest[:-2], tensor.dtype, tensor.device, *rest[-2:]

        def check(tensor: Tensor, *rest: Any) -> None:
            check_tensor(self.name + "_", "tensor", tensor, self.dtypes)
            self._check(*translate(tensor, *rest))

        return pure, MutatingOperator(
            f"{self.name}_{overload}",
            f"Tensor(a!) tensor, Tensor key, {params}{WINDOW}",
            pure,
            translate=translate,
            check=check,
            initialises=True,
        )

    # After `size` come the parameters, dtype, device, window_shape and window_start.

    def _allocate(self, key: Tensor, size: Sequence[int], *rest: Any) -> Tensor:
        *params, dtype, device, _, _ = rest
        if dtype is None or device is None:
            tensors = [param for param in params if isinstance(param, Tensor)]
            dtype, device = dtype or self.dtype_of(tensors), device or device_of([*tensors, key])
        return torch.empty(size, dtype=dtype, device=device)

    def _run(self, out: Tensor, key: Key, _: object, *rest: Any, is_new: bool = True) -> None:
        launch(self.sampler, out, key, rest[:-4], None, rest[-2], rest[-1], is_new)

    def _check(self, key: Tensor, size: Sequence[int], *rest: Any) -> None:
        *params, dtype, device, whole, start = rest
        shape, tensors = as_shape(self.name, "size", size), self.check_tensors(self.name, params)
        check_key_batch(self.name, as_key(self.name, "key", key).shape, shape)
        check_inside(self.name, shape, whole, start)
        dtype = as_dtype(self.name, "dtype", dtype or self.dtype_of(params), self.dtypes)
        device = as_device(self.name, "device", device or device_of([*tensors.values(), key]))
        for name, tensor in tensors.items():
            check_broadcasts(self.name, name, tensor.shape, shape)
            if device.type != "meta" and not (tensor.is_cpu and tensor.numel() == 1):
                check_on(self.name, name, tensor, device)
        if device.type != "meta":
            self.check_values(self.name, params, dtype)

    def _times_derivative(
        self, i: int, v: Tensor, key: Key, params: Sequence[Tensor], others: Args
    ) -> Tensor:
        if self.derivative is None:
            return torch.zeros_like(v)
        _, drawn, _, whole, start = others
        # A half-precision result is the float32 one, rounded, and its gradients sum in float32.
        dtype = torch.promote_types(drawn or self.dtype_of(params), torch.float32)

        def draw(other: FillOperators, *values: Param, dtype: torch.dtype = dtype) -> Tensor:
            return other.call(None, key, v.shape, values, dtype, v.device, (whole, start))

        return v.to(dtype) * self.derivative(draw, self.names[i], *params)

    def call(
        self,
        target: Tensor | None,
        key: Key,
        shape: Sequence[int],
        params: Sequence[Param],
        dtype: torch.dtype,
        device: torch.device,
        window: Sequence[Sizes | None] = (None, None),
    ) -> Tensor:
        """Calls the right operator, with arguments that need no checks."""
        if draws_through_cpu(device):  # where the derivatives' float64 may not exist
            own = self.call(None, on_cpu(key), shape, [*map(on_cpu, params)], dtype, CPU, window)
            drawn = sent(self.name, own, device)
            with as_initialiser(target):
                return drawn if target is None else target.copy_(drawn)
        pure, mutating = self.from_numbers
        if any([isinstance(param, Tensor) for param in params]):
            pure, mutating = self.from_tensors
            params = [
                tensor
                if tensor.is_cpu and tensor.dim() == 0
                else cuda.moved(self.name, tensor, device)
                for tensor in self.as_tensors(params)
            ]
        if target is None:
            return pure(key, shape, *params, dtype, device, *window)
        mutating(target, key, *params, *window)
        return target

    def as_known(self, params: Sequence[Param], dtype: torch.dtype) -> list[float | None]:
        """The numbers that the sampler will be given, with None for any that is not known yet."""
        return [None if isinstance(param, Tensor) else param for param in params]

    def as_tensors(self, params: Sequence[Param]) -> list[Tensor]:
        return [
            p if isinstance(p, Tensor) else torch.full((), p, dtype=self.param_dtype, device="cpu")
            for p in params
        ]

    def dtype_of(self, params: Sequence[Param]) -> torch.dtype:
        """torch's promotion of the floating tensors, or else the default."""
        if self.default_dtype is not None:
            return self.default_dtype
        dtype, has_dims = None, False
        for param in params:
            if isinstance(param, Tensor) and param.is_floating_point():
                if dtype is None or (param.dim() > 0 and not has_dims):
                    dtype, has_dims = param.dtype, param.dim() > 0
                elif param.dtype is not dtype and (param.dim() > 0) == has_dims:
                    dtype = torch.promote_types(dtype, param.dtype)
        return dtype or torch.get_default_dtype()

    def check_tensors(self, function: str, params: Sequence[Param]) -> dict[str, Tensor]:
        """Checks the parameters that are tensors, and returns them by name."""
        pairs = zip(self.names, params, strict=True)
        named = {name: param for name, param in pairs if isinstance(param, Tensor)}
        for name, tensor in named.items():
            check_tensor(function, name, tensor, self.param_dtypes)
        return named

    def check_values(
        self, function: str, params: Sequence[Param], dtype: torch.dtype, are_used: bool = True
    ) -> list[Param]:
        """Raises for a bad number, or a bad value in CPU tensors that a result will use.

        It returns the parameters, with numbers as floats.
        """
        checked = [
            param if isinstance(param, Tensor) else self.read(function, name, param)
            for name, param in zip(self.names, params, strict=True)
        ]
        if not torch.compiler.is_dynamo_compiling():
            numbers = self.as_known(checked, dtype)
            check_parameters(function, self.sampler, dtype, numbers, self.names, params)
        checked = [*map(on_cpu, checked)]
        tensors = [param for param in checked if isinstance(param, Tensor)]
        if tensors and are_used and all([x.is_cpu and is_concrete(x) for x in tensors]):
            tensors = [tensor.resolve_neg() for tensor in self.as_tensors(checked)]
            index = entry.find_invalid(self.sampler, dtype, tuple(tensors))
            if index >= 0:
                tensors = torch.broadcast_tensors(*tensors)
                at = torch.unravel_index(torch.tensor(index, device="cpu"), tensors[0].shape)
                self.check_values(function, [tensor[at].item() for tensor in tensors], dtype)
        return checked


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The first device that is not the CPU, as in torch's arithmetic, or else the CPU."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return CPU
