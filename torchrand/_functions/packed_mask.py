"""A dropout's mask as packed bits, which take a thirty-second of a float32 tensor's memory."""

import math

import torch
from torch import Tensor

from .._arguments.shapes import Sizes
from .._kernels.native import Sampler
from .._operators.launch import Key, launch
from .._operators.library import define_opaque
from .._record.listening import list_operator, listed_as

BITS = 32  # as in csrc/core/work.h
_SAMPLER = Sampler("packed_bernoulli", [torch.int32])


def _allocate(key: Key, p: float, size: Sizes, device: torch.device, *_: object) -> Tensor:
    words = (size[-1] + BITS - 1) // BITS
    return torch.empty((*size[:-1], words), dtype=torch.int32, device=device)


def draw_packed_mask(
    words: Tensor, key: Key, p: float, whole: Sizes, start: Sizes, reach: float = math.inf
) -> None:
    """Fills `words` with bernoulli(p), whose element i of a row is bit i % 32 of word i // 32.

    The bits past a row's end mean nothing. A word that starts more than `reach` elements to the
    right of the diagonal is not written.
    """
    launch(_SAMPLER, words, key, (p, reach), None, whole, start)


def _kernel(
    key: Tensor, p: float, size: Sizes, device: torch.device, whole: Sizes, start: Sizes
) -> Tensor:
    words = _allocate(key, p, size, device)
    draw_packed_mask(words, key, p, whole, start)
    with listed_as(shape=size, dtype=torch.bool):
        list_operator("dropout", words, key, size, None, whole, start)
    return words


packed_mask = define_opaque(
    "_packed_mask(Tensor key, float p, SymInt[] size, Device device, SymInt[] window_shape, "
    "SymInt[] window_start) -> Tensor",
    _kernel,
    _allocate,
)
