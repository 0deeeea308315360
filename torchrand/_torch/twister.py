"""The form of the state of torch's CPU generator, which is a Mersenne Twister."""

import ctypes
import functools

import torch
from torch import Tensor

from .lookup import unsupported

WORDS = 624
# A state is read as int64s. It has the seed, two that hold the position, and then the words.
FIRST_WORD = 3


@functools.cache
def _seeded_state() -> Tensor:
    """A seeded Twister's first word is its seed, which shows that the form is as expected."""
    state = torch.Generator().manual_seed(12345).get_state().view(torch.int64)
    if len(state) < FIRST_WORD + WORDS or state[[0, FIRST_WORD]].tolist() != [12345, 12345]:
        raise unsupported("torchrand.data", "the generator's state has another form")
    return state


class State:
    """One state, which is written again for each seeding."""

    def __init__(self) -> None:
        self.tensor = _seeded_state().clone().view(torch.uint8)
        self.seed = ctypes.c_uint64.from_address(self.tensor.data_ptr())
        self.words = self.tensor.data_ptr() + 8 * FIRST_WORD

    def seed_default_generator(self, seed: int, words: int) -> None:
        """Acts as `manual_seed`, but takes the words from the int64s at this address."""
        self.seed.value = seed
        ctypes.memmove(self.words, words, 8 * WORDS)
        torch.default_generator.set_state(self.tensor)
