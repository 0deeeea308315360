"""Registers an operator with its fake, autograd and vmap rules.

torch.library.register_autograd would give silent zeros under torch.func.jvp, so the rules are an
autograd Function at the Autograd key. docs/architecture.md has the reasons in full.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _private
from ._memory import is_parameter
from ._native import library, ops

# partial(name, v, arguments): v times the derivative of the result by the tensor argument `name`.
# Every Jacobian here is symmetric, so this serves backward and forward mode alike. None is zero.
Partial = Callable[[str, Tensor, dict[str, Any]], Tensor | None]

# Inductor must keep these out of its own CUDA graphs, in which a CPU key would be frozen.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
WINDOW = "SymInt[]? window_shape=None, SymInt[]? window_start=None"


def _define(name: str, arguments: str, returns: str) -> Any:
    library.define(f"{name}({arguments}) -> {returns}", tags=_TAGS)
    packet, _, overload = name.partition(".")
    return getattr(getattr(ops, packet), overload or "default")


def define_composite(name: str, arguments: str, function: Callable[..., Tensor]) -> Any:
    """An operator made of others, whose rules it inherits."""
    overload = _define(name, arguments, "Tensor")
    library.impl(name, function, "CompositeImplicitAutograd")
    library.impl(name, function, "FuncTorchBatchedDecomposition")
    return overload


class Operator:
    """An operator that is pure in its key, and returns a new tensor.

    `check`, `allocate` and `run` take all its arguments in order; `run` takes the result first.
    Autograd keeps the tensors named in `saves`, and no others. Calling this object is calling the
    operator, for callers that have made the checks.
    """

    returns = "Tensor"

    def __init__(
        self,
        name: str,
        arguments: str,
        *,
        check: Callable[..., object],
        allocate: Callable[..., Tensor],
        run: Callable[..., object],
        partial: Partial | None = None,
        saves: Sequence[str] = ("key",),
    ) -> None:
        self.overload = _define(name, arguments, self.returns)
        defaults = _private.default_arguments(self.overload)
        self.names, self.defaults = tuple(defaults), tuple(defaults.values())
        self.check, self.allocate, self.run, self.partial = check, allocate, run, partial
        declared = [argument.strip() for argument in arguments.split(",")]
        self.tensors = [i for i, text in enumerate(declared) if text.startswith("Tensor")]
        self.saved_names = saves
        self.saves = [i for i in self.tensors if self.names[i] in saves]

        library.impl(name, self._checked, "CompositeExplicitAutograd")
        library.impl(name, self._dispatched, "Autograd")
        torch.library.register_fake(self.overload, self._fake, lib=library)
        torch.library.register_vmap(self.overload, self._vmap, lib=library)

    def __call__(self, *args: Any) -> Any:
        if _private.is_watched() or not self._is_plain(args):
            return self.overload(*args)
        # Two trips through the dispatcher cost more than a small draw does.
        return self.differentiate(self.compute, args)

    def _is_plain(self, args: tuple[Any, ...]) -> bool:
        for i in self.tensors:
            if _private.is_special(args[i]):
                return False
        return not torch.overrides.has_torch_function(args)

    def _complete(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that equal their defaults."""
        return args + self.defaults[len(args) :]

    def compute(self, *args: Any) -> Any:
        out = self.allocate(*args)
        self.run(out, *args)
        return out

    def _checked(self, *args: Any) -> Any:
        args = self._complete(args)
        self.check(*args)
        return self.compute(*args)

    def _fake(self, *args: Any) -> Any:
        out = self.allocate(*self._complete(args))
        if not out.is_meta and any(args[i].is_meta for i in self.tensors):
            raise ValueError(
                f"{self.overload}: a meta key or tensor gives no values on {out.device}"
            )
        return out

    def _below_autograd(self, *args: Any) -> Any:
        with _private.below_autograd():
            return self.overload(*args)

    def _next_level(self, *args: Any) -> Any:
        # A Function turns both modes off, but the levels of torch.func further in need them.
        with torch.enable_grad(), _private.forward_grad(True):
            return self._below_autograd(*args)

    def _dispatched(self, *args: Any) -> Any:
        return self.differentiate(self._below_autograd, self._complete(args))

    def records(self, args: tuple[Any, ...]) -> bool:
        if torch.is_grad_enabled():
            for i in self.tensors:
                if args[i].requires_grad:
                    return True
        return _private.in_forward_mode()

    def differentiate(self, compute: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not self.records(args):
            return compute(*args)
        if not _private.transforming():
            return _Derivatives.apply(*args, self, compute)
        with _private.single_level():
            return _Derivatives.apply(*args, self, self._next_level)

    def _vmap(self, info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, int | None]:
        """One call, in which vmap's dimension is the first batch dimension of the key."""
        rows, named = info.batch_size, dict(zip(self.names, self._complete(args), strict=True))
        # Without a size, the first tensor has the shape of the draw.
        rank = len(named["size"]) if "size" in named else args[0].dim() - (dims[0] is not None)
        for i in self.tensors:
            name, tensor = self.names[i], args[i]
            if dims[i] is not None:
                tensor = tensor.movedim(dims[i], 0)
                while name != "key" and tensor.dim() <= rank:
                    tensor = tensor.unsqueeze(1)
            elif name == "key" or i == 0:
                tensor = tensor.expand(rows, *tensor.shape)
            named[name] = tensor
        if named.get("mask_shape") is not None:
            named["mask_shape"], named["key"] = pad_mask(named["mask_shape"], named["key"], rank, 1)
        for name in ("size", "mask_shape", "window_shape", "window_start"):
            if named.get(name) is not None:
                named[name] = [0 if name == "window_start" else rows, *named[name]]
        result = self.overload(*named.values())
        return result, None if result is None else 0


def pad_mask(mask: Sequence[int], key: Tensor, rank: int, at: int = 0) -> tuple[list[int], Tensor]:
    """Gives a mask its leading 1s. A key's batch, from dimension `at`, stays aligned with it."""
    for _ in range(rank - len(mask) if key.dim() > at + 1 else 0):
        key = key.unsqueeze(at)
    return [1] * (rank - len(mask)) + list(mask), key


class Writer(Operator):
    """An operator that writes, into its first argument, what the operator `pure` would return.

    `translate` turns its arguments into those of `pure`. With `initialises`, a Parameter is
    written as under no_grad.
    """

    returns = "()"

    def __init__(
        self,
        name: str,
        arguments: str,
        pure: Operator,
        *,
        translate: Callable[..., tuple[Any, ...]],
        check: Callable[..., object],
        initialises: bool = False,
    ) -> None:
        self.pure, self.translate, self.initialises = pure, translate, initialises
        super().__init__(
            name,
            arguments,
            check=check,
            allocate=lambda out, *_: out,
            run=lambda out, *args: pure.run(out, *translate(*args)),
            partial=self._partial,
        )

    def compute(self, *args: Any) -> None:
        self.run(args[0], *args)

    def _fake(self, *args: Any) -> None:
        super()._fake(*args)

    def _partial(self, name: str, v: Tensor, arguments: dict[str, Any]) -> Tensor | None:
        if name not in self.pure.names or self.pure.partial is None:
            return None  # what was overwritten has no effect
        return self.pure.partial(name, v, arguments)

    def differentiate(self, compute: Callable[..., Any], args: tuple[Any, ...]) -> None:
        out = args[0]
        if self.records(args) and not (self.initialises and is_parameter(out)):
            if self._needs_copy(args):
                out.copy_(self.pure.overload(*self._unaliased(args)))
                return
            # This comes first, so that autograd's objections leave the tensor as it was.
            _Derivatives.apply(*args, self, None)
            compute(*args)
        else:
            compute(*args)
            torch.autograd.graph.increment_version(out)

    def _needs_copy(self, args: tuple[Any, ...]) -> bool:
        """Whether to leave the write to torch's copy_, which every mode and transform knows."""
        saved = [
            args[i].requires_grad for i in self.tensors if self.names[i] in self.pure.saved_names
        ]
        special = _private.is_special(args[0]) or _private.transforming()
        return special or any(saved) or _private.in_forward_mode()

    def _unaliased(self, args: tuple[Any, ...]) -> list[Any]:
        """The pure arguments, with a copy of any that autograd would save and the write change."""
        base = _private.base_of(args[0])
        return [
            arg.clone() if i in self.pure.saves and _private.base_of(arg) is base else arg
            for i, arg in enumerate(self.translate(*args))
        ]

    def _vmap(self, info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, int | None]:
        if dims[0] is None:
            raise RuntimeError(
                "torchrand: vmap cannot write different values into a tensor that is not batched: "
                "use the function that returns a new tensor, or randomness='same'"
            )
        return super()._vmap(info, dims, *args)


class _Derivatives(_private.SingleLevelFunction):
    """Takes an operator's arguments, the operator, and what computes it or None for a Writer."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        arguments, (operator, compute) = list(args[:-2]), args[-2:]
        if compute is None:
            result = args[0]
            ctx.mark_dirty(result)
        else:
            result = compute(*arguments)
        ctx.set_materialize_grads(False)
        saved = [args[i] for i in operator.saves]
        ctx.save_for_backward(*saved)
        if _private.in_forward_mode():
            ctx.save_for_forward(*saved)
        for i in operator.tensors:
            arguments[i] = None
        ctx.call = operator, arguments, result.shape, result.dtype, result.device
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        # The engine sums each gradient to its argument's shape, and casts it.
        operator, arguments = _restore(ctx)
        needed, results = ctx.needs_input_grad, [None] * (len(arguments) + 2)
        for i in operator.tensors:
            if needed[i] and grads[0] is not None:
                results[i] = _times_derivative(operator, i, dense(grads[0]), arguments)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor | None:
        operator, arguments = _restore(ctx)
        shape, dtype, device = ctx.call[2:]
        if not dtype.is_floating_point:
            return None
        with _private.forward_grad(_private.transforming()):  # for an outer jvp
            for name in operator.saved_names:  # whose tangents at this level are not wanted again
                if isinstance(arguments.get(name), Tensor) and arguments[name].is_floating_point():
                    arguments[name] = unpack_dual(arguments[name]).primal
            terms = [
                _times_derivative(operator, i, tangents[i].to(device).expand(shape), arguments)
                for i in operator.tensors
                if tangents[i] is not None and tangents[i].is_floating_point()
            ]
            return sum(terms[1:], terms[0]).to(dtype, copy=True)


def dense(grad: Tensor) -> Tensor:
    return grad if grad.layout is torch.strided else grad.to_dense()


def _restore(ctx: Any) -> tuple[Operator, dict[str, Any]]:
    operator, values = ctx.call[:2]
    arguments = dict(zip(operator.names, values, strict=True))
    for i, tensor in zip(operator.saves, ctx.saved_tensors, strict=True):
        arguments[operator.names[i]] = tensor
    return operator, arguments


def _times_derivative(operator: Operator, i: int, v: Tensor, arguments: dict[str, Any]) -> Any:
    term = operator.partial(operator.names[i], v, arguments) if operator.partial else None
    return torch.zeros_like(v) if term is None else term
