"""A dispatch mode that computes a step's bfloat16 in float32, and rounds it stochastically.

Scaling, adding and interpolating are one kernel over a whole list. Any other operator is given
float32 copies of one tensor's operands at a time. Temporaries are rounded stochastically too, since
an optimiser may keep one as its state, or copy one into a parameter.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.tensors import PLAIN_TYPES
from .._elementwise.dtensor import is_dtensor
from .._functions.rounding import stochastic_round
from .._record.listening import listed_as
from .._sources.keys import fold_in, key
from .._torch.optimisers import TorchDispatchMode, written_arguments
from .._torch.private import storage_address
from .._types import Args, Kwargs
from .._updates.blend import Settings, blend

FUNCTION = "optim.stochastic"
_WIDE = torch.float32, torch.float64
_LINEAR = "mul", "add", "sub", "lerp"
_CASTS = "_to_copy", "copy"
_SUMS = "index_add", "scatter_add"
# These add a product of matrices to their first argument. They are slow in float32, and so are
# widened only if they write, or that argument is a parameter or a state.
_PRODUCTS = "addmm", "addmv", "addr", "addbmm", "baddbmm"
# These give only values that bfloat16 already holds, or no floats.
_EXACT = (
    *("abs", "neg", "sign", "sgn", "clone", "zero", "fill", "masked_fill", "where", "maximum"),
    *("minimum", "relu", "trunc", "floor", "ceil", "round", "nan_to_num"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite"),
)


class _Operator(NamedTuple):
    name: str  # with no "_foreach_" and no final underscore
    is_foreach: bool
    written: list[tuple[int, str]]
    is_rounded: bool
    is_opaque: bool  # whether it writes by a kernel that does its own rounding


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in each.tags for each in overloads)


@functools.cache
def _describe(func: Any) -> _Operator:
    whole, written = func.__name__.partition(".")[0], written_arguments(func)
    name, is_aten = whole.removeprefix("_foreach_").removesuffix("_"), func.namespace == "aten"
    is_ours = func.namespace in ("torchrand", "c10d", "_c10d_functional")  # or moves data only
    is_opaque = bool(written) and not is_ours and (not is_aten or name.startswith("_fused"))
    changes_values = len(written) == 1 and torch.Tag.inplace_view not in func.tags
    is_arithmetic = (
        name in _CASTS + _SUMS + _PRODUCTS
        or changes_values
        or (not written and _is_pointwise(name))
    )
    is_rounded = is_aten and is_arithmetic and name not in _EXACT
    return _Operator(name, whole.startswith("_foreach_"), written, is_rounded, is_opaque)


def _is_narrow(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype is torch.bfloat16 and x.layout is torch.strided


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = [x for each in values for x in (each if isinstance(each, list | tuple) else [each])]
    return [x for x in flat if isinstance(x, Tensor)]


def _written(operator: _Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that a call changes."""
    return _tensors(
        [args[i] if i < len(args) else kwargs.get(name) for i, name in operator.written]
    )


def _gives_bfloat16(values: Sequence[Any]) -> bool:
    """By torch's rule, in which a tensor with dimensions outranks one with none."""
    floats = [x for x in _tensors(values) if x.is_floating_point() or x.is_complex()]
    deciding = [x for x in floats if x.dim()] or floats
    return bool(deciding) and all(map(_is_narrow, deciding))


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_widened, value)]
    return value.float() if isinstance(value, Tensor) and value.dtype is torch.bfloat16 else value


def _number(value: object) -> float | None:
    """A number that can be read without waiting for a GPU."""
    if type(value) is Tensor and value.dim() == 0 and value.is_cpu:
        value = value.item()
    return float(value) if isinstance(value, int | float) else None


def _placing(x: Any) -> object:
    is_plain = type(x) in PLAIN_TYPES
    if not (is_plain or is_dtensor(x)) or x.layout is not torch.strided or x.is_neg():
        return object()
    sharding = None if is_plain else (x.device_mesh, x.placements)
    return object() if _is_partial(x) else (x.shape, x.device, sharding)


def _is_partial(x: Any) -> bool:
    return is_dtensor(x) and any(each.is_partial() for each in x.placements)


class RoundingMode(TorchDispatchMode):
    """One step. Its rounding number `n` has the key `fold_in(key(seed), n)`."""

    def __init__(self, seed: int, optimiser: torch.optim.Optimizer) -> None:
        super().__init__()
        self.optimiser = optimiser
        self.seed, self.roundings, self.has_written = seed, 0, False

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, operator = kwargs or {}, _describe(func)
        if not (operator.is_rounded or operator.is_opaque):
            return func(*args, **kwargs)
        if operator.is_opaque:
            if any(map(_is_narrow, _written(operator, args, kwargs))):
                raise ValueError(
                    f"torchrand.{FUNCTION}: the step calls {func}, which rounds bfloat16 in its "
                    "own kernel. Use the optimiser's form that is written in torch's operators"
                )
            return func(*args, **kwargs)
        self.has_written |= bool(operator.written)
        with torch.no_grad():
            if not operator.is_foreach:
                return self._compute(func, operator, args, kwargs)
            return self._compute_each(func, operator, args, kwargs)

    @functools.cached_property
    def _lasting(self) -> set[int]:
        """The addresses of the parameters and the states."""
        params = [x for group in self.optimiser.param_groups for x in group["params"]]
        states = [
            x
            for own in self.optimiser.state.values()
            if isinstance(own, dict)
            for x in own.values()
        ]
        return {storage_address(x) for x in _tensors([*params, *states])}

    def _next_places(self, count: int) -> list[int]:
        self.roundings += count
        return [*range(self.roundings - count, self.roundings)]

    def _round(self, wide: Any, target: Tensor | None = None) -> Any:
        """A part of a sum over the ranks is no value of its own, and so is rounded to nearest."""
        if not (isinstance(wide, Tensor) and wide.dtype in _WIDE):
            return wide
        if _is_partial(wide) or wide.layout is not torch.strided or wide.is_meta:
            return wide.bfloat16() if target is None else target.copy_(wide)
        own = fold_in(key(self.seed, device="cpu"), self._next_places(1)[0])
        is_direct = (
            target is not None and _placing(target) == _placing(wide) and not is_dtensor(wide)
        )
        with listed_as(function=FUNCTION):
            rounded = stochastic_round(
                wide, torch.bfloat16, key=own, out=target if is_direct else None
            )
        return rounded if target is None or is_direct else target.copy_(rounded)

    def _blend(
        self, operator: _Operator, xs: Any, rest: Args, kwargs: Kwargs
    ) -> list[Tensor] | None:
        """The results of a linear operator on a list, or None if the kernel cannot make them."""
        if operator.name not in _LINEAR or "out" in kwargs or not all(map(_is_narrow, xs)):
            return None
        ys, number = (xs, rest[0]) if operator.name == "mul" else (rest[0], kwargs.get("alpha", 1))
        weight = _number(rest[1] if len(rest) > 1 else number)
        if weight is None or not (isinstance(ys, list | tuple) and len(ys) == len(xs)):
            return None
        takes_wide = operator.written and operator.name != "lerp"
        dtypes = torch.bfloat16, torch.float32 if takes_wide else None
        for x, y in zip(xs, ys, strict=True):
            if getattr(y, "dtype", "") not in dtypes or _placing(x) != _placing(y):
                return None
        if operator.name == "mul" and weight == 1 and operator.written:
            return xs
        targets = [*xs] if operator.written else [torch.empty_like(x) for x in xs]
        weights = {"mul": (weight, 0.0), "sub": (1.0, -weight)}.get(operator.name, (1.0, weight))
        settings = Settings(
            self._next_places(len(xs)), self.seed, *weights, operator.name == "lerp"
        )
        blend(FUNCTION, targets, [*xs], [*ys], settings)
        return targets

    def _compute(self, func: Any, operator: _Operator, args: Args, kwargs: Kwargs) -> Any:
        """One tensor's operator, or a foreach operator on lists of one."""
        if operator.name in _LINEAR and not operator.is_foreach:
            other = args[1] if operator.name == "mul" else [args[1]]
            if found := self._blend(operator, [args[0]], (other, *args[2:]), kwargs):
                return found[0]
        if operator.name == "_to_copy":
            if kwargs.get("dtype") is torch.bfloat16 and args[0].dtype in _WIDE:
                return self._round(func(*args, **kwargs | {"dtype": args[0].dtype}))
            return func(*args, **kwargs)
        if not operator.written:
            is_passing = (
                operator.name in _PRODUCTS and storage_address(args[0]) not in self._lasting
            )
            if is_passing or not _gives_bfloat16([*args, *kwargs.values()]):
                return func(*args, **kwargs)
            result = func(*_widened(args), **kwargs)
            is_many = isinstance(result, list | tuple)
            return type(result)(map(self._round, result)) if is_many else self._round(result)
        return self._write(func, operator, args, kwargs)

    def _write(self, func: Any, operator: _Operator, args: Args, kwargs: Kwargs) -> Any:
        targets = _written(operator, args, kwargs)
        is_exact = operator.name == "copy" and _tensors(args[1:])[0].dtype not in _WIDE
        if (
            is_exact
            or len(targets) != 1
            or not _is_narrow(target := targets[0])
            or _is_partial(target)
        ):
            return func(*args, **kwargs)
        wide_args, wide_kwargs = _widened(args), {k: _widened(v) for k, v in kwargs.items()}
        func(*wide_args, **wide_kwargs)
        (wide,) = _written(operator, wide_args, wide_kwargs)
        del wide_args, wide_kwargs
        self._round(wide, target if target.shape == wide.shape else target.resize_(wide.shape))
        return None if operator.is_foreach else target

    def _compute_each(self, func: Any, operator: _Operator, args: Args, kwargs: Kwargs) -> Any:
        first = next(each for each in args if isinstance(each, list | tuple))
        if "out" in kwargs or not any(map(_is_narrow, first)):
            return func(*args, **kwargs)
        results = self._blend(operator, args[0], args[1:], kwargs)
        if results is None:
            results = []
            for i in range(len(first)):
                # A tensor that has a dimension holds a number for each of the lists' tensors.
                is_each = [isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 1 for x in args]
                own = tuple(
                    x[i : i + 1] if cut else x for x, cut in zip(args, is_each, strict=True)
                )
                found = self._blend(operator, own[0], own[1:], kwargs)
                results += found or self._compute(func, operator, own, kwargs) or []
        return None if operator.written else results
