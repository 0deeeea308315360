"""An operator that is pure in its key and returns a new tensor."""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.tensors import PLAIN_TYPES
from .._kernels.native import entry
from .._record.listening import list_operator, unlisted
from .._record.logs import open_records
from .._torch import compiler, graphs, private
from .._types import Args, Dims, Function, Kwargs, VmapInfo
from .derivatives import Derivative, Recorded, zero_derivative
from .launch import Refused, key_tensor
from .library import declare, library


class Operator:
    """Registers an operator, with its fake, autograd and vmap rules.

    `allocate`, `run` and `check` take all its arguments in order, and `run` takes the result before
    them. `check` is called only when the entry has refused, to say why. Autograd keeps the key,
    and with `saves` the other tensors too. `covers` gives the shape that has an element for each
    position of the stream that a call uses, if that is not the result's.

    Calling this object is calling the operator, but skips the dispatcher where nothing could tell.
    """

    returns = "Tensor"

    def __init__(
        self,
        name: str,
        arguments: str,
        *,
        allocate: Callable[..., Tensor],
        run: Callable[..., object],
        check: Callable[..., object] = lambda *_: None,
        derivative: Derivative = zero_derivative,
        saves: bool = False,
        covers: Callable[..., Sequence[int]] | None = None,
    ) -> None:
        self.name, self.overload = name.partition(".")[0], declare(name, arguments, self.returns)
        self.allocate, self.run, self.check = allocate, run, check
        declared = [argument.strip() for argument in arguments.split(",")]
        named = [text.split()[-1].partition("=") for text in declared]
        self.names = tuple(name for name, _, _ in named)
        self.defaults = tuple(ast.literal_eval(default or "None") for _, _, default in named)
        self.tensors = [i for i, text in enumerate(declared) if text.startswith("Tensor")]
        self.inputs = [i for i in self.tensors if self.names[i] != "key"]
        self.others = [i for i in range(len(declared)) if i not in self.tensors]
        self.key = self.names.index("key") if "key" in self.names else None
        self.derivative, self.saves, self.covers = derivative, saves, covers

        library.impl(name, self._backend_kernel, "CompositeExplicitAutograd")
        library.impl(name, self._autograd_kernel, "Autograd")
        torch.library.register_fake(self.overload, self._fake, lib=library)
        torch.library.register_vmap(self.overload, self._vmap, lib=library)

    def __call__(self, *args: object) -> Tensor:
        if not (is_dynamo_compiling() or entry.is_watched()) and self._is_plain(args):
            return self.differentiate(self.compute, args)
        with unlisted():  # the function that calls it has a better name for the draw
            return self.overload(*self._with_tensors(args))

    def _with_tensors(self, args: Args) -> list[object]:
        """The arguments, with a tensor for a key that is held as two integers."""
        return [key_tensor(arg) if i in self.tensors else arg for i, arg in enumerate(args)]

    def _is_plain(self, args: Args) -> bool:
        for i in self.tensors:
            x = args[i]
            if type(x) is not tuple and (type(x) not in PLAIN_TYPES or private.is_special(x)):
                return False
        return True

    def _complete(self, args: Args) -> Args:
        """Puts back the trailing defaults, which the dispatcher leaves out."""
        return args + self.defaults[len(args) :]

    def compute(self, *args: object) -> Any:
        out = self.allocate(*args)
        try:
            self.run(out, *args)
        except Refused as error:
            refusal = error
        else:
            if out.is_meta:  # which the entry has not seen
                self.check(*self._with_tensors(args))
            if open_records and self.key is not None:
                self._list(out, dict(zip(self.names, args, strict=True)))
            return out
        self.check(*self._with_tensors(args))
        raise refusal

    def _list(self, out: Tensor, named: Kwargs) -> None:
        size = out.shape if self.covers is None else self.covers(*named.values())
        geometry = map(named.get, ["mask_shape", "window_shape", "window_start"])
        list_operator(self.name, out, named["key"], size, *geometry)

    def _backend_kernel(self, *args: object) -> object:
        return self.compute(*self._complete(args))

    def _fake(self, *args: Any) -> object:
        out = self.allocate(*self._complete(args))
        if not out.is_meta and any(args[i].is_meta for i in self.tensors):
            raise ValueError(
                f"{self.overload}: a meta key or tensor gives no values on {out.device}"
            )
        if compiler.is_gpu(out.device) and compiler.is_tracing():
            graphs.rewrite_before_lowering()
        return out

    def _autograd_kernel(self, *args: object) -> object:
        args = self._complete(args)
        # For plain tensors, a second trip through the dispatcher would only find the backend.
        is_last = not private.transforming() and self._is_plain(args)
        return self.differentiate(self.compute if is_last else self._below_autograd, args)

    def _below_autograd(self, *args: object) -> Tensor:
        with private.below_autograd():
            return self.overload(*args)

    def _next_level(self, *args: object) -> Tensor:
        # A Function turns both modes off, but the levels of torch.func further in need them.
        with torch.enable_grad(), private.forward_grad(True):
            return self._below_autograd(*args)

    def records(self, args: Args) -> bool:
        if torch.is_grad_enabled():
            for i in self.inputs:
                if args[i].requires_grad:
                    return True
        return private.in_forward_mode()

    def differentiate(self, compute: Function, args: Args) -> Any:
        if not self.records(args):
            return compute(*args)
        if not private.transforming():
            return self.record(args, functools.partial(compute, *args))
        with private.single_level():
            return self.record(args, functools.partial(self._next_level, *args))

    def record(self, args: Args, result: Tensor | Callable[[], Tensor]) -> Tensor:
        key = () if self.key is None else args[self.key]
        call = self.derivative, key, [*map(args.__getitem__, self.others)]
        return Recorded.apply(*map(args.__getitem__, self.inputs), (result, self.saves, call))

    def _vmap(self, info: VmapInfo, dims: Dims, *args: Any) -> tuple[Tensor | None, int | None]:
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
            # The mask gets its leading 1s. A batch of keys gets them too, to stay aligned with it.
            missing = rank - len(named["mask_shape"])
            named["mask_shape"] = [1] * missing + list(named["mask_shape"])
            for _ in range(missing if named["key"].dim() > 2 else 0):
                named["key"] = named["key"].unsqueeze(1)
        for name in ("size", "mask_shape", "window_shape", "window_start"):
            if named.get(name) is not None:
                named[name] = [0 if name == "window_start" else rows, *named[name]]
        result = self.overload(*named.values())
        return result, None if result is None else 0
