"""The operator behind categorical and multinomial.

No reduction here depends on its order: one sample is the winner of a race, and many come from
prefix sums of integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import _checks, _keys, _native, _private
from ._operator import Operator
from ._softmax import ticket_scale

LOGITS, WEIGHTS, WITHOUT_REPLACEMENT = range(3)
_PIECE = 2**17  # elements
_BAD_ROW = "torchrand: a row has NaN, infinite, negative or too few weights, or a bad temperature"


def _assert_finite(scores: Tensor) -> None:
    """In a third of the time that isfinite takes. A GPU is not waited for."""
    _private.assert_async((scores - scores).sum().logical_not(), _BAD_ROW)


def _race(input: Tensor, key: Tensor, temperature: Tensor, mode: int) -> Tensor:
    """One pass, which keeps a (score, class) for each segment of a row."""
    span = _native.RACE_SEGMENT if input.is_cpu else 128  # a GPU thread's share
    shape = *input.shape[:-1], -(-input.shape[-1] // span), 2
    leaders = input.new_empty(shape, dtype=torch.float64)
    sampler, params = ("logit_race", [temperature]) if mode == LOGITS else ("weight_race", [])
    if not _native.draw(sampler, leaders, key, [input, *params]):
        raise ValueError(_BAD_ROW)
    scores, classes = leaders.unbind(-1)
    best = scores if shape[-2] == 1 else scores.amax(-1, keepdim=True)
    _assert_finite(best)
    return (
        classes
        if best is scores
        else classes.masked_fill_(scores != best, math.inf).amin(-1, keepdim=True)
    )


def _best_scores(weights: Tensor, key: Tensor, samples: int) -> Tensor:
    scores = weights.new_empty(weights.shape, dtype=torch.float64)
    _native.draw("weight_score", scores, key, [weights])
    chosen = scores.topk(samples, sorted=False).indices.sort().values
    best, order = scores.gather(-1, chosen).sort(descending=True, stable=True)  # ties: first class
    _assert_finite(best)
    return chosen.gather(-1, order)


def _lottery(out: Tensor, input: Tensor, key: Tensor, shares: Callable[[Tensor], Tensor]) -> None:
    """Each class holds tickets in proportion to its share. A few classes are counted at a time."""
    classes, samples = input.shape[-1], out.shape[-1]
    pieces = input.split(
        max(classes // 32, min(samples, classes), _PIECE * classes // input.numel(), 1), -1
    )

    def ends_of(piece: Tensor) -> Tensor:
        return shares(piece).mul_(ticket_scale(classes)).long().cumsum_(-1).contiguous()

    ends = ends_of(pieces[0])
    total = ends[..., -1:].clone()
    for piece in pieces[1:]:
        total += ends_of(piece)[..., -1:]
    drawn = torch.empty_like(out)
    _native.draw("randint", drawn, key, [torch.zeros((), dtype=torch.int64, device="cpu"), total])
    out.copy_(torch.searchsorted(ends, drawn, right=True))
    for piece in pieces[1:]:
        drawn -= ends[..., -1:]
        ends = ends_of(piece)
        out += torch.searchsorted(ends, drawn, right=True)


def _with_replacement(
    out: Tensor, input: Tensor, key: Tensor, temperature: Tensor, mode: int
) -> None:
    top = input.amax(-1, keepdim=True).double()
    if mode == WEIGHTS:
        _private.assert_async((top.isfinite() & (top > 0)).all() & (input.amin() >= 0), _BAD_ROW)
        return _lottery(out, input, key, lambda piece: piece / top)
    if temperature.is_cpu and not input.is_cpu:  # a number, which a CUDA graph could not copy
        temperature = top.new_full((), temperature.item())
    _private.assert_async(
        (top.isfinite() & temperature.isfinite() & (temperature >= 0)).all(), _BAD_ROW
    )
    divisor = temperature.masked_fill(temperature == 0, 1)
    _lottery(out, input, key, lambda piece: _native.exp_((piece - top).div_(divisor)))
    torch.where(temperature == 0, input.argmax(-1, keepdim=True), out, out=out)


def covered(shape: Sequence[int], samples: int, replacement: bool) -> tuple[int, ...]:
    """The shape whose positions a choice uses: a position for each class, or for each sample."""
    return (*shape[:-1], samples if replacement and samples != 1 else shape[-1])


def _in_pieces(
    out: Tensor, input: Tensor, key: Tensor, temperature: Tensor, samples: int, mode: int
) -> None:
    """Short rows need more working memory than they hold, so a few go at a time."""
    step = max(_PIECE * len(input) // input.numel(), 1)
    positions = math.prod(covered(input.shape[1:], samples, mode != WITHOUT_REPLACEMENT))
    temperature = temperature.expand(*input.shape[:-1], 1) if temperature.dim() else temperature
    for at in range(0, len(input), step):
        rows = slice(at, at + step)
        own = key[rows] if key.dim() > 1 else key + key.new_tensor([0, at * positions])
        _run(
            out[rows],
            input[rows],
            own,
            temperature[rows] if temperature.dim() else temperature,
            samples,
            mode,
        )


def _run(
    out: Tensor, input: Tensor, key: Tensor, temperature: Tensor, samples: int, mode: int
) -> None:
    if out.numel() == 0 or out.is_meta:
        return
    if (
        input.is_cpu
        and input.dim() > 1
        and len(input) > 1
        and input.shape[-1] < _native.RACE_SEGMENT
        and input.numel() > _PIECE
    ):
        _in_pieces(out, input, key, temperature, samples, mode)
    elif samples == 1:
        out.copy_(_race(input, key, temperature, mode))
    elif mode == WITHOUT_REPLACEMENT:
        out.copy_(_best_scores(input, key, samples))
    else:
        _with_replacement(out, input, key, temperature, mode)


def _check(input: Tensor, key: Tensor, temperature: Tensor, samples: int, mode: int) -> None:
    _checks.check_rows("categorical", "input", input, _checks.REAL)
    _keys.check_batch(
        "categorical", _keys.as_key("categorical", "key", key).shape, input.shape[:-1]
    )
    _checks.check_tensor("categorical", "temperature", temperature, (torch.float64,))
    _checks.check_broadcasts(
        "categorical", "temperature", temperature.shape, (*input.shape[:-1], 1)
    )


choose = Operator(
    "_choose",
    "Tensor input, Tensor key, Tensor temperature, SymInt samples, int mode",
    check=_check,
    allocate=lambda input, _, __, samples, ___: input.new_empty(
        (*input.shape[:-1], samples), dtype=torch.int64
    ),
    run=_run,
)
