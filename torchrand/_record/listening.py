"""How a draw reaches the records that its thread has open.

While one is open the entry declines that thread's direct calls, so that each passes through Python,
where it is listed. Compiled code calls the operators, whose kernels list what no function has.
Stock's draws are listed by the kernels of stock_draws.py.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._kernels import cuda
from .._kernels.native import entry
from .._torch import compiler, frames, private
from .._torch.checkpoints import recomputing
from .._torch.dispatcher import hidden_from_dynamo
from .._types import Kwargs
from .draw import Draw
from .positions import Positions


@dataclass(eq=False)
class Log:
    """What a record has seen."""

    draws: list[Draw] = field(default_factory=list)
    lacks_stock: bool = False  # as a record of format 1 does that was made without `enable`
    in_forward: set[object] = field(default_factory=set)  # see `_occasion`
    on_draw: Callable[[Draw, Tensor], None] | None = None  # which is shown each, with its result


# The open records, each with its thread. The quickest paths test only whether there are any.
open_records: dict[Log, int] = {}


class _Thread(threading.local):
    # Inside `listed_as`, the fields for the first draw. The list is empty once that has come.
    outer: list[Kwargs] | None = None


_thread = _Thread()


def _own_records() -> list[Log]:
    return [log for log, thread in open_records.copy().items() if thread == threading.get_ident()]


# What is called whenever a record has been opened or closed.
followers: list[Callable[[], None]] = []


def _announce() -> None:
    entry.set_recording(bool(_own_records()))
    for follow in followers:
        follow()


@private.at_trace_time
def _hide_from_dynamo() -> None:
    """A record may be opened inside a compiled function, at a graph break."""
    hidden_from_dynamo(_announce)


def start(log: Log) -> None:
    _hide_from_dynamo()
    if log in open_records:
        raise RuntimeError("torchrand.record: this record is open already")
    open_records[log] = threading.get_ident()
    try:
        _announce()
    except BaseException:
        stop(log)
        raise


def stop(log: Log) -> None:
    open_records.pop(log, None)  # a forked process has forgotten it
    _announce()


def _forget_in_child() -> None:
    open_records.clear()
    entry.set_recording(False)


os.register_at_fork(after_in_child=_forget_in_child)


def is_listening() -> bool:
    """Whether a record may want a draw that is made now. One that is being traced is not made."""
    return not is_dynamo_compiling() and len(open_records) > 0 and not compiler.is_tracing()


@contextlib.contextmanager
def _within(outer: list[Kwargs]) -> Iterator[None]:
    before, _thread.outer = _thread.outer, outer
    try:
        yield
    finally:
        _thread.outer = before


def listed_as(**fields: object) -> contextlib.AbstractContextManager[None]:
    """Makes the draws inside count as one: the first, with these fields in place of its own."""
    if not is_listening():
        return contextlib.nullcontext()
    if _thread.outer is None:
        return _within([fields])
    _thread.outer[:] = [fields | each for each in _thread.outer]
    return contextlib.nullcontext()


def unlisted() -> contextlib.AbstractContextManager[None]:
    """Hides the draws inside, which repeat one that is listed elsewhere."""
    return _within([]) if is_listening() else contextlib.nullcontext()


def _copy_of(key: Tensor) -> Tensor | None:
    """The keys on the CPU, with all the rows of any vmap, or None if they have no values yet."""
    key = private.innermost(key)
    if type(key) is not Tensor or key.is_meta or cuda.is_capturing(key.device):
        return None
    with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
        return torch.tensor(key.tolist(), dtype=torch.int64, device="cpu").view(key.shape)


def is_wanted() -> bool:
    """Whether a draw that is made now belongs in one of this thread's records."""
    return is_listening() and bool(_own_records()) and _thread.outer != [] and not recomputing()


def _occasion(draw: Draw) -> object:
    """What a draw in backward shares with the one in forward that it makes again."""
    if draw.key is None:  # a compiled backward has another place than its forward
        return draw.function, draw.shape, draw._state
    return draw.function, draw.shape, draw.place, hash(tuple(draw.key.flatten().tolist()))


def add(function: str, result: Tensor, key: Tensor | None, **fields: Any) -> None:
    """Lists a draw that `is_wanted`."""
    shown = {"shape": result.shape, "dtype": result.dtype, "device": result.device}
    fields |= {"function": function, **shown, **(_thread.outer.pop() if _thread.outer else {})}
    fields |= {"place": frames.users_place(), "_in_backward": private.backward_id() != -1}
    fields["shape"] = torch.Size(fields["shape"])
    draw = Draw(key=key if key is None else _copy_of(key), **fields)
    occasion = _occasion(draw)
    for log in _own_records():
        if not draw._in_backward:
            log.in_forward.add(occasion)
        elif occasion in log.in_forward:
            continue  # another library's checkpoint is recomputing it
        log.draws.append(draw)
        if log.on_draw is not None:
            log.on_draw(draw, result)


def listed(
    function: str, result: Tensor, key: Tensor, size: Sequence[int], *geometry: Sequence[int] | None
) -> Tensor:
    """Lists a draw of torchrand's, and returns its result.

    It has a position for each element of `size`. The geometry is any mask_shape, window_shape and
    window_start.
    """
    if is_wanted() and 0 not in size:
        add(function, result, key, _positions=Positions.of(key.dim() - 1, size, *geometry))
    return result


def list_operator(
    name: str, result: Tensor, key: object, size: Sequence[int], *geometry: Sequence[int] | None
) -> None:
    """Lists a call of an operator's kernel, unless it may be backward drawing again."""
    if open_records and isinstance(key, Tensor) and private.backward_id() == -1:
        listed(name.lstrip("_"), result, key, size, *geometry)
