"""The generators that other libraries draw from: torch's on the CPU, Python's and NumPy's."""

import contextlib
import pickle
import random
import sys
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


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    states = torch.get_rng_state(), random.getstate(), _numpy and _numpy.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if _numpy is not None and states[2] is not None:
            _numpy.random.set_state(states[2])


def foreign_states() -> dict[str, object]:
    """The states of the two that are not torch's, in a form that can be compared."""
    numpys = _numpy and pickle.dumps(_numpy.random.get_state())
    return {"Python's random": random.getstate(), "NumPy's global generator": numpys}
