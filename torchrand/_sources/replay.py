"""Gives a checkpoint's recomputation the blocks and the draws that its forward had.

A `Region` is one forward that may be recomputed. It holds the settings and blocks that were around
it, and what each use of a source took. A `_Replay` is one recomputation, in which each use is given
that value again, and moves nothing. docs/development/architecture.md has the reasons.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _settings
from .._kernels.native import entry
from .._torch import checkpoints, compiler, private, tickets
from .._torch.dispatcher import hidden_from_dynamo
from .overrides import marking_stock, marks, only, overrides

T = TypeVar("T")
Use = tuple[Hashable, Hashable]  # a source, and the size of a draw or the name of a method

# What puts an earlier `enable` or `disable` back in force for the length of a block.
switchers: list[Callable[[_settings.Settings | None], checkpoints.Context]] = []

_AMBIGUOUS = object()
_MOST_UNDER_HOOKS = 2**16  # uses. Hooks that only offload may be open for a whole run.


def _refusal(finding: str, cure: str) -> RuntimeError:
    return RuntimeError(f"torchrand: {finding}, so the gradients would be wrong. {cure}")


def not_restored() -> RuntimeError:
    return _refusal(
        "an autograd Function's backward is recomputing a draw, but torch's generator is not as it "
        "was at that draw in forward",
        "Have the Function restore it, with torch.set_rng_state or torch.manual_seed (in RevTorch, "
        "pass fix_random_seed=True), and let no other thread draw meanwhile. If the draw is meant "
        "to be a new one, make it under torch.no_grad(), or from a key",
    )


class Region:
    """A forward that is recomputed from its start, as torch's checkpoints and all hooks do."""

    by_ticket = False

    def __init__(self, is_torchs: bool) -> None:
        self.is_torchs, self.uses = is_torchs, 0
        self.settings, self.modes, self.reason = _settings.current, overrides(), marks.reason
        self.taken: dict[Use, dict[Hashable, Any]] = {}  # by ticket, or else by turn

    def touch(self) -> None:
        """Says that forward made a random call, whether or not a value is noted for that."""

    def note(self, use: Use, ticket: Hashable, value: object) -> None:
        if not self.is_torchs:
            self.uses += use[0] is not None
            if use[0] is None or self.uses > _MOST_UNDER_HOOKS:
                return
        values = self.taken.setdefault(use, {})
        values[len(values)] = value

    def recording(self) -> checkpoints.Context:
        return _entered((*_thread.regions, self), _thread.functions, _thread.replay)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        if self.uses > _MOST_UNDER_HOOKS:
            finding = f"saved-tensor hooks recompute more than {_MOST_UNDER_HOOKS} draws at once"
            raise _refusal(finding, "Use smaller checkpoints, or torch's own")
        replay = (_ReplayByTicket if self.by_ticket else _Replay)(self)
        with contextlib.ExitStack() as stack:
            for switched in switchers if self.settings != _settings.current else ():
                stack.enter_context(switched(self.settings))
            stack.callback(replay.undo_changes)
            replay.prepare(stack)
            stack.enter_context(marking_stock(self.reason))
            stack.enter_context(only(self.modes, replay.is_idle))
            stack.enter_context(_entered((), (), replay))
            yield


class _FunctionRegion(Region):
    """The forward of another library's autograd Function, which may recompute in any order."""

    by_ticket = True

    def __init__(self, ctx: Any) -> None:
        super().__init__(False)
        self.node: weakref.ref[Any] | None = weakref.ref(ctx)  # until its backward is wrapped
        self.tickets: set[Hashable] = set()
        if self.modes and any(mode.generator is None for mode in self.modes):
            self.touch()  # such a mode changes draws that no source hears of

    def touch(self) -> None:
        if self.node is not None:
            ctx, self.node = self.node(), None
            if ctx is not None:
                checkpoints.wrap_backward(ctx, self.replaying)

    def note(self, use: Use, ticket: Hashable, value: object) -> None:
        self.touch()
        values = self.taken.setdefault(use, {})
        if ticket in values and _comparable(values[ticket]) != _comparable(value):
            value = _AMBIGUOUS
        values[ticket] = value
        if use[0] is not None:
            self.tickets.add(ticket)


def _comparable(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return value
    with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
        return private.bytes_of(value.cpu())


class _Replay:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.turns: collections.Counter[Use] = collections.Counter()
        self.undo: dict[Hashable, Callable[[], object] | None] = {}  # see `before_setting`

    def prepare(self, stack: contextlib.ExitStack) -> None:
        pass

    def is_idle(self) -> bool:
        """Whether this is a part of backward that recomputes nothing."""
        return False

    def find(self, use: Use, ticket: Hashable) -> Any:
        """What forward took at this use, or None."""
        self.turns[use] += 1
        return self.region.taken[use].get(self.turns[use] - 1)

    def check_new(self, use: Use, value: object) -> None:
        """Judges a draw that forward made too, for which `find` had nothing."""
        if use[0] is not None:
            finding = "a checkpoint's function draws more in backward than it did in forward"
            raise _refusal(finding, "Have it make the same draws each time")

    def undo_changes(self) -> None:
        for undo in filter(None, self.undo.values()):
            undo()


class _ReplayByTicket(_Replay):
    """The whole backward of a Function, which may make new draws as well as its forward's."""

    region: _FunctionRegion

    def prepare(self, stack: contextlib.ExitStack) -> None:
        self.backward_id, self.had_grad = private.backward_id(), torch.is_grad_enabled()
        self.values: dict[Use, set[Hashable]] = {}
        self.others = tickets.taken_by_other_threads()
        if self.region.tickets:
            stack.callback(erase_tickets)
            stack.enter_context(tickets.unlike_any())

    def _is_building_a_graph(self) -> bool:
        """Whether backward has turned gradients on, which is the sign of a recomputation."""
        has_grad = torch.is_grad_enabled() or bool(_open_functions())
        return has_grad and not self.had_grad and private.backward_id() == self.backward_id

    def is_idle(self) -> bool:
        return not (self._is_building_a_graph() or tickets.peek() in self.region.tickets)

    def find(self, use: Use, ticket: Hashable) -> Any:
        value = self.region.taken[use].get(ticket)
        if value is _AMBIGUOUS:
            raise _refusal(
                "an autograd Function's forward drew twice with torch's generator in one state",
                "Give each of its parts a seed of its own, or use torch's checkpoint",
            )
        is_shared = tickets.taken_by_other_threads() != self.others
        if is_shared and value is not None and use[0] is not None:
            finding = "two threads are inside autograd Functions that restore torch's generator"
            raise _refusal(finding, "Use torch's checkpoint, or a process for each")
        return value

    def check_new(self, use: Use, value: object) -> None:
        """A Function may have put a generator back by itself, and then the value is forward's."""
        if self._is_building_a_graph():
            if use not in self.values:
                self.values[use] = set(map(_comparable, self.region.taken[use].values()))
            if _comparable(value) not in self.values[use]:
                raise not_restored()


class _Thread(threading.local):
    regions: tuple[Region, ...] = ()  # that are open, apart from those of Functions
    # Of the Functions that began last: the outermost, and one inside it. None records nothing.
    functions: tuple[_FunctionRegion | None, ...] = ()
    replay: _Replay | None = None
    foreign_functions = 0  # how many have begun


_thread = _Thread()


def _forget_in_child() -> None:
    vars(_thread).clear()
    entry.set_in_region(False)


os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def _entered(
    regions: tuple[Region, ...],
    functions: tuple[_FunctionRegion | None, ...],
    replay: _Replay | None,
) -> Iterator[None]:
    before = _thread.regions, _thread.functions, _thread.replay
    try:
        _thread.regions, _thread.functions, _thread.replay = regions, functions, replay
        entry.set_in_region(True)
        yield
    finally:
        _thread.regions, _thread.functions, _thread.replay = before
        entry.set_in_region(bool(_thread.regions or _thread.replay))


def _begin_function(ctx: Any, is_foreign: bool) -> None:
    """Nothing tells of its end, but forward-mode AD is off until then."""
    ctx.torchrand_settings = _settings.current
    outer = () if private.is_forward_grad_enabled() else _thread.functions[:1]
    _thread.foreign_functions += is_foreign
    if torch.is_grad_enabled():
        _thread.functions = (*outer, _FunctionRegion(ctx) if is_foreign else None)
    elif not outer:
        _thread.functions = ()


def _open_functions() -> tuple[_FunctionRegion | None, ...]:
    is_inside = not (private.is_forward_grad_enabled() or torch.is_inference_mode_enabled())
    return _thread.functions if is_inside else ()


@functools.cache
def _follow_checkpoints() -> None:
    for function in recall, _entered.__wrapped__, Region.replaying.__wrapped__:  # type: ignore[attr-defined]
        hidden_from_dynamo(function)
    checkpoints.follow(Region, _begin_function)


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
        raise _refusal(f"a checkpoint is recomputing a forward that ran before {what}", cure)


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
    ticket = ticket_of() if functions or (replay and replay.region.by_ticket) else None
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
