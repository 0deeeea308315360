"""Tickets: marks in torch's CPU generator that change none of the values it will give.

Another library's checkpoint saves and restores that generator, and with it the ticket. So a ticket
says which of its forward's draws a recomputation has reached, in whatever order it recomputes.

The generator is a Mersenne Twister. Of its first word it reads only the top bit again, so the other
31 are free to count in. torch's `get_state` and `set_state` keep them.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from . import private, twister
from .lookup import unsupported

_FIRST_WORD, _SECOND_WORD = 8 * twister.FIRST_WORD, 8 * (twister.FIRST_WORD + 1)  # in bytes
_Head = ctypes.c_uint32 * 12  # as far as the third word
_FREE_BITS = 2**31 - 1
_FAR = 0x2545F491  # an odd step, to a count that no forward reaches


class _State:
    """A copy of a generator's state."""

    __slots__ = "round", "tensor", "ticket", "view", "word"

    def __init__(self, tensor: Tensor) -> None:
        with private.no_function_modes():
            self.tensor, self.view = tensor, _Head.from_address(tensor.data_ptr())
        self.word, self.ticket = self.view[_FIRST_WORD // 4], bytes(self.view)
        self.round = self.ticket[_SECOND_WORD:]  # which changes when the words are all replaced

    def with_word(self, word: int) -> Tensor:
        self.view[_FIRST_WORD // 4] = word
        return self.tensor

    def counted(self, step: int) -> Tensor:
        return self.with_word(self.word & ~_FREE_BITS | (self.word + step) & _FREE_BITS)


class _Thread(threading.local):
    writes = 0


_thread = _Thread()
_writes = 0  # of all threads
_unmarked = b"", 0  # the round that was last marked, and the first word that it had before


@functools.cache
def _prove_free_bits() -> None:
    """A seeded Twister's first word is its seed. Its state must be found to keep a count there."""
    generator = torch.Generator().manual_seed(_FAR)
    state = _State(generator.get_state())
    later = _State(generator.set_state(state.counted(1)).get_state())
    if (state.word, later.word) != (_FAR, _FAR + 1):
        raise unsupported("another library's checkpoint", "the generator's state has another form")


def peek() -> bytes:
    return _State(torch.default_generator.get_state()).ticket


def _advance(step: int) -> _State:
    global _unmarked, _writes
    _prove_free_bits()
    _writes += 1
    _thread.writes += 1
    state = _State(torch.default_generator.get_state())
    if state.round != _unmarked[0]:
        _unmarked = state.round, state.word
    torch.default_generator.set_state(state.counted(step))
    return state


def take() -> bytes:
    """The present ticket. The next one differs from it."""
    return _advance(1).ticket


def taken_by_other_threads() -> int:
    return _writes - _thread.writes


def _put(round: bytes, word: int) -> None:
    state = _State(torch.default_generator.get_state())
    if state.round == round and state.word != word:
        torch.default_generator.set_state(state.with_word(word))


def erase() -> None:
    """Gives the generator the very bytes that it would have had with no tickets."""
    _put(*_unmarked)


@contextlib.contextmanager
def unlike_any() -> Iterator[None]:
    """Inside, no earlier ticket comes up again unless the generator is restored or seeded."""
    state = _advance(_FAR)
    try:
        yield
    finally:
        _put(state.round, state.word)


def without_ticket(state: Tensor) -> bytes:
    """The bytes of a CPU generator's state, in a form that no ticket changes."""
    found = bytearray(private.bytes_of(state))
    found[_FIRST_WORD : _FIRST_WORD + 3] = bytes(3)
    found[_FIRST_WORD + 3] &= 0x80
    return bytes(found)
