"""The generators that other libraries draw from: torch's on the CPU, Python's and NumPy's."""

import contextlib
import ctypes
import os
import random
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .keys import split

_numpy = sys.modules.get("numpy")  # which torch has imported, if it is installed
_WORDS = 624  # of a Mersenne Twister, which all three are
_NEVER_DRAW = re.compile("QueueFeederThread|_pin_memory_loop|tqdm_monitor")  # threads, by name


def seeds_of(keys: Tensor) -> list[list[int]]:
    """Three seeds for each of a row of keys. All three are Mersenne Twisters, so none is shared."""
    return split(keys, 3)[..., 0].T.contiguous().view(torch.uint64).tolist()


def seed_all(seeds: Sequence[int]) -> None:
    for_torch, for_python, for_numpy = seeds
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    if _numpy is not None:
        _numpy.random.seed(for_numpy % 2**32)


_users: list[int] = []  # the thread that has seeded them, once for each of its blocks
os.register_at_fork(after_in_child=_users.clear)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:
        _users.append(thread)
        stack.callback(lambda: _users.remove(thread) if thread in _users else None)
        if _users[0] != thread:
            raise RuntimeError(
                "torchrand.data: two threads cannot seed the global generators at once. Give a "
                "loader that another thread reads num_workers of 1 or more"
            )
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        if _numpy is not None:
            stack.callback(_numpy.random.set_state, _numpy.random.get_state())
        yield


def _numpys_words() -> int | None:
    """The address of the 624 words and the position of NumPy's Twister, if that is its generator.

    Its own `get_state` and `set_state` take 80 microseconds each.
    """
    bits = _numpy and _numpy.random.get_bit_generator()
    is_twister = _numpy is not None and isinstance(bits, _numpy.random.MT19937)
    return bits.ctypes.state_address if is_twister else None


def foreign_states() -> dict[str, object]:
    """The states of the two that are not torch's, in a form that can be compared."""
    if (address := _numpys_words()) is not None:
        numpys: object = ctypes.string_at(address, 4 * (_WORDS + 1))
    else:
        numpys = _numpy and repr(_numpy.random.get_state(legacy=False))
    return {"Python's random": random.getstate(), "NumPy's global generator": numpys}


def other_threads() -> dict[int, int]:
    """The CPU time that each has used, leaving out those that are known never to draw."""
    times = {}
    for thread in threading.enumerate():
        is_other = thread is not threading.current_thread() and not _NEVER_DRAW.search(thread.name)
        if is_other and thread.native_id is not None:
            # Linux's clock for a thread. pthread_getcpuclockid may crash if that has just ended.
            with contextlib.suppress(OSError):
                times[thread.native_id] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return times
