"""The keys of a run, which docs/stream.md defines."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels.native import entry

ORDER, ITEMS, COLLATION, STEPS = range(4)  # what a key is for


def run_key(seed: int, purpose: int, number: int) -> Tensor:
    """The key of an epoch, for the first two purposes, or else of a step."""
    return entry.fold_into_seed(seed % 2**64, (4 * number + purpose) % 2**64)


def as_id_tensor(ids: Sequence[int]) -> Tensor:
    """torch.tensor takes three times as long to read a short list."""
    if type(ids) is not list or not ids or torch.compiler.is_dynamo_compiling():
        return torch.tensor(ids, dtype=torch.int64, device="cpu")
    return torch.frombuffer(array.array("q", ids), dtype=torch.int64)
