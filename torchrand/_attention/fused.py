"""Launches the Triton kernels, for half precision on a GPU.

Each pass first draws its mask as packed bits, as many as a fixed amount of memory holds: those of
several heads, or else of a band of one group's queries or keys.
"""

import functools
import importlib
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments.warning import warn_once
from .._functions.dropout import DROPOUT
from .._functions.packed_mask import BITS, draw_packed_mask
from .._torch import compiler
from .._types import Function
from .problem import Index, Problem, part_of

STATISTICS = 2  # for each query: its highest score, and the logarithm of its weights' sum
_WIDEST = 128  # of a head
_BITS_AT_ONCE = 2**30  # which is 128 MiB
_BAND = 128  # queries or keys, of which every tile's side is a factor


class Tiling(NamedTuple):
    """The queries and keys of a tile, and Triton's settings."""

    rows: int
    keys: int
    warps: int
    stages: int


# For heads of up to 64, and for wider ones. Each fits the 99 KiB of shared memory that every GPU
# from sm_80 on has, as tools/triton_check.py shows.
TILINGS = {
    "forward": (Tiling(64, 64, 4, 3), Tiling(128, 32, 8, 2)),
    "by_queries": (Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)),
    "by_keys": (Tiling(32, 64, 4, 3), Tiling(16, 128, 8, 2)),
}


def covers(problem: Problem) -> bool:
    """Whether the kernels are written for such operands. It is known without their values."""
    q, v = problem.q, problem.v
    is_half = q.dtype in (torch.float16, torch.bfloat16)
    return is_half and compiler.is_gpu(q.device) and max(q.shape[-1], v.shape[-1]) <= _WIDEST


@functools.cache
def can_launch(device: torch.device) -> bool:
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return has_tensor_cores and _triton_works()


def _triton_works() -> bool:
    """Triton compiles its launchers as C, for which a slim image has no compiler or headers."""
    try:
        if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
            raise RuntimeError("there is no C compiler")
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # the compiler's and Triton's own have no common type
        reason = f"Triton cannot run ({error}). Install Triton, gcc and Python's headers"
        warn_once("Triton", f"torchrand: attention takes a slower path, since {reason}", False)
        return False
    return True


def runs(problem: Problem) -> bool:
    """Whether they serve a problem that they cover. A key for each weight is too many."""
    has_rows = isinstance(problem.key, tuple) or problem.key.dim() <= problem.q.dim()
    return has_rows and can_launch(problem.q.device)


Strided = tuple[Tensor, tuple[int, ...]]
Band = tuple[Tensor, int, int, int, int]  # as triton_kernels.py describes its `bits`


def _strided(x: Tensor) -> Strided:
    """A tensor as the kernels take it, with one batch dimension. A dense one is not copied."""
    x = x if x.dim() == 4 else x.reshape(-1, *x.shape[-3:])
    return x, x.stride()


class _Slab:
    """The groups of heads that the kernels serve together."""

    def __init__(self, problem: Problem, heads: Index, groups: Index, is_whole: bool) -> None:
        self.problem, self.heads, self.groups, self.is_whole = problem, heads, groups, is_whole
        q, k, v = self.of_heads(problem.q), self.of_groups(problem.k), self.of_groups(problem.v)
        (length, width), (keys, value_width) = q.shape[-2:], v.shape[-2:]
        self.leading, self.length, self.keys = q.shape[:-2], length, keys
        mask = None
        if problem.mask is not None:
            own = part_of(problem.mask, heads)
            own = own.expand(*q.shape[:-3], *own.shape[-3:]).reshape(-1, *own.shape[-3:])
            mask = _strided(own.expand(-1, *q.shape[-3:-1], keys))
        self.operands = _strided(q), _strided(k), _strided(v), mask
        self.sizes = q.shape[-3], problem.heads_in_group, length, keys
        self.numbers = problem.scale, DROPOUT.constants(problem.p)[1]
        self.constants = {
            "WIDTH": width,
            "VALUE_WIDTH": value_width,
            "CAUSAL": problem.is_causal,
            "ADDITIVE": problem.mask is not None and problem.mask.dtype is not torch.bool,
            "PADDING": problem.mask is not None and problem.mask.shape[-2] == 1,
        }
        self.is_wide = max(width, value_width) > 64
        self.drawn: tuple[slice, slice, Band] | None = None

    def of_heads(self, x: Tensor) -> Tensor:
        return x if self.is_whole else x[self.heads]

    def of_groups(self, x: Tensor) -> Tensor:
        return x if self.is_whole else x[self.groups]

    def _cuts(self, size: int, other: int) -> list[slice]:
        """Bands along an axis of this size, whose bits fit if those of _BAND lines do."""
        step = _BITS_AT_ONCE // (self.leading.numel() * -(-other // BITS) * BITS)
        step = size if step >= size else max(step // _BAND, 1) * _BAND
        return [slice(at, min(at + step, size)) for at in range(0, size, step)]

    def _bits(self, rows: slice, keys: slice) -> Band:
        """Draws a band's mask, but no word that is wholly in a causal mask's future."""
        if self.drawn is None or self.drawn[:2] != (rows, keys):
            self.drawn, problem = None, self.problem  # which frees the last band first
            height, width = rows.stop - rows.start, -((keys.start - keys.stop) // BITS)
            words = problem.q.new_empty((*self.leading, width, height), dtype=torch.int32)
            key, whole, start = problem.source_of((*self.heads, rows, keys))
            reach = rows.start - keys.start if problem.is_causal else math.inf
            draw_packed_mask(words.mT, key, problem.p, whole, start, reach)
            self.drawn = rows, keys, (words, rows.start, keys.start // BITS, height, width)
        return self.drawn[2]

    def launch(self, name: str, *tensors: Tensor | Strided) -> None:
        tiling, length, keys = TILINGS[name][self.is_wide], self.length, self.keys
        has_unseen_keys = self.problem.is_causal and keys > length
        is_by_keys, count = name == "by_keys", self.leading.numel()
        for cut in self._cuts(keys, length) if is_by_keys else self._cuts(length, keys):
            band = (slice(0, length), cut) if is_by_keys else (cut, slice(0, keys))
            tiles = -((cut.start - cut.stop) // (tiling.keys if is_by_keys else tiling.rows))
            kernel(name)[(tiles * (count // self.sizes[1] if is_by_keys else count),)](
                *self.operands,
                self._bits(*band),
                *tensors,
                *self.sizes,
                *self.numbers,
                **self.constants,
                ROWS=tiling.rows,
                KEYS=tiling.keys,
                RAGGED=bool(length % tiling.rows or keys % tiling.keys or has_unseen_keys),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )


@functools.cache
def kernel(name: str) -> Mapping[tuple[int], Function]:
    """Triton is imported only now, since a build of torch for the CPU does not have it."""
    return getattr(importlib.import_module(".triton_kernels", __package__), name)


def _slabs(problem: Problem) -> Iterator[_Slab]:
    words = -(-problem.k.shape[-2] // BITS)
    bits_of_group = problem.heads_in_group * problem.q.shape[-2] * words * BITS
    most = _BITS_AT_ONCE // bits_of_group
    with torch.cuda.device_of(problem.q):
        for heads, groups in problem.slabs(most):
            slab = _Slab(problem, heads, groups, most >= problem.k.shape[:-2].numel())
            yield slab
            slab.drawn = None


def forward(problem: Problem, out: Tensor, statistics: Tensor) -> None:
    for slab in _slabs(problem):
        slab.launch("forward", _strided(slab.of_heads(out)), slab.of_heads(statistics))


def backward(
    problem: Problem,
    grad: Tensor,
    out: Tensor,
    statistics: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    for slab in _slabs(problem):
        own = slab.of_heads(statistics).contiguous()
        by_heads = [_strided(slab.of_heads(x)) for x in (grad, out, dq)]
        shared = by_heads[0], own, own.new_empty(own.shape[:-1])
        slab.launch("by_queries", *shared, *by_heads[1:])
        slab.launch("by_keys", *shared, *[_strided(slab.of_groups(x)) for x in (dk, dv)])
