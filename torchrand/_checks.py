"""Checks of arguments. `function` is the public name that an error should carry."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _gpu

Shape = tuple[int, ...]
Size = int | Sequence[int] | Tensor
Device = torch.device | str | int

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGER = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
REAL = (*FLOATING, *INTEGER, torch.bool)


def bad_value(function: str, name: str, needs: str, value: object) -> ValueError:
    return ValueError(f"torchrand.{function}: {name} must {needs}, got {value}")


def bad_type(function: str, name: str, needs: str, value: object) -> TypeError:
    found = value if isinstance(value, torch.dtype | torch.layout) else type(value).__name__
    return TypeError(f"torchrand.{function}: {name} must be {needs}, got {found}")


@dataclass(frozen=True)
class Rule:
    """What a number must satisfy, and what more in a float32 kernel. NaN satisfies none."""

    needs: str
    holds: Callable[[float], bool]
    in_float32: Rule | None = None
    schema_type: ClassVar[str] = "float"

    def check(
        self, function: str, name: str, value: object, dtype: torch.dtype = torch.float64
    ) -> float:
        number = value if type(value) is float else as_number(function, name, value)
        # Compiled code leaves this to the operator, so that a symbolic number needs no guard.
        if not torch.compiler.is_dynamo_compiling():
            if not self.holds(value if type(value) is int else number):
                raise bad_value(function, name, self.needs, value)
            narrow = self.in_float32
            if narrow and dtype is not torch.float64 and not narrow.holds(number):
                raise bad_value(function, name, f"{narrow.needs} for {dtype}", value)
        return number

    def is_plain(self, value: object, dtype: torch.dtype) -> bool:
        """Whether it is valid, and as good as what `check` would return."""
        narrow = self.in_float32
        return (
            (type(value) is float or (type(value) is int and -(2**24) < value < 2**24))
            and self.holds(value)
            and (narrow is None or dtype is torch.float64 or narrow.holds(value))
        )


_FLOAT32_MAX = torch.finfo(torch.float32).max
_IN_FLOAT32 = Rule("be in float32's range", lambda x: abs(x) <= _FLOAT32_MAX)
NOT_NAN = Rule("be a number", lambda x: x == x)
FINITE = Rule("be finite", lambda x: -math.inf < x < math.inf, _IN_FLOAT32)
NON_NEGATIVE = Rule("be finite and not negative", lambda x: 0 <= x < math.inf, _IN_FLOAT32)
RATE = Rule(
    "be finite and positive (2**-1022 or more)",
    lambda x: 2.0**-1022 <= x < math.inf,
    Rule("be at least 2**-126", lambda x: x >= 2.0**-126),
)
PROBABILITY = Rule("be in [0, 1]", lambda x: 0 <= x <= 1)


def as_number(function: str, name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        value = value.item()
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat | numbers.Real):
        raise bad_type(function, name, "a real number", value)
    try:
        return float(value)
    except OverflowError:
        raise bad_value(function, name, "fit in a float", value) from None


def as_integer(function: str, name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    whole = value.dtype in INTEGER and value.dim() == 0 if isinstance(value, Tensor) else True
    if isinstance(value, bool) or not whole or not hasattr(value, "__index__"):
        raise bad_type(function, name, "an integer", value)
    return operator.index(value)


def as_count(function: str, name: str, value: object) -> int:
    count = as_integer(function, name, value)
    if count < 0:
        raise bad_value(function, name, "not be negative", count)
    if type(count) is int and not torch.compiler.is_dynamo_compiling() and count > 2**63 - 8:
        raise bad_value(function, name, "be at most 2**63 - 8", count)
    return count


def as_index(function: str, name: str, size: Any) -> Shape:
    """An int, a sequence or a 1-D integer tensor, as a tuple."""
    if not isinstance(size, tuple | list):
        if isinstance(size, Tensor):
            check_dtype(function, name, size.dtype, INTEGER)
            if size.dim() > 1:
                raise bad_value(function, name, "have one dimension", f"shape {tuple(size.shape)}")
        size = size.tolist() if hasattr(size, "tolist") else size
        size = size if isinstance(size, Sequence) and not isinstance(size, str) else (size,)
    return tuple([as_count(function, name, extent) for extent in size])


def as_shape(function: str, name: str, size: object) -> Shape:
    shape = as_index(function, name, size)
    as_count(function, f"the product of {name}", math.prod(shape))
    return shape


def check_flag(function: str, name: str, value: object) -> None:
    if not isinstance(value, int) and type(value).__name__ not in ("bool", "bool_"):
        raise bad_type(function, name, "a bool", value)


def check_dtype(function: str, name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        names = ", ".join([str(each).removeprefix("torch.") for each in allowed])
        raise bad_type(function, name, f"one of {names}", dtype)


def as_device(function: str, name: str, device: Device) -> torch.device:
    if not isinstance(device, torch.device):
        if not isinstance(device, str | int):
            raise bad_type(function, name, "a torch.device or a string", device)
        try:
            device = torch.device(device)
        except RuntimeError:
            raise bad_value(function, name, "name a device", repr(device)) from None
    if device.type not in ("cpu", "cuda", "meta"):
        raise bad_value(function, name, "be cpu, cuda or meta", device)
    if device.type == "cuda" and _gpu.problem:
        raise RuntimeError(f"torchrand.{function}: {_gpu.problem}")
    return device


def check_tensor(function: str, name: str, tensor: object, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise bad_type(function, name, "a tensor", tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise bad_type(function, name, "dense, not sparse or nested", tensor.layout)
    if tensor.dtype not in dtypes:
        check_dtype(function, f"the dtype of {name}", tensor.dtype, dtypes)
    if not tensor.is_cpu:
        as_device(function, f"the device of {name}", tensor.device)


def check_rows(function: str, name: str, tensor: Any, dtypes: Sequence[torch.dtype]) -> Tensor:
    """That a tensor has a last dimension, with something in it."""
    check_tensor(function, name, tensor, dtypes)
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise bad_value(
            function, name, "have a last dimension that is not empty", tuple(tensor.shape)
        )
    return tensor


def as_dim(function: str, dim: object, rank: int) -> int:
    index = as_integer(function, "dim", dim)
    if not -rank <= index < rank:
        raise bad_value(function, "dim", f"be one of the input's {rank} dimensions", index)
    return index % rank


def check_broadcasts(function: str, name: str, own: Sequence[int], shape: Sequence[int]) -> None:
    """That `own` broadcasts to `shape` without enlarging it."""
    extra = len(shape) - len(own)
    if extra < 0 or any([n != 1 and n != shape[extra + i] for i, n in enumerate(own)]):
        raise bad_value(function, name, f"broadcast to {tuple(shape)}", f"shape {tuple(own)}")


def broadcast(function: str, shapes: dict[str, Sequence[int]]) -> Shape:
    """The shape that the named shapes broadcast to."""
    result = [1] * max([0] + [len(shape) for shape in shapes.values()])
    for shape in shapes.values():
        for back in range(1, len(shape) + 1):
            if result[-back] == 1:
                result[-back] = shape[-back]
            elif shape[-back] != 1 and shape[-back] != result[-back]:
                found = [tuple(each) for each in shapes.values()]
                raise bad_value(function, " and ".join(shapes), "broadcast together", found)
    return tuple(result)


def largest(dtype: torch.dtype) -> float:
    """The largest number that a kernel stores in `dtype`, as csrc/core/format.h has it."""
    if dtype.is_floating_point:
        return torch.finfo(dtype).max
    return 1 if dtype is torch.bool else min(torch.iinfo(dtype).max, 2**63 - 1024)


def at_least(x: float, dtype: torch.dtype) -> float:
    """The least value of a floating dtype that is not below x, for x up to its largest."""
    limits = torch.finfo(dtype)
    x = max(x, limits.min)
    step = max(math.ldexp(1, math.frexp(x)[1] - 1), limits.smallest_normal) * limits.eps
    return max(math.ceil(x / step) * step, x) if step else x


def check_out(
    function: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: Device | None
) -> None:
    """That `out` can take a result. An empty one may have any shape, and gets new storage later."""
    check_tensor(function, "out", out, (dtype,))
    if out.shape != tuple(shape) and out.numel() != 0:
        raise bad_value(function, "out", f"have shape {tuple(shape)}", tuple(out.shape))
    if out.shape != tuple(shape) and out.requires_grad:
        raise bad_value(function, "out", "not require grad if it is resized", tuple(out.shape))
    if device is not None:
        check_on(function, "out", out, as_device(function, "device", device))


def check_on(function: str, name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device.type != device.type or device.index not in (None, tensor.device.index):
        raise bad_value(function, name, f"be on {device}", tensor.device)
