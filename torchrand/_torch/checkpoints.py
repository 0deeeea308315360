"""Learning when a forward that may be recomputed begins, and when it is run again.

torch has no hook for either. A checkpoint is an autograd Function, or a pair of saved-tensor hooks
whose unpacking recomputes. A slip here would give wrong gradients in silence, so each change is
tried on a tiny checkpoint.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from .._types import Function
from . import frames, private
from .dispatcher import hidden_from_dynamo, skipped_by_dynamo
from .lookup import isolated, require, unsupported
from .patches import Patch, applies
from .redirects import redirect

_FEATURE = "following a checkpoint"
Context = contextlib.AbstractContextManager[object]


class Region(Protocol):
    """A forward whose start and end are both known."""

    def recording(self) -> Context: ...
    def replaying(self) -> Context: ...


class _Thread(threading.local):
    unpacking: Region | None = None  # whose hook is giving a saved tensor back
    in_recomputation = is_proving = False

    def __init__(self) -> None:
        self.open_hooks: list[tuple[int, Context]] = []  # each with the id of its hooks


_thread = _Thread()


def _answers(question: Callable[[], object]) -> list[object]:
    """What `question` gives inside each kind of checkpoint: in forward, and then in backward.

    Call it in a new thread, where none of the user's modes or checkpoints is active.
    """
    answers, _thread.is_proving = [], True

    def region(x: torch.Tensor) -> torch.Tensor:
        answers.append(question())
        return x.sin()

    checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)  # its wrapper imports Dynamo
    for reentrant in (False, True):
        x = torch.ones((), device="cpu", requires_grad=True)
        checkpoint(region, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
    return answers


def _is_called_by_recomputation() -> bool:
    return any(
        frame.f_code.co_filename == torch.utils.checkpoint.__file__
        and frame.f_code.co_name in ("recompute_fn", "backward")
        for frame in frames.outwards()
    )


@functools.cache
def _prove_recomputing() -> None:
    if isolated(lambda: _answers(_is_called_by_recomputation)) != [False, True] * 2:
        feature = "drawing from a generator during backward"
        raise unsupported(feature, "a checkpoint's recomputation cannot be recognised")


def recomputing() -> bool:
    """Whether torch's checkpoint is running a function again. It needs no change to torch."""
    if private.backward_id() == -1:
        return False
    _prove_recomputing()
    return _is_called_by_recomputation()


@contextlib.contextmanager
def _recomputation(region: Region) -> Iterator[None]:
    """A proof skips the region, since its caller may hold a lock which that takes."""
    before = _thread.unpacking, _thread.in_recomputation
    _thread.unpacking, _thread.in_recomputation = None, True
    try:
        with contextlib.nullcontext() if _thread.is_proving else region.replaying():
            yield
    finally:
        _thread.unpacking, _thread.in_recomputation = before


def _unpacking(region: Region, unpack: Function) -> Function:
    @skipped_by_dynamo
    def hook(packed: object) -> object:
        before, _thread.unpacking = _thread.unpacking, region
        try:
            return unpack(packed)
        finally:
            _thread.unpacking = before

    return hook


def _follow_hooks(new_region: Callable[[bool], Region]) -> None:
    """To recompute, an unpacking hook enters other hooks, which collect the tensors again."""
    enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__

    @functools.wraps(enter)
    @hidden_from_dynamo
    def entering(hooks: Any) -> None:
        pair = hooks
        context: Context | None = None
        if _thread.unpacking is not None:
            context = _recomputation(_thread.unpacking)
        elif not (
            type(hooks) is save_on_cpu or isinstance(hooks.unpack_hook, torch.fx.GraphModule)
        ):
            region = new_region(type(hooks).__module__ == torch.utils.checkpoint.__name__)
            unpack, context = _unpacking(region, hooks.unpack_hook), region.recording()
            pair = types.SimpleNamespace(pack_hook=hooks.pack_hook, unpack_hook=unpack)
        if context is None:
            return enter(hooks)
        with contextlib.ExitStack() as stack:
            stack.enter_context(context)
            enter(pair)
            _thread.open_hooks.append((id(hooks), stack.pop_all()))

    @functools.wraps(leave)
    @hidden_from_dynamo
    def leaving(hooks: Any, *error: object) -> None:
        leave(hooks, *error)
        if _thread.open_hooks and _thread.open_hooks[-1][0] == id(hooks):
            _thread.open_hooks.pop()[1].__exit__(None, None, None)

    saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__ = entering, leaving  # type: ignore[method-assign]


def _follow_reentrant(new_region: Callable[[bool], Region]) -> None:
    """torch's reentrant checkpoint calls the one function that it is given, in both passes."""
    reentrant = require(_FEATURE, "torch.utils.checkpoint:CheckpointFunction")

    @skipped_by_dynamo
    def apply(kind: type, *args: Any) -> object:
        stock = super(reentrant, kind).apply
        if kind is not reentrant:  # a subclass is another library's Function
            return stock(*args)
        function, region = args[0], new_region(True)
        first = [region.recording]

        @skipped_by_dynamo
        def run(*args: object) -> object:
            with first.pop()() if first else _recomputation(region):
                return function(*args)

        return stock(run, *args[1:])

    reentrant.apply = classmethod(apply)


def _follow_functions(begin: Callable[[Any, bool], None]) -> None:
    """torch makes a Function's context just before it calls forward."""
    known = torch.utils.checkpoint.__name__, "torch._functorch._aot_autograd", "torchrand."

    @hidden_from_dynamo
    def __init__(ctx: Any) -> None:
        begin(ctx, not ctx._forward_cls.__module__.startswith(known))

    BackwardCFunction.__init__ = __init__  # type: ignore[method-assign,assignment]


@applies(Patch.SAVED_RNG_STATES)
def follow_states(
    on_saving: Callable[[torch.Tensor], None], on_restoring: Callable[[torch.Tensor, bool], None]
) -> None:
    """From now on, shows the states that torch.get_rng_state gives and set_rng_state is given.

    With the latter comes whether code outside torch is restoring it.
    """

    @hidden_from_dynamo
    def get_state() -> torch.Tensor:
        on_saving(state := torch.default_generator.get_state())
        return state

    @hidden_from_dynamo
    def set_state(state: torch.Tensor) -> None:
        if private.backward_id() == -1 or not _is_about_to_recompute():
            callers = (
                frame for frame in frames.outwards() if frame.f_code.co_name == "set_rng_state"
            )
            caller = next(callers).f_back
            on_restoring(state, caller is not None and frames.is_users(caller))
        torch.default_generator.set_state(state)

    generator = types.SimpleNamespace(get_state=get_state, set_state=set_state)
    for function in torch.random.get_rng_state, torch.random.set_rng_state:
        redirect(_FEATURE, function, "default_generator", lambda _: generator)


def _is_about_to_recompute() -> bool:
    """Whether this is a checkpoint's backward, which `follow` will tell of in a moment."""
    kind = getattr(private.current_node(), "_forward_cls", None)
    return _thread.unpacking is not None or kind is torch.utils.checkpoint.CheckpointFunction


@applies(Patch.CHECKPOINT_RECOMPUTATION)
def follow(
    new_region: Callable[[bool], Region], begin_function: Callable[[Any, bool], None]
) -> None:
    """From now on, tells of each forward that may be recomputed.

    `new_region(is_torchs)` is called for one of torch's checkpoints, and for other saved-tensor
    hooks. `begin_function(ctx, is_foreign)` is called before any autograd Function's forward. That
    is foreign unless it is torch's checkpoint, a compiled graph or torchrand's own.
    """
    _follow_functions(begin_function)
    _follow_hooks(new_region)
    _follow_reentrant(new_region)


def _wrap_backward(ctx: Any, context: Callable[[], Context]) -> None:
    node = weakref.ref(ctx)  # a cycle would keep its saved tensors alive

    def wrapped(stock: Function) -> Function:
        @skipped_by_dynamo
        def apply(*gradients: object) -> object:
            with context():
                return stock(node(), *gradients)

        return apply

    for name in "apply", "apply_boxed":
        if hasattr(ctx, name):
            setattr(ctx, name, wrapped(getattr(type(ctx), name)))


def _sees_a_function() -> bool:
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            seen.append(bool(vars(ctx)) and not private.is_forward_grad_enabled())
            _wrap_backward(ctx, lambda: contextlib.nullcontext(seen.append(True)))  # type: ignore[func-returns-value]
            return x.clone()

        @staticmethod
        def backward(ctx: Any, *gradients: torch.Tensor) -> object:
            return gradients

    Probe.apply(torch.ones((), device="cpu", requires_grad=True)).backward()
    return seen == [True, True]


@functools.cache
def _prove_functions() -> None:
    if not isolated(_sees_a_function):
        raise unsupported(_FEATURE, "an autograd Function's passes cannot be reached")


def wrap_backward(ctx: Any, context: Callable[[], Context]) -> None:
    """Has the backward of one call of an autograd Function run inside `context()`."""
    _prove_functions()
    _wrap_backward(ctx, context)


@functools.cache
def prove_following() -> None:
    if isolated(lambda: _answers(lambda: _thread.in_recomputation)) != [False, True] * 2:
        raise unsupported(_FEATURE, "a checkpoint's recomputation cannot be reached")


def prove_following_if_used() -> None:
    """A checkpoint imports Dynamo, which takes seconds. Until that has happened, none has run."""
    if "torch._dynamo" in sys.modules:
        prove_following()
