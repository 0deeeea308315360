"""Seeds torch's CPU generator, Python's and NumPy's from keys. docs/stream.md defines how."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import random
import threading
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor

from .._functions.discrete import bits
from .._record.listening import unlisted
from .._sources.global_generators import NUMPYS, NUMPYS_BYTES, PYTHONS, numpy, numpys_words
from .._sources.keys import split
from .._torch import private, twister

_KEYS_AT_ONCE = 128  # whose states take a megabyte


def seed_in_turn(
    keys: Tensor, unused: Container[str] = (), sets_whole_states: bool = True
) -> Iterator[None]:
    """Seeds the three generators from the next of a row of keys, each time that it is advanced.

    Python's and NumPy's are seeded only from the first key while they are named in `unused`.

    torch and NumPy take only 32 bits of a seed, so that some of a million keys would give the same
    draws. `sets_whole_states` avoids that. A loader with `drop_last=True` keeps the 32-bit seeds,
    since that is the run of format 1, whose values are stable.
    """
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        with private.no_function_modes(), unlisted():
            # Each library has its own key, since equal states would give equal streams.
            own = split(keys[first : first + _KEYS_AT_ONCE], 3)
            seeds = own[..., 0].T.contiguous().view(torch.uint64).tolist()
            if sets_whole_states:
                words = bits((2, len(seeds), twister.WORDS), key=own[::2], device="cpu")
                state, widened = twister.State(), words[0].view(torch.uint32).long()
                torchs, numpys = widened.data_ptr(), words[1].data_ptr()
        for i, (for_torch, for_python, for_numpy) in enumerate(seeds):
            if sets_whole_states:
                state.seed_default_generator(for_torch, torchs + 8 * twister.WORDS * i)
            else:
                torch.default_generator.manual_seed(for_torch)
            if first + i == 0 or PYTHONS not in unused:
                random.seed(for_python)
            if first + i == 0 or NUMPYS not in unused:
                _seed_numpy(
                    for_numpy, numpys + 4 * twister.WORDS * i if sets_whole_states else None
                )
            yield


def _seed_numpy(seed: int, words: int | None) -> None:
    """`words` is the address of those that its Twister is then given."""
    if numpy is None:
        return
    target = None if words is None else numpys_words()
    is_other_kind = words is not None and target is None  # which takes a seed of any width
    numpy.random.seed(seed if is_other_kind else seed % 2**32)
    if words is not None and target is not None:
        ctypes.memmove(target, words, 4 * twister.WORDS)


_users: list[int] = []  # the thread that has seeded them, once for each of its blocks
os.register_at_fork(after_in_child=_users.clear)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Puts the three generators back afterwards."""
    thread = threading.get_ident()
    try:
        _users.append(thread)
        if _users[0] != thread:
            raise RuntimeError(
                "torchrand.data: two threads cannot seed the global generators at once. Give a "
                "loader that another thread reads num_workers of 1 or more"
            )
        torchs, pythons = torch.default_generator.get_state(), random.getstate()
        restore_numpys = _save_numpys()
        try:
            yield
        finally:
            torch.default_generator.set_state(torchs)
            random.setstate(pythons)
            restore_numpys()
    finally:
        if thread in _users:  # or else the process was forked inside
            _users.remove(thread)


def _save_numpys() -> Callable[[], object]:
    """Returns what puts NumPy's generator back. Until that is called, the generator may have moved.

    A Twister's words are copied from its memory. NumPy also keeps a spare normal, which is found by
    asking for a normal: the words move only if there was none.
    """
    if numpy is None:
        return bool
    if (address := numpys_words()) is None:
        return functools.partial(numpy.random.set_state, numpy.random.get_state(legacy=False))
    owner, words = numpy.random.get_bit_generator(), ctypes.string_at(address, NUMPYS_BYTES)
    spare = numpy.random.standard_normal()
    has_spare = ctypes.string_at(address, NUMPYS_BYTES) == words

    def restore() -> None:
        numpy.random.set_bit_generator(owner)  # which forgets any spare normal
        ctypes.memmove(address, words, NUMPYS_BYTES)
        if has_spare:
            numpy.random.set_state((*numpy.random.get_state()[:3], 1, spare))

    return restore
