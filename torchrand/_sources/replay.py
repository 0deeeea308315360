"""Gives a checkpoint's recomputation the blocks and the draws that its forward had.

Each use of a source passes through `recall`. That notes what it took in every open region, and in a
recomputation gives it forward's value and moves nothing. docs/development/architecture.md has the
reasons.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch.autograd.function import BackwardCFunction

from .. import _settings
from .._kernels.native import entry
from .._torch import checkpoints, compiler, private, tickets
from .._torch.dispatcher import hidden_from_dynamo
from . import detached
from .overrides import marking_stock, marks, only, overrides
from .regions import FunctionRegion, FunctionReplay, Region, Replay, refusal

T = TypeVar("T")
# An autograd Function's region; its node, until it needs one; or None if it records nothing.
_Function: TypeAlias = "FunctionRegion | weakref.ref[Any] | None"

# What puts an earlier `enable` or `disable` back in force for the length of a block.
switchers: list[Callable[[_settings.Settings | None], checkpoints.Context]] = []


class _Thread(threading.local):
    regions: tuple[Region, ...] = ()  # that are open, apart from those of Functions
    # The Functions that began last: the outermost, and one inside it.
    functions: tuple[_Function, ...] = ()
    replay: Replay | None = None
    foreign_functions = 0  # how many have begun


_thread = _Thread()


def _forget_in_child() -> None:
    vars(_thread).clear()
    entry.set_in_region(False)


os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def _entered(
    regions: tuple[Region, ...],
    functions: tuple[_Function, ...],
    replay: Replay | None,
) -> Iterator[None]:
    before = _thread.regions, _thread.functions, _thread.replay
    try:
        _thread.regions, _thread.functions, _thread.replay = regions, functions, replay
        entry.set_in_region(True)
        yield
    finally:
        _thread.regions, _thread.functions, _thread.replay = before
        entry.set_in_region(bool(_thread.regions or _thread.replay))


@contextlib.contextmanager
def _replaying(replay: Replay) -> Iterator[None]:
    region = replay.region
    with contextlib.ExitStack() as stack:
        for switched in switchers if region.settings != _settings.current else ():
            stack.enter_context(switched(region.settings))
        stack.callback(replay.undo_changes)
        if isinstance(replay, FunctionReplay) and replay.region.tickets:
            stack.callback(erase_tickets)
            stack.enter_context(tickets.unlike_any())
        stack.enter_context(marking_stock(region.reason))
        stack.enter_context(only(region.modes, replay.is_idle))
        stack.enter_context(_entered((), (), replay))
        yield


class _Checkpoint(Region):
    def __init__(self, is_torchs: bool) -> None:
        super().__init__(is_torchs, overrides(), marks.reason)

    def recording(self) -> checkpoints.Context:
        return _entered((*_thread.regions, self), _thread.functions, _thread.replay)

    def replaying(self) -> checkpoints.Context:
        return _replaying(Replay(self))


def _has_grad() -> bool:
    """A Function's forward has none, but its region says that its caller had."""
    return torch.is_grad_enabled() or bool(_open_functions())


def _wrap_backward(node: weakref.ref[Any], region: FunctionRegion) -> None:
    if (ctx := node()) is not None:
        checkpoints.wrap_backward(ctx, lambda: _replaying(FunctionReplay(region, _has_grad)))


def _begin_function(ctx: Any, is_foreign: bool) -> None:
    """Nothing tells of its end, but forward-mode AD is off until then.

    Most Functions never draw, so one that is in no block gets its region only when it does.
    """
    ctx.torchrand_settings, thread = _settings.current, _thread
    outer = () if private.is_forward_grad_enabled() else thread.functions[:1]
    thread.foreign_functions += is_foreign
    if torch.is_grad_enabled():
        function: _Function = weakref.ref(ctx) if is_foreign else None
        if function is not None and (private.in_function_mode() or marks.reason):
            wrap = functools.partial(_wrap_backward, weakref.ref(ctx))
            function = FunctionRegion(wrap, overrides(), marks.reason)
        thread.functions = (*outer, function)
    elif not outer:
        thread.functions = ()


def _region_of(function: _Function) -> FunctionRegion | None:
    if isinstance(function, weakref.ref):
        return FunctionRegion(functools.partial(_wrap_backward, function), [], None)
    return function


def _open_functions() -> Sequence[FunctionRegion | None]:
    if private.is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return ()
    _thread.functions = regions = tuple(map(_region_of, _thread.functions))
    return regions


def _note_restoring(state: torch.Tensor, is_users: bool) -> None:
    if _thread.replay is None and is_users:
        detached.note_rewinding(state)
    if _thread.replay is None and private.backward_id() != -1:
        detached.note_restoring(state)


@functools.cache
def _follow_checkpoints() -> None:
    for function in recall, _entered.__wrapped__, _replaying.__wrapped__:  # type: ignore[attr-defined]
        hidden_from_dynamo(function)
    checkpoints.follow(_Checkpoint, _begin_function)
    checkpoints.follow_states(detached.note_saving, _note_restoring)


@private.at_trace_time
def follow_checkpoints() -> None:
    """Makes the changes to torch that replaying needs. It does not import Dynamo."""
    _follow_checkpoints()


def refuse_unfollowed(what: str, cure: str) -> None:
    """Raises if backward is recomputing a forward of which torchrand knows nothing."""
    if _thread.replay is not None or private.backward_id() == -1:
        return
    node = private.current_node()
    if isinstance(node, BackwardCFunction) and "__init__" not in vars(type(node)):  # not our own
        is_unknown = getattr(node, "torchrand_settings", False) != _settings.current
    else:  # a recomputation collects its tensors with hooks
        is_unknown = private.saved_tensor_hooks(True) is not None
    if is_unknown and (torch.is_grad_enabled() or checkpoints.recomputing()):
        raise refusal(f"a checkpoint is recomputing a forward that ran before {what}", cure)


def recall(
    source: Hashable,
    size: Hashable,
    take: Callable[[], T],
    ticket_of: Callable[[], Hashable] = tickets.take,
) -> T:
    """Uses a source by calling `take`, unless a recomputation is to get what its forward got.

    The source None is torch's generator. Uses of another `size` do not count as each other's turns,
    so a table that only the first pass draws and caches does no harm.
    """
    if not entry.may_be_replayed() or compiler.is_compiler_at_work():
        return take()
    use, replay = (source, size), _thread.replay
    functions = [*filter(None, _open_functions())]
    ticket = ticket_of() if functions or isinstance(replay, FunctionReplay) else None
    if replay is None or use not in replay.region.taken:
        value = take()
    elif (value := replay.find(use, ticket)) is None:
        value = take()
        if ticket_of is not tickets.peek:
            replay.check_new(use, value)
            replay.undo[source] = None
    for region in (*_thread.regions, *functions):
        region.note(use, ticket, value)
    return value


def touch() -> None:
    """Says that a random call is being made, for which nothing may be recalled."""
    for region in filter(None, _open_functions()):
        region.touch()


def note_draw_in_block() -> None:
    if entry.may_be_replayed():
        touch()
    if detached.awaits_a_draw():
        in_function = any(_open_functions())
        detached.note_draw(bool(_thread.regions) or (_has_grad() and not in_function))


def is_replaying() -> bool:
    return _thread.replay is not None


def before_setting(source: Hashable, undo: Callable[[], object]) -> None:
    """Comes before a Generator is seeded or set. A recomputation that does so must leave no trace.

    So `undo` is called when that ends, unless backward has meanwhile made a new draw.
    """
    recall(source, "set_state", lambda: True, tickets.peek)
    replay = _thread.replay
    if replay is not None and any(use[0] is source for use in replay.region.taken):
        replay.undo.setdefault(source, undo)


def foreign_functions_begun() -> int:
    return _thread.foreign_functions


def erase_tickets() -> None:
    """Takes the tickets out of torch's generator, unless a Function is still counting by them."""
    if not (_open_functions() or _thread.replay):
        tickets.erase()
