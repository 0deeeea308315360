"""An operator that writes its result into a tensor that exists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments.memory import check_may_change, is_parameter, is_recorded
from .._torch import private
from .._types import Args, Dims, Function, VmapInfo
from .library import library
from .operator import Operator


class MutatingOperator(Operator):
    """Writes, into its first argument, what the operator `pure` would return.

    `translate` turns its arguments into those of `pure`, whose `run` must take the keyword
    `is_new`. With `initialises`, a Parameter is written as under no_grad.
    """

    returns = "()"

    def __init__(
        self,
        name: str,
        arguments: str,
        pure: Operator,
        *,
        translate: Callable[..., Args],
        check: Callable[..., object],
        initialises: bool = False,
    ) -> None:
        self.pure, self.translate, self.initialises = pure, translate, initialises
        super().__init__(
            name,
            arguments,
            allocate=lambda out, *_: out,
            run=lambda out, *args: pure.run(out, *translate(*args), is_new=False),
            check=check,
            derivative=self._derivative,
        )
        library.impl(name, self._functional_kernel, "Functionalize")

    def _functional_kernel(self, *args: Any) -> None:
        """A traced graph holds the pure operator and a copy, which the compiler mostly removes.

        Inductor's fusion can move a reader ahead of an opaque operator that writes in place.
        """
        args[0].copy_(self.pure.overload(*self.translate(*self._complete(args))))

    def compute(self, *args: Any) -> None:
        check_may_change(self.name, args[0], False)
        super().compute(*args)

    def _fake(self, *args: object) -> None:
        super()._fake(*args)

    def _derivative(self, i: int, v: Tensor, *rest: Any) -> Tensor:
        i -= len(self.inputs) - len(self.pure.inputs)
        # What was overwritten has no effect, unless it is also an input of the pure operator.
        return torch.zeros_like(v) if i < 0 else self.pure.derivative(i, v, *rest)

    def differentiate(self, compute: Function, args: Args) -> None:
        out = args[0]
        if not self.records(args) or (self.initialises and is_parameter(out)):
            compute(*args)
            torch.autograd.graph.increment_version(out)
            return
        # This comes first, so that autograd's objections leave the tensor as it was.
        check_may_change(self.name, out, is_recorded(args))
        if self._needs_copy(args):
            out.copy_(self.pure.overload(*self._unaliased(args)))
        else:
            compute(*args)
            self.record(args, out)

    def _needs_copy(self, args: Args) -> bool:
        """Whether to leave the write to torch's copy_, which every mode and transform knows."""
        saved = [self.pure.saves and args[i].requires_grad for i in self.inputs[1:]]
        special = private.is_special(args[0]) or private.transforming()
        return special or any(saved) or private.in_forward_mode()

    def _unaliased(self, args: Args) -> list[object]:
        """The pure arguments, with a copy of any that autograd would save and the write change."""
        base, pure = private.base_of(args[0]), self.pure
        return [
            arg.clone() if pure.saves and i in pure.inputs and private.base_of(arg) is base else arg
            for i, arg in enumerate(self.translate(*args))
        ]

    def _vmap(self, info: VmapInfo, dims: Dims, *args: object) -> tuple[Tensor | None, int | None]:
        if dims[0] is None:
            raise RuntimeError(
                "torchrand: vmap cannot write different values into a tensor that is not batched: "
                "use the function that returns a new tensor, or randomness='same'"
            )
        return super()._vmap(info, dims, *args)
