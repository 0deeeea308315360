"""How a draw reaches the records that its thread has open.

While one is open the entry declines that thread's direct calls, so that each passes through Python,
where it is listed. Compiled code calls the operators, whose kernels list what no function has.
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

from .. import _settings
from .._kernels import cuda
from .._kernels.native import entry
from .._torch import compiler, frames, private
from .._torch.checkpoints import recomputing
from .._types import Kwargs
from .draw import Draw
from .positions import Positions


@dataclass(eq=False)
class Log:
    """What a record has seen."""

    draws: list[Draw] = field(default_factory=list)
    was_enabled: bool = False
    in_forward: dict[str, list[Draw]] = field(default_factory=dict)  # by place
    is_wanted: Callable[[], bool] | None = None  # asked at each draw, if not all are


# The open records, each with its thread. The quickest paths test only whether there are any.
open_records: dict[Log, int] = {}


class _Thread(threading.local):
    # Inside `listed_as`, the fields for the first draw. The list is empty once that has come.
    outer: list[Kwargs] | None = None


_thread = _Thread()


def _own_records() -> list[Log]:
    return [log for log, thread in open_records.copy().items() if thread == threading.get_ident()]


_preparations: list[Callable[[], None]] = []


@contextlib.contextmanager
def before_recording(prepare: Callable[[], None]) -> Iterator[None]:
    """Calls `prepare` whenever a record is opened, and at once if one is open."""
    _preparations.append(prepare)
    try:
        if open_records:
            prepare()
        yield
    finally:
        _preparations.remove(prepare)


def start(log: Log) -> None:
    if log in open_records:
        raise RuntimeError("torchrand.record: this record is open already")
    for prepare in list(_preparations):
        prepare()
    open_records[log] = threading.get_ident()
    log.was_enabled |= _settings.current is not None
    entry.set_recording(True)


def stop(log: Log) -> None:
    open_records.pop(log, None)  # a forked process has forgotten it
    entry.set_recording(bool(_own_records()))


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


def _add(function: str, result: Tensor, key: Tensor | None, **fields: Any) -> None:
    records = _own_records()
    if not records or _thread.outer == [] or recomputing():
        return
    shown = {"shape": result.shape, "dtype": result.dtype, "device": result.device}
    fields |= {"function": function, **shown, **(_thread.outer.pop() if _thread.outer else {})}
    fields |= {"place": frames.users_place(), "_in_backward": private.backward_id() != -1}
    fields["shape"] = torch.Size(fields["shape"])
    draw = Draw(key=key if key is None else _copy_of(key), **fields)
    for log in [log for log in records if log.is_wanted is None or log.is_wanted()]:
        log.was_enabled |= _settings.current is not None
        earlier = log.in_forward.setdefault(draw.place, [])
        if not draw._in_backward:
            earlier.append(draw)
        elif any(map(draw.matches, reversed(earlier))):
            continue  # another library's checkpoint is recomputing it
        log.draws.append(draw)


def listed(
    function: str, result: Tensor, key: Tensor, size: Sequence[int], *geometry: Sequence[int] | None
) -> Tensor:
    """Lists a draw of torchrand's, and returns its result.

    It has a position for each element of `size`. The geometry is any mask_shape, window_shape and
    window_start.
    """
    if is_listening() and 0 not in size:
        _add(function, result, key, _positions=Positions.of(key.dim() - 1, size, *geometry))
    return result


def list_operator(
    name: str, result: Tensor, key: object, size: Sequence[int], *geometry: Sequence[int] | None
) -> None:
    """Lists a call of an operator's kernel, unless it may be backward drawing again."""
    if open_records and isinstance(key, Tensor) and private.backward_id() == -1:
        listed(name.lstrip("_"), result, key, size, *geometry)


def list_stock(function: str, result: Tensor, reason: str) -> None:
    """Lists a draw that was left to stock."""
    if is_listening() and not result.is_meta and result.numel() > 0:
        _add(function, result.values() if result.is_nested else result, None, reason=reason)
