"""Launches the Triton kernels, for half precision on a GPU.

Each pass first draws its mask as packed bits, for as many heads as a fixed amount of memory holds.
"""

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._functions.dropout import DROPOUT
from .._functions.packed_mask import draw_packed_mask
from .._torch import compiler
from .._types import Function
from .problem import Index, Problem, part_of

STATISTICS = 2  # for each query: its highest score, and the logarithm of its weights' sum
_WIDEST = 128  # of a head
_BITS_AT_ONCE = 2**30  # which is 128 MiB
_MOST_BITS = 2**33  # for one group of heads


class Tiling(NamedTuple):
    """The queries and keys of a tile, and Triton's settings."""

    rows: int
    keys: int
    warps: int
    stages: int


# For heads of up to 64, and for wider ones. Each fits the 99 KiB of shared memory that every GPU
# from sm_80 on has, as tools/triton_check.py shows.
TILINGS = {
    "forward": (Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 2)),
    "by_queries": (Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)),
    "by_keys": (Tiling(32, 64, 4, 3), Tiling(16, 128, 8, 2)),
}


def covers(problem: Problem) -> bool:
    """Whether the kernels are written for such operands. It is known without their values."""
    q, v = problem.q, problem.v
    is_half = q.dtype in (torch.float16, torch.bfloat16)
    return compiler.is_gpu(q.device) and is_half and max(q.shape[-1], v.shape[-1]) <= _WIDEST


@functools.cache
def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def runs(problem: Problem) -> bool:
    has_rows = isinstance(problem.key, Tensor) and problem.key.dim() <= problem.q.dim()
    fits = _bits_of_group(problem) <= _MOST_BITS
    return covers(problem) and has_rows and fits and _has_tensor_cores(problem.q.device)


def _bits_of_group(problem: Problem) -> int:
    return problem.heads_in_group * problem.q.shape[-2] * problem.k.shape[-2]


def _strided(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """A tensor as the kernels take it, with one batch dimension. A dense one is not copied."""
    x = x.reshape(-1, *x.shape[-3:])
    return x, x.stride()


class _Slab:
    """The groups of heads that one launch of each kernel serves."""

    def __init__(self, problem: Problem, heads: Index, groups: Index) -> None:
        self.heads, self.groups = heads, groups
        q, k, v = problem.q[heads], problem.k[groups], problem.v[groups]
        (length, width), (keys, value_width) = q.shape[-2:], v.shape[-2:]
        block, shape = (*heads, slice(0, length), slice(0, keys)), (*q.shape[:-1], keys)
        key, *window = problem.source_of(block)
        bits = draw_packed_mask(key, problem.p, shape, q.device, *window)

        mask = None
        if problem.mask is not None:
            own = part_of(problem.mask, block)
            own = own.expand(*shape[:-3], *own.shape[-3:]).reshape(-1, *own.shape[-3:])
            mask = _strided(own.expand(-1, *shape[-3:]))
        self.operands = _strided(q), _strided(k), _strided(v), mask, bits
        self.sizes = q.shape[-3], problem.heads_in_group, length, keys
        self.numbers = problem.scale, DROPOUT.constants(problem.p)[1]
        self.constants = {
            "WIDTH": width,
            "VALUE_WIDTH": value_width,
            "CAUSAL": problem.is_causal,
            "ADDITIVE": problem.mask is not None and problem.mask.dtype is not torch.bool,
            "PADDING": problem.mask is not None and problem.mask.shape[-2] == 1,
        }
        self.has_unseen_keys = problem.is_causal and keys > length
        self.counts = q.shape[:-2].numel(), k.shape[:-2].numel()
        self.tilings = {name: both[max(width, value_width) > 64] for name, both in TILINGS.items()}

    def launch(self, name: str, *tensors: object) -> None:
        tiling, (length, keys) = self.tilings[name], self.sizes[2:]
        if name == "by_keys":
            programs = self.counts[1] * -(-keys // tiling.keys)
        else:
            programs = self.counts[0] * -(-length // tiling.rows)
        kernel(name)[(programs,)](
            *self.operands,
            *tensors,
            *self.sizes,
            *self.numbers,
            **self.constants,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            RAGGED=bool(length % tiling.rows or keys % tiling.keys or self.has_unseen_keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def kernel(name: str) -> Mapping[tuple[int], Function]:
    """Triton is imported only now, since a build of torch for the CPU does not have it."""
    return getattr(importlib.import_module(".triton_kernels", __package__), name)


def _slabs(problem: Problem) -> Iterator[_Slab]:
    with torch.cuda.device_of(problem.q):
        for heads, groups in problem.slabs(_BITS_AT_ONCE // _bits_of_group(problem)):
            yield _Slab(problem, heads, groups)


def forward(problem: Problem, out: Tensor, statistics: Tensor) -> None:
    for slab in _slabs(problem):
        slab.launch("forward", _strided(out[slab.heads]), statistics[slab.heads])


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
        heads, groups, own = slab.heads, slab.groups, statistics[slab.heads].contiguous()
        shared = _strided(grad[heads]), own, own.new_empty(own.shape[:-1])
        slab.launch("by_queries", *shared, _strided(out[heads]), _strided(dq[heads]))
        slab.launch("by_keys", *shared, _strided(dk[groups]), _strided(dv[groups]))
