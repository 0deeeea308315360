"""Serves stock PyTorch's random calls with torchrand, inside a `with` block."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._arguments.numbers import check_flag
from .._sources import draw_count, replay
from .._sources.fresh_keys import Generators, check_generator
from .._sources.overrides import Override, active_override, in_stock_block, is_marked_stock, is_off
from .._sources.sample_keys import (
    SampleKeys,
    is_parameter_fill,
    outside_blocks,
    refuse_samples,
    samples_of,
)
from .._torch import checkpoints, compiler, private
from .._torch.dispatcher import hidden_from_dynamo, is_eager_aten_call
from .._torch.redirects import once_imported
from .._types import Args, Function, Kwargs
from .attention import FUSED, stays_fused
from .fallback import IN_KERNEL, IN_STOCK, call_stock, fall_back
from .opaque_calls import HIDDEN
from .python_patches import prepare_for_override
from .table import ATTENTION, SERVED, serve


def _opened(function: Function) -> Function:
    """A copy of one of torch's Python functions that runs its body instead of asking the mode."""
    never = dict.fromkeys(
        [name for name in function.__globals__ if name.startswith("has_torch_function")], _never
    )
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    scope |= never | compiler.traceable_checks(scope)
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def _never(*_: object) -> bool:
    return False


# A mode is off inside the call that it handles, which would hide the draws inside.
_OPENED = {F.multi_head_attention_forward: _opened(F.multi_head_attention_forward)}


def may_draw(function: Function) -> bool:
    """Whether a call that reaches a mode may be random, once any that can be opened is."""
    return function in SERVED or function in HIDDEN or compiler.is_random_aten_call(function)


@functools.lru_cache(maxsize=1024)
def _is_inert(function: Function) -> bool:
    """Whether eager code can pass a call straight on. A mode asks this of every call."""
    return not (may_draw(function) or function in _OPENED)


_FILLS = frozenset(
    [each for each in SERVED if each.__name__.endswith("_") and "dropout" not in each.__name__]
)


def _fills_parameter(function: Function, args: Args, kwargs: Kwargs) -> bool:
    return function in _FILLS and is_parameter_fill(args[0] if args else kwargs.get("tensor"))


class Serving(Override):
    def __init__(self, generator: Generators | SampleKeys | None, attention: bool) -> None:
        super().__init__()
        self.generator, self.attention = generator, attention

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():
            if _is_inert(func) or (func not in _OPENED and is_off(self)):
                return func(*args, **kwargs)
            replay.note_draw_in_block()
            if (result := self._offer(func, args, kwargs)) is not None:
                return result
        if func in SERVED or func in _OPENED:
            is_plain = all([kind in (torch.Tensor, torch.nn.Parameter) for kind in types])
            if not (is_plain or is_dynamo_compiling()):
                return NotImplemented  # the subclass goes first, and then its own call comes here
            if func in SERVED:
                return self._serve(func, args, kwargs)
            if is_plain:
                # Attention's weights are batch first, whatever the rest of the model is.
                samples = self._samples()
                heads = args[4] if len(args) > 4 else kwargs["num_heads"]
                with self if samples is None else Serving(samples.along(0, heads), True):
                    return _OPENED[func](*args, **kwargs)
        if is_dynamo_compiling() and compiler.is_traced_region(func):
            with self:  # Dynamo lets a region change the modes only if that was done outside too
                pass
            args = tuple(
                [
                    self.around(arg) if callable(arg) and not isinstance(arg, torch.Tensor) else arg
                    for arg in args
                ]
            )
        if is_dynamo_compiling() and func is torch.Tensor.unflatten:
            func = torch.unflatten  # Dynamo cannot trace the method's Python body
        if func in HIDDEN and HIDDEN[func](*args, **kwargs):
            return self._fall_back_for_hidden(func, args, kwargs)
        if not (
            is_eager_aten_call(func) and isinstance(self.generator, SampleKeys) and self._samples()
        ):
            return func(*args, **kwargs)
        draw_count.check_generator()
        result = func(*args, **kwargs)  # which is not served, and may draw
        draw_count.check_generator(f"torch.ops.{func}")
        return result

    def _offer(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """The entry declines while any other mode is on, so no other block can have a say."""
        call = SERVED.get(func)
        if call is None or call.offer is None or is_marked_stock():
            return None
        if call is ATTENTION and stays_fused(self.attention, args, kwargs):
            return None
        return call.offer(self.generator, *args, **kwargs)

    def _samples(self) -> SampleKeys | None:
        """A per_sample block further out outranks this mode's generator."""
        is_own = isinstance(self.generator, SampleKeys) and not is_marked_stock()
        return samples_of(self.generator if is_own else None)

    def _fall_back_for_hidden(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        name, samples = func.__name__.removesuffix(".default"), self._samples()
        refuse_samples(name, samples, "its draws are inside its kernel")
        if in_stock_block():
            return call_stock(IN_STOCK, func, *args, **kwargs)
        return fall_back(name, f"{IN_KERNEL}, where override cannot reach", func, args, kwargs)

    def _serve(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        name, samples = func.__name__, self._samples()
        if samples is not None and _fills_parameter(func, args, kwargs):
            with outside_blocks():
                is_own = isinstance(self.generator, SampleKeys)
                return func(*args, **kwargs) if is_own else self._serve(func, args, kwargs)
        if samples is not None:
            return serve(SERVED[func], name, func, args, kwargs, samples)
        if in_stock_block():
            return serve(SERVED[func], name, func, args, kwargs, None)
        if func is F.scaled_dot_product_attention and stays_fused(self.attention, args, kwargs):
            return fall_back(name, FUSED, func, args, kwargs)
        if self.generator is None and active_override() is not None:
            with Override():  # or the draw would follow the outer one's generator
                return serve(SERVED[func], name, func, args, kwargs, None)
        return serve(SERVED[func], name, func, args, kwargs, self.generator)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(override, attention=self.attention), (self.generator,)

    def __setstate__(self, stored: Kwargs) -> None:
        """Opens a mode that 0.3.0 or an earlier release pickled."""
        prepare_torch()
        vars(self).update(stored)

    def around(self, function: Function) -> Function:
        def within(*args: object, **kwargs: object) -> object:
            with self:
                return function(*args, **kwargs)

        return within

    def is_innermost(self) -> bool:
        """Whether this, or one just like it, is already the first to be asked."""
        modes = private.function_modes()
        return (
            len(modes) > 0
            and isinstance(modes[-1], Serving)
            and modes[-1].generator is self.generator
            and modes[-1].attention == self.attention
        )


@functools.cache
def _extend_reach() -> None:
    private.function_modes()  # a torch that lacks this must fail before a block is entered
    replay.follow_checkpoints()
    once_imported(compiler.DYNAMO, lambda: compiler.show_modes_under_dynamo(frozenset(SERVED)))
    # Dynamo may trace into a mode. Compiled on its own, one would confuse tensors' attributes.
    modes: list[type[Override]] = [Override, Serving, *Serving.__subclasses__()]
    for mode in modes:
        hidden_from_dynamo(mode.__torch_function__)
    prepare_for_override()


@private.at_trace_time
def extend_reach() -> None:
    """Makes the changes to torch that a mode needs. It does not import Dynamo."""
    _extend_reach()


@private.at_trace_time
def prove_checkpoints_if_used() -> None:
    """For the end of a block, by when any checkpoint inside it has imported Dynamo."""
    checkpoints.prove_following_if_used()


@private.at_trace_time
def prepare_torch() -> None:
    _extend_reach()
    checkpoints.prove_following()


def serving(function: str, generator: Generators | None, attention: bool) -> Serving:
    if generator is not None:
        check_generator(function, generator)
    check_flag(function, "attention", attention)
    prepare_torch()
    return Serving(generator, attention)


def override(generator: Generators | None = None, *, attention: bool = False) -> TorchFunctionMode:
    """Makes a context in which torchrand serves stock calls, such as `torch.rand` and `nn.Dropout`.

    A call that names a `torch.Generator` is not converted, so seeded splits stay as they are. Any
    other draw that is left to stock is warned of. Unlike `enable`, it adds a few microseconds to
    every torch call in the block.

    Recurrent layers, `torch.rrelu` and `torch.native_dropout` are left to stock. torchrand's own
    functions and layers follow `generator` too, unless they name a source. A list of generators
    gives each row its own, and a draw that does not fit it is a `ValueError`.

    Args:
        generator: A `Generator` to draw from. By default the draws follow `torch.manual_seed`.
        attention: Whether to serve the dropout of `scaled_dot_product_attention` on a GPU too,
            which puts torchrand's fused kernel in place of stock's.

    Returns:
        The context manager.

    Example:
        >>> with tr.override(tr.Generator(1)):
        ...     x = torch.rand(3)
        >>> torch.equal(x, tr.rand(3, key=tr.key(1)))
        True
    """
    return serving("override", generator, attention)
