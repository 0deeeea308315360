"""The generators that other libraries draw from: torch's on the CPU, Python's and NumPy's."""

import contextlib
import os
import pickle
import random
import sys
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .keys import split

_numpy = sys.modules.get("numpy")  # which torch has imported, if it is installed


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


def foreign_states() -> dict[str, object]:
    """The states of the two that are not torch's, in a form that can be compared."""
    numpys = _numpy and pickle.dumps(_numpy.random.get_state())
    return {"Python's random": random.getstate(), "NumPy's global generator": numpys}
