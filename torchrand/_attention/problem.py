"""One call of attention as its kernels see it, and the blocks in which they take it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._operators.launch import Key
from .operands import scale_of

Index = tuple[slice, ...]


class Problem(NamedTuple):
    """The operators' arguments.

    `q` is (*batch, heads, L, E), `k` is (*batch, groups, S, E) and `v` is (*batch, groups, S, Ev),
    where the groups divide the heads. `mask` has as many dimensions, and broadcasts to the weights'
    (*batch, heads, L, S). The weights are the block at `start` of a draw of the shape `whole`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    key: Key
    p: float
    is_causal: bool
    given_scale: float | None  # torch.compile would specialise on a default that was worked out
    whole: Sequence[int]
    start: Sequence[int]

    @property
    def scale(self) -> float:
        return scale_of(self.q, self.given_scale)

    @property
    def heads_in_group(self) -> int:
        return self.q.shape[-3] // self.k.shape[-3]

    @property
    def precision(self) -> torch.dtype:
        """As in torch, half precision is computed in float32."""
        return torch.promote_types(self.q.dtype, torch.float32)

    def slabs(self, most: int) -> Iterator[tuple[Index, Index]]:
        """Up to `most` groups at a time, but at least one: their index in `q`, and in `k`."""
        pieces = []
        for size in reversed(self.k.shape[:-2]):
            step = max(min(most, size), 1)
            pieces.append([slice(at, min(at + step, size)) for at in range(0, size, step)])
            most //= size
        heads = self.heads_in_group
        for *batch, groups in itertools.product(*reversed(pieces)):
            yield (*batch, slice(groups.start * heads, groups.stop * heads)), (*batch, groups)

    def source_of(self, block: Index) -> tuple[Key, Sequence[int], list[int]]:
        """The key, window_shape and window_start of a block of the weights."""
        key = self.key
        if isinstance(key, Tensor) and key.dim() > 1:
            key = key[block[: key.dim() - 1]]
        return key, self.whole, [at + own.start for at, own in zip(self.start, block, strict=True)]


def part_of(mask: Tensor, block: Index) -> Tensor:
    """What a block of the weights needs of a tensor that broadcasts to them."""
    return mask[tuple(own if mask.shape[i] > 1 else slice(None) for i, own in enumerate(block))]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as what is added to the scores."""
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask).to(dtype)
