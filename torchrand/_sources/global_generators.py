"""The generators that other libraries draw from: torch's on the CPU, Python's and NumPy's."""

import contextlib
import ctypes
import itertools
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._torch.tickets import without_ticket
from .._torch.twister import WORDS

TORCHS, PYTHONS, NUMPYS = "torch's generator", "Python's random", "NumPy's global generator"
numpy = sys.modules.get("numpy")  # which torch has imported, if it is installed
NUMPYS_BYTES = 4 * (WORDS + 1)  # at the address that `numpys_words` gives
_NEVER_DRAW = re.compile("QueueFeederThread|_pin_memory_loop|tqdm_monitor")  # threads, by name
_readings = itertools.count()


def numpys_words() -> int | None:
    """The address of the 624 words and the position of NumPy's Twister, if that is its generator.

    Its own `get_state` and `set_state` take 30 times as long as a copy.
    """
    bits: Any = numpy and numpy.random.get_bit_generator()
    is_twister = numpy is not None and isinstance(bits, numpy.random.MT19937)
    return bits.ctypes.state_address if is_twister else None


def _numpys_state() -> object:
    if (address := numpys_words()) is not None:
        return ctypes.string_at(address, NUMPYS_BYTES)
    return numpy and repr(numpy.random.get_state(legacy=False))


_READERS: dict[str, Callable[[], object]] = {
    TORCHS: lambda: without_ticket(torch.default_generator.get_state()),
    PYTHONS: random.getstate,
    NUMPYS: _numpys_state,
}


def states(names: Iterable[str] = _READERS) -> dict[str, object]:
    """The generators' states, by their names, in a form that can be compared."""
    return {name: _READERS[name]() for name in names}


def _time_used(native_id: int) -> int:
    """A number that has changed if the thread has run. Only Linux can tell that it has not."""
    if sys.platform != "linux":
        return next(_readings)
    # Linux's clock for a thread. pthread_getcpuclockid may crash if the thread has just ended.
    return time.clock_gettime_ns(~native_id << 3 | 6)


def other_threads() -> dict[int, int]:
    """`_time_used` for each, leaving out those that are known never to draw."""
    times = {}
    for thread in threading.enumerate():
        is_other = thread is not threading.current_thread() and not _NEVER_DRAW.search(thread.name)
        if is_other and thread.native_id is not None:
            with contextlib.suppress(OSError):  # it has just ended
                times[thread.native_id] = _time_used(thread.native_id)
    return times
