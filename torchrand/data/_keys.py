"""The keys of a run, which docs/stream.md defines."""

import torch
from torch import Tensor

from .._kernels.native import entry

ORDER, ITEMS, COLLATION, STEPS = range(4)  # what a key is for


def run_key(seed: int, purpose: int, number: int) -> Tensor:
    """The key of an epoch, for the first two purposes, or else of a step."""
    derived = entry.fold_in(seed % 2**64, (4 * number + purpose) % 2**64)
    return torch.tensor(derived, device="cpu")
