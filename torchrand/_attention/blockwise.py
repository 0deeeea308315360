"""Attention that a GPU cannot fuse, a block of the weights at a time, by torch's products.

A block holds whole rows, so backward finds them again with a plain softmax, and needs nothing from
forward. Only very long rows are cut, and then a pass over the pieces first finds their sums.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._functions.dropout import DROPOUT
from .._operators.launch import launch
from .operands import factors_of
from .problem import Index, Problem, additive, part_of

_SCORES = 2**25  # at a time, which is enough work to hide the launches
_LEAST_ROWS = 128  # of a matrix product, below which it is slow
_MOST_KEYS = 2**14  # in a block, whose least rows then take 8 MiB as float32


class _Blocks:
    """The blocks of one pass, and the working memory that they share."""

    def __init__(self, problem: Problem, buffers: int) -> None:
        self.problem, self.dtype = problem, problem.precision
        q, heads = problem.q, problem.heads_in_group
        keys = self.keys = min(problem.k.shape[-2], max(_SCORES // _LEAST_ROWS, _MOST_KEYS))
        rows = max(_SCORES // keys, _LEAST_ROWS)
        if problem.is_causal:  # a block sees as far as its last row does
            rows = min(rows, max(q.shape[-2] // 8, _LEAST_ROWS))
        self.rows = min(-(-rows // heads), q.shape[-2])
        groups = max(_SCORES // (heads * self.rows * keys), 1)
        self.groups = min(groups, problem.k.shape[:-2].numel())
        self.memory = q.new_empty(buffers, self.groups * heads * self.rows * keys, dtype=self.dtype)
        if problem.is_causal:
            self.future = self.memory.new_full((self.rows, self.rows), -torch.inf).triu_(1)
        self.constants = DROPOUT.constants(problem.p)
        self.q_scale, self.k_scale = factors_of(problem.scale)
        self.loaded: tuple[Index, Tensor, Tensor] | None = None

    def bands(self, slab: Index, groups: Index) -> Iterator[_Band]:
        """A slab's bands, of which the first sees the most keys."""
        length = self.problem.q.shape[-2]
        for first in reversed(range(0, length, self.rows)):
            yield _Band(self, (*slab, slice(first, min(first + self.rows, length))), groups)

    def matrices(self, x: Tensor, groups: int = -1, factor: float | None = None) -> Tensor:
        """A matrix for each group, in which the rows of its heads follow each other."""
        rows, x = x.shape[-2] if groups == -1 else -1, x.to(self.dtype)
        x = x if factor is None else torch.mul(x, factor, out=x.new_empty(x.shape))
        return x.reshape(groups, rows, x.shape[-1])

    def keys_and_values(self, groups: Index, seen: slice) -> tuple[Tensor, Tensor]:
        """The scaled keys and the values, as matrices. The next band mostly needs the same."""
        piece = *groups, slice(seen.start, seen.start + self.keys)
        if self.loaded is None or self.loaded[0] != piece:
            k, v = self.problem.k[piece], self.problem.v[piece]
            self.loaded = piece, self.matrices(k, factor=self.k_scale), self.matrices(v)
        _, k, v = self.loaded
        count = seen.stop - seen.start
        return (k, v) if count == k.shape[1] else (k[:, :count], v[:, :count])

    def buffer(self, number: int, block: Index) -> Tensor:
        shape = torch.Size([own.stop - own.start for own in block])
        return self.memory[number, : shape.numel()].view(shape)


class _Band:
    """Some rows of the weights, with a block for each piece of the keys that they see."""

    def __init__(self, blocks: _Blocks, rows: Index, groups: Index) -> None:
        self.blocks, self.rows, self.groups, problem = blocks, rows, groups, blocks.problem
        self.count = torch.Size([own.stop - own.start for own in groups]).numel()
        self.q = blocks.matrices(problem.q[rows], self.count, blocks.q_scale)
        keys = problem.k.shape[-2]
        seen = min(rows[-1].stop, keys) if problem.is_causal else keys
        self.pieces = [slice(at, min(at + blocks.keys, seen)) for at in range(0, seen, blocks.keys)]
        self.norm = self._find_norm() if len(self.pieces) > 1 else None

    def _scores(self, seen: slice, k: Tensor) -> Tensor:
        blocks, problem, block = self.blocks, self.blocks.problem, (*self.rows, seen)
        scores = blocks.buffer(0, block)
        torch.bmm(self.q, k.mT, out=scores.view(self.count, -1, k.shape[1]))
        ahead = self.rows[-1].start - seen.start  # the column of the first row's own key
        if problem.is_causal and ahead < k.shape[1]:
            diagonal = scores[..., max(ahead, 0) :]
            future = blocks.future[: diagonal.shape[-2], max(-ahead, 0) :]
            diagonal += future[:, : diagonal.shape[-1]]
        if problem.mask is not None:
            scores += additive(part_of(problem.mask, block), blocks.dtype)
        return scores

    def _find_norm(self) -> tuple[Tensor, Tensor]:
        """Each row's highest score, and its sum of exponentials below that."""
        tops, sums, least = [], [], torch.finfo(self.blocks.dtype).min
        for seen in self.pieces:
            scores = self._scores(seen, self.blocks.keys_and_values(self.groups, seen)[0])
            tops.append(scores.amax(-1, keepdim=True).clamp_(min=least))
            sums.append(scores.sub_(tops[-1]).exp_().sum(-1, keepdim=True))
        each = torch.stack(tops)
        top = each.amax(0)
        # Only a row that sees no key has a sum below 1, and its weights are then all 0.
        return top, (torch.stack(sums) * (each - top).exp()).sum(0).clamp_(min=1)

    def _softmax(self, scores: Tensor, weights: Tensor) -> None:
        if self.norm is not None:
            torch.sub(scores, self.norm[0], out=weights).exp_().div_(self.norm[1])
            return
        torch.softmax(scores, -1, out=weights)
        # A row that sees no key has come out as NaN.
        weights.masked_fill_(scores.amax(-1, keepdim=True).isneginf(), 0)

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
        """Each piece, with its keys, its values, and its weights before and after dropout.

        All are matrices. The next piece overwrites the weights.
        """
        blocks = self.blocks
        for seen in self.pieces:
            block, (k, v) = (*self.rows, seen), blocks.keys_and_values(self.groups, seen)
            scores, weights = self._scores(seen, k), blocks.buffer(1, block)
            self._softmax(scores, weights)
            key, whole, start = blocks.problem.source_of(block)
            launch(DROPOUT.sampler, scores, key, (weights, *blocks.constants), None, whole, start)
            shape = self.count, -1, k.shape[1]
            yield seen, k, v, weights.view(shape), scores.view(shape)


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
        for band in blocks.bands(slab, groups):
            result = out[band.rows]
            total = result if band.norm is None else result.to(blocks.dtype)
            for seen, _, v, _, kept in band:
                _product(total, kept, v, adds=seen.start > 0)
            if total is not result:
                result.copy_(total)


def backward(
    problem: Problem, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, dmask: Tensor | None
) -> None:
    """Writes the first three gradients, and adds to the mask's."""
    blocks = _Blocks(problem, 3)
    for slab, groups in problem.slabs(blocks.groups):
        k_sum, v_sum = (x[groups].to(blocks.dtype) for x in (dk, dv))
        for i, band in enumerate(blocks.bands(slab, groups)):
            if i == 0 and (end := band.pieces[-1].stop) < dk.shape[-2]:
                k_sum[..., end:, :] = v_sum[..., end:, :] = 0
            g, result = blocks.matrices(grad[band.rows], band.count), dq[band.rows]
            q_sum, row_sum = result, None
            if band.norm is not None:  # each piece needs the sum of `ds` over the whole row
                q_sum = result.to(blocks.dtype)
                row_sum = (sum(kept @ v for _, _, v, _, kept in band) * g).sum(-1, keepdim=True)
            for seen, k, v, weights, kept in band:
                _product(v_sum[..., seen, :], kept.mT, g, adds=i > 0)
                grad_scores = blocks.buffer(2, (*band.rows, seen))
                ds = torch.bmm(g, v.mT, out=grad_scores.view(kept.shape)).mul_(kept)
                total = ds.sum(-1, keepdim=True) if row_sum is None else row_sum
                ds.addcmul_(weights, total, value=-1)
                _product(q_sum, ds, k, blocks.q_scale, seen.start > 0)
                _product(k_sum[..., seen, :], ds.mT, band.q, blocks.k_scale, i > 0)
                if dmask is not None:
                    part = part_of(dmask, (*band.rows, seen))
                    part += grad_scores.sum_to_size(part.shape)
            if q_sum is not result:
                result.copy_(q_sum)
        if dk.dtype is not blocks.dtype:
            dk[groups], dv[groups] = k_sum, v_sum
