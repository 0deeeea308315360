"""Attention on any device, a block of queries at a time, with torch's matrix products.

A block holds whole rows of the weights, so backward finds them again with a plain softmax, and
needs nothing from forward.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._functions.dropout import DROPOUT
from .._operators.launch import launch
from .problem import Index, Problem, additive, part_of

_CPU_SCORES = 2**18  # for each thread at a time, which its cache can hold
_GPU_SCORES = 2**25  # at a time, which is enough work to hide the launches
_LEAST_ROWS = 128  # of a matrix product, below which it is slow


class _Blocks:
    """The blocks of one pass, and the working memory that they share."""

    def __init__(self, problem: Problem, buffers: int) -> None:
        self.problem, self.dtype = problem, problem.precision
        q, heads, keys = problem.q, problem.heads_in_group, problem.k.shape[-2]
        scores = _CPU_SCORES if q.is_cpu else _GPU_SCORES
        rows = max(scores // keys, _LEAST_ROWS)
        if problem.is_causal:  # a block sees as far as its last row does
            rows = min(rows, max(q.shape[-2] // 8, _LEAST_ROWS))
        self.rows = min(-(-rows // heads), q.shape[-2])
        threads = torch.get_num_threads() if q.is_cpu else 1
        groups = max(scores // (heads * self.rows * keys), 1) * threads
        self.groups = min(groups, problem.k.shape[:-2].numel())
        self.memory = q.new_empty(buffers, self.groups * heads * self.rows * keys, dtype=self.dtype)
        if problem.is_causal:
            self.future = self.memory.new_full((self.rows, self.rows), -torch.inf).triu_(1)
        self.constants = DROPOUT.constants(problem.p)

    def of(self, slab: Index) -> Iterator[Index]:
        """A slab's blocks, of which the first sees the most keys."""
        length, keys = self.problem.q.shape[-2], self.problem.k.shape[-2]
        for first in reversed(range(0, length, self.rows)):
            last = min(first + self.rows, length)
            seen = min(last, keys) if self.problem.is_causal else keys
            yield *slab, slice(first, last), slice(0, seen)

    def matrices(self, x: Tensor, groups: int = -1) -> Tensor:
        """A matrix for each group, in which the rows of its heads follow each other."""
        rows = x.shape[-2] if groups == -1 else -1
        return x.to(self.dtype).reshape(groups, rows, x.shape[-1])

    def buffer(self, number: int, block: Index) -> Tensor:
        shape = torch.Size([own.stop - own.start for own in block])
        return self.memory[number, : shape.numel()].view(shape)

    def weights(self, block: Index, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weights before and after dropout, as matrices, and which rows see no key.

        Those rows' weights are finite but mean nothing.
        """
        problem, scores, weights = self.problem, self.buffer(0, block), self.buffer(1, block)
        shape, unseeing = (len(q), q.shape[1], k.shape[1]), None
        scores.view(shape).baddbmm_(q, k.mT, beta=0, alpha=problem.scale)
        if problem.is_causal:
            diagonal = scores[..., block[-2].start :]
            diagonal += self.future[: diagonal.shape[-2], : diagonal.shape[-1]]
        if problem.mask is not None:
            scores += additive(part_of(problem.mask, block), self.dtype)
            unseeing = scores.view(shape).amax(-1, keepdim=True).isneginf()
            scores.view(shape)[..., :1].masked_fill_(unseeing, 0)
        torch.softmax(scores, -1, out=weights)
        key, whole, start = problem.source_of(block)
        launch(DROPOUT.sampler, scores, key, (weights, *self.constants), None, whole, start)
        return weights.view(shape), scores.view(shape), unseeing


def _product(target: Tensor, a: Tensor, b: Tensor, alpha: float = 1, adds: bool = False) -> None:
    """Writes or adds alpha * a @ b, whose matrices are the target's in order."""
    shape = len(a), a.shape[1], b.shape[2]
    if target.dtype is a.dtype and target.is_contiguous():
        target.view(shape).baddbmm_(a, b, beta=adds, alpha=alpha)
    else:
        result = a.new_empty(shape).baddbmm_(a, b, beta=0, alpha=alpha).view(target.shape)
        (target.add_ if adds else target.copy_)(result)


def forward(problem: Problem, out: Tensor) -> None:
    blocks = _Blocks(problem, 2)
    for slab, groups in problem.slabs(blocks.groups):
        k, v = blocks.matrices(problem.k[groups]), blocks.matrices(problem.v[groups])
        for block in blocks.of(slab):
            rows, seen = block[:-1], block[-1]
            q, result = blocks.matrices(problem.q[rows], len(k)), out[rows]
            _, kept, unseeing = blocks.weights(block, q, k[:, seen])
            _product(result, kept, v[:, seen])
            if unseeing is not None:
                result.masked_fill_(unseeing.view(*result.shape[:-1], 1), 0)


def backward(
    problem: Problem, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, dmask: Tensor | None
) -> None:
    """Writes the first three gradients, and adds to the mask's."""
    blocks, scale = _Blocks(problem, 3), problem.scale
    for slab, groups in problem.slabs(blocks.groups):
        k, v = blocks.matrices(problem.k[groups]), blocks.matrices(problem.v[groups])
        k_sum, v_sum = (x[groups].to(blocks.dtype) for x in (dk, dv))
        for i, block in enumerate(blocks.of(slab)):
            rows, seen = block[:-1], block[-1]
            if i == 0 and seen.stop < k.shape[1]:
                k_sum[..., seen.stop :, :] = v_sum[..., seen.stop :, :] = 0
            q, g = blocks.matrices(problem.q[rows], len(k)), blocks.matrices(grad[rows], len(k))
            weights, kept, unseeing = blocks.weights(block, q, k[:, seen])
            g = g if unseeing is None else g.masked_fill(unseeing, 0)
            _product(v_sum[..., seen, :], kept.mT, g, adds=i > 0)

            by_scores = blocks.buffer(2, block)
            ds = torch.bmm(g, v[:, seen].mT, out=by_scores.view(kept.shape)).mul_(kept)
            ds.addcmul_(weights, ds.sum(-1, keepdim=True), value=-1)
            _product(dq[rows], ds, k[:, seen], scale)
            _product(k_sum[..., seen, :], ds.mT, q, scale, i > 0)
            if dmask is not None:
                part = part_of(dmask, block)
                part += by_scores.sum_to_size(part.shape)
        if dk.dtype is not blocks.dtype:
            dk[groups], dv[groups] = k_sum, v_sum
