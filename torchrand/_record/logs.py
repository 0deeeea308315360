"""The records that are open, and opening and closing one."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from .._kernels.native import entry
from .._torch import private
from .._torch.dispatcher import hidden_from_dynamo
from .draw import Draw


@dataclass(eq=False)
class Log:
    """What a record has seen."""

    draws: list[Draw] = field(default_factory=list)
    lacks_stock: bool = False  # true of a format 1 record that was made without `enable`
    forward_draws: set[object] = field(default_factory=set)  # by which backward's repeats are known
    on_draw: Callable[[Draw, Tensor], None] | None = None  # called with each draw and its result


# The open records, each with its thread. The quickest paths test only whether there are any.
open_records: dict[Log, int] = {}


def this_threads_logs() -> list[Log]:
    return [log for log, thread in open_records.copy().items() if thread == threading.get_ident()]


# What is called whenever a record has been opened or closed.
on_change: list[Callable[[], None]] = []


def _announce_change() -> None:
    entry.set_recording(bool(this_threads_logs()))
    for callback in on_change:
        callback()


@private.at_trace_time
def _hide_from_dynamo() -> None:
    """A record may be opened inside a compiled function, at a graph break."""
    hidden_from_dynamo(_announce_change)


def start(log: Log) -> None:
    _hide_from_dynamo()
    if log in open_records:
        raise RuntimeError("torchrand.record: this record is open already")
    open_records[log] = threading.get_ident()
    try:
        _announce_change()
    except BaseException:
        stop(log)
        raise


def stop(log: Log) -> None:
    open_records.pop(log, None)  # a forked process has forgotten it
    _announce_change()


def _forget_in_child() -> None:
    open_records.clear()
    entry.set_recording(False)


os.register_at_fork(after_in_child=_forget_in_child)
