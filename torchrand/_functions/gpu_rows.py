"""Choices, permutations and softmax on a GPU, where torch sorts and sums what the samplers draw.

On the CPU, csrc/ops does the same inside the entry. These run there too, to be tested against it.
No reduction here depends on its order, and nothing waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._arguments.dtypes import REAL
from .._kernels.native import Sampler
from .._operators.launch import Key, launch
from .._torch import private
from .integers import RANDINT

LOGITS, WEIGHTS, WITHOUT_REPLACEMENT = range(3)  # the modes of a choice
BAD_ROW = "torchrand: a row has NaN, infinite, negative or too few weights, or a bad temperature"

_PIECE = 2**24  # weights at a time, which take 128 MiB as float64 and as much again as int64
_WARP = 32
LONGEST_SORTED = 256  # as in csrc/ops/permutation.h
_LOGIT_ARGMAX, _WEIGHT_ARGMAX, _WEIGHT_SCORE = (
    Sampler(name, [torch.float64], REAL)
    for name in ("logit_argmax", "weight_argmax", "weight_score")
)
_EXP = Sampler("exp", [torch.float64], [torch.float64])
_PERMUTATION = Sampler("permutation", REAL, [torch.int64])


def choose(out: Tensor, input: Tensor, key: Key, temperature: Tensor, mode: int) -> None:
    """Fills `out`, of shape (*rows, samples), with classes of the input's (*rows, classes)."""
    if out.shape[-1] == 1:
        out.copy_(_gumbel_max(input, key, temperature, mode))
    elif mode == WITHOUT_REPLACEMENT:
        out.copy_(_gumbel_top_k(input, key, out.shape[-1]))
    else:
        _with_replacement(out, input, key, temperature, mode)


def permute(out: Tensor, key: Key, n: int) -> None:
    """Fills each row of `out` with the start of a permutation of n."""
    if n <= LONGEST_SORTED:
        ranks = out.new_empty((*out.shape[:-1], n), dtype=torch.int64)
        launch(RANDINT.sampler, ranks, key, (-(2**63), -(2**63)))  # all of int64
        out.copy_(ranks.argsort(stable=True)[..., : out.shape[-1]])
    else:
        encipher(out, key, torch.arange(out.shape[-1], device=out.device).expand(out.shape), n)


def encipher(out: Tensor, key: Key, index: Tensor, n: int) -> None:
    """Fills `out` with the values at `index` of each row's permutation, for n past the sorted."""
    one_position = [*out.shape[:-1], 1]
    launch(_PERMUTATION, out, key, (index, float(n)), one_position)


def softmax(out: Tensor, input: Tensor, tau: float) -> None:
    """Fills `out` with softmax(input / tau), over the last dimension of a float64 tensor."""
    # By a tensor on the device: on CUDA torch would multiply by a number's reciprocal.
    shares = _exp_((input - input.amax(-1, keepdim=True)).div_(input.new_full((), tau)))
    shares *= _integer_scale(input.shape[-1])
    total = shares.round().long().sum(-1, keepdim=True)
    out.copy_(shares.div_(total).to(torch.promote_types(out.dtype, torch.float32)))


def _integer_scale(count: int) -> float:
    """The largest power of two by which `count` numbers up to 1 can be scaled and summed in int64.

    A sum of integers does not depend on its order.
    """
    return 2.0 ** (62 - (count - 1).bit_length())


def _exp_(x: Tensor) -> Tensor:
    """exp of a new float64 tensor, in place, with the same bits on every device."""
    launch(_EXP, x, x.new_empty(2, dtype=torch.int64), (x,))  # any key will do: it draws nothing
    return x


def _assert_finite(scores: Tensor) -> None:
    """Asserts on the device. The subtraction takes a third of the time of isfinite."""
    private.assert_async((scores - scores).sum().logical_not(), BAD_ROW)


def _gumbel_max(input: Tensor, key: Key, temperature: Tensor, mode: int) -> Tensor:
    """One pass, which keeps the best score and its class for each segment of a row."""
    count = math.ceil(input.shape[-1] / (1024 if input.is_cpu else 128))  # of tiles, or of threads
    if not input.is_cpu and count > _WARP // 2:  # a warp within one row shares its best score
        count += -count % _WARP
    segments = input.new_empty((*input.shape[:-1], count, 2), dtype=torch.float64)
    if mode == LOGITS:
        launch(_LOGIT_ARGMAX, segments, key, (input, temperature))
    else:
        launch(_WEIGHT_ARGMAX, segments, key, (input,))
    scores, classes = segments.unbind(-1)
    best = scores.amax(-1, keepdim=True)
    _assert_finite(best)
    return classes.masked_fill_(scores != best, math.inf).amin(-1, keepdim=True)


def _gumbel_top_k(weights: Tensor, key: Key, samples: int) -> Tensor:
    scores = weights.new_empty(weights.shape, dtype=torch.float64)
    launch(_WEIGHT_SCORE, scores, key, (weights,))
    chosen = scores.topk(samples, sorted=False).indices.sort().values
    best, order = scores.gather(-1, chosen).sort(descending=True, stable=True)  # ties: first class
    _assert_finite(best)
    return chosen.gather(-1, order)


def _inverse_cdf(out: Tensor, input: Tensor, key: Key, shares: Callable[[Tensor], Tensor]) -> None:
    """Places a randint among the prefix sums of integer weights, a few classes at a time."""
    classes, samples = input.shape[-1], out.shape[-1]
    pieces = input.split(
        max(classes // 32, min(samples, classes), _PIECE * classes // input.numel(), 1), -1
    )

    def ends_of(piece: Tensor) -> Tensor:
        return shares(piece).mul_(_integer_scale(classes)).long().cumsum_(-1).contiguous()

    ends = ends_of(pieces[0])
    total = sum((ends_of(piece)[..., -1:] for piece in pieces[1:]), ends[..., -1:])
    drawn = torch.empty_like(out)
    launch(RANDINT.sampler, drawn, key, (0, total))
    torch.searchsorted(ends, drawn, right=True, out=out)
    for piece in pieces[1:]:
        drawn -= ends[..., -1:]
        ends = ends_of(piece)
        out += torch.searchsorted(ends, drawn, right=True)


def _with_replacement(out: Tensor, input: Tensor, key: Key, temperature: Tensor, mode: int) -> None:
    top, first = input.max(-1, keepdim=True)
    top = top.double()
    if mode == WEIGHTS:  # a logarithm is finite only above 0, and a root only from 0
        _assert_finite(top.log() + input.amin().sqrt())
        return _inverse_cdf(out, input, key, lambda piece: piece / top)
    if temperature.is_cpu and not input.is_cpu:  # a number, which a CUDA graph could not copy
        temperature = top.new_full((), temperature.item())
    _assert_finite(top + temperature.sqrt())
    is_greedy = temperature == 0
    divisor = temperature + is_greedy
    _inverse_cdf(out, input, key, lambda piece: _exp_((piece - top).div_(divisor)))
    torch.where(is_greedy, first, out, out=out)
