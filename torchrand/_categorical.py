"""Choosing classes by their logits or weights."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dtensor, _memory
from ._checks import Rule
from ._choosing import LOGITS, WEIGHTS, WITHOUT_REPLACEMENT, choose, covered
from ._continuous import GUMBEL
from ._operator import define_composite
from ._softmax import softmax
from ._source import Source, take_key
from ._window import Window

_TAU = Rule("be finite and positive", lambda x: 0 < x < math.inf)


def _can_look(tensor: Tensor) -> bool:
    return tensor.is_cpu and _memory.is_concrete(tensor) and tensor.numel() > 0


def _check_every_row(function: str, name: str, needs: str, values: Tensor, good: Tensor) -> None:
    if not good.all():
        row = tuple((~good).nonzero()[0].tolist())
        where = f" in row {row}" if row else ""
        raise _checks.bad_value(function, name, needs, f"{values[row].item()}{where}")


def _lie_between(low: float, values: Tensor, high: float) -> bool:
    """A quick test, after whose failure the row at fault is worth finding."""
    least, most = torch.aminmax(values)
    return low < least.item() and most.item() < high


def _check_logits(function: str, logits: Tensor, dim: int = -1) -> None:
    if _can_look(logits) and not _lie_between(
        -math.inf, top := logits.detach().amax(dim), math.inf
    ):
        _check_every_row(
            function, "logits", "have a finite maximum in every row", top, top.isfinite()
        )


def check_weights(function: str, name: str, weights: Tensor, needed: int) -> None:
    """That CPU weights can give `needed` different classes."""
    if needed > weights.shape[-1]:
        needs = f"be at most {weights.shape[-1]} without replacement"
        raise _checks.bad_value(function, "num_samples", needs, needed)
    if not _can_look(weights):
        return
    weights = weights.detach()
    least, most = (extreme.item() for extreme in torch.aminmax(weights))
    if least > 0 and most < math.inf:
        return
    if not least >= 0:
        lows = weights.amin(-1)
        _check_every_row(function, name, "not be negative or NaN", lows, lows >= 0)
    if not _lie_between(0, tops := weights.amax(-1), math.inf):
        good = tops.isfinite() & (tops > 0)
        _check_every_row(function, name, "have a finite, positive maximum", tops, good)
    if needed > 1:
        count = weights.count_nonzero(-1)
        _check_every_row(function, name, f"have {needed} weights above 0", count, count >= needed)


def _temperatures(temperature: Any, logits: Tensor) -> Tensor:
    """A float64 tensor that broadcasts to (*rows, 1)."""
    function, rule = "categorical", _checks.NON_NEGATIVE
    if not isinstance(temperature, Tensor):
        number = rule.check(function, "temperature", temperature, torch.float32)
        return torch.full((), number, dtype=torch.float64, device="cpu")
    _checks.check_tensor(function, "temperature", temperature, _checks.REAL)
    if temperature.dim() == logits.dim() and temperature.shape[-1] == 1:
        temperature = temperature.squeeze(-1)
    _checks.check_broadcasts(function, "temperature", temperature.shape, logits.shape[:-1])
    for extreme in torch.aminmax(temperature.detach()) if _can_look(temperature) else ():
        rule.check(function, "temperature", extreme.item(), torch.float32)
    return temperature.detach().to(logits.device, torch.float64).unsqueeze(-1)


def choose_by_weight(weights: Tensor, key: Tensor, samples: int, replacement: bool) -> Tensor:
    unused = torch.ones((), dtype=torch.float64, device="cpu")
    return choose(
        weights.detach(), key, unused, samples, WEIGHTS if replacement else WITHOUT_REPLACEMENT
    )


def categorical(
    logits: Tensor,
    num_samples: int | None = None,
    *,
    temperature: float | Tensor = 1.0,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Classes drawn, with replacement, from softmax(logits / temperature) over the last dimension.

    (*rows, classes) gives (*rows,) or (*rows, num_samples). A logit of -inf is never chosen.
    `temperature` may be a tensor with one for each row; 0 gives the argmax.
    """
    _dtensor.refuse("categorical", window, logits, temperature)
    _checks.check_rows("categorical", "logits", logits, _checks.FLOATING)
    samples = (
        1 if num_samples is None else _checks.as_count("categorical", "num_samples", num_samples)
    )
    temperatures = _temperatures(temperature, logits)
    _check_logits("categorical", logits)
    whole = covered(logits.shape, samples, True)
    key = take_key("categorical", generator, key, logits.shape[:-1], whole, logits.device)
    chosen = choose(logits.detach(), key, temperatures, samples, LOGITS)
    return chosen.squeeze(-1) if num_samples is None else chosen


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """`num_samples` classes for each row of `input`, in proportion to its weights."""
    _dtensor.refuse("multinomial", window, input)
    _checks.check_rows("multinomial", "input", input, _checks.FLOATING)
    _checks.check_flag("multinomial", "replacement", replacement)
    samples = _checks.as_count("multinomial", "num_samples", num_samples)
    check_weights("multinomial", "input", input, 1 if replacement else samples)
    whole = covered(input.shape, samples, replacement)
    key = take_key("multinomial", generator, key, input.shape[:-1], whole, input.device)
    return choose_by_weight(input, key, samples, replacement)


def gumbel_softmax(
    logits: Tensor,
    tau: float = 1.0,
    hard: bool = False,
    *,
    dim: int = -1,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """softmax((logits + Gumbel noise) / tau). With `hard`, one-hot values and that gradient."""
    function = "gumbel_softmax"
    _dtensor.refuse(function, window, logits)
    _checks.check_tensor(function, "logits", logits, _checks.FLOATING)
    _checks.check_flag(function, "hard", hard)
    tau, dim = _TAU.check(function, "tau", tau), _checks.as_dim(function, dim, logits.dim())
    _check_logits(function, logits, dim)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    noise = GUMBEL.draw(
        (0.0, 1.0), logits.shape, dtype, logits.device, generator, key, None, function
    )
    top = (
        logits.detach().amax(dim, keepdim=True) if logits.numel() else 0
    )  # which could absorb the noise
    scores = (logits.double() - top).add(noise).movedim(dim, -1)
    soft = softmax(scores, tau, logits.dtype, False)
    if hard and soft.numel():
        winner = torch.arange(soft.shape[-1], device=soft.device) == scores.argmax(-1, keepdim=True)
        soft = winner.to(soft.dtype) + (soft - soft.detach())
    return soft.movedim(-1, dim)


def _categorical(
    logits: Tensor, key: Tensor, samples: Any = None, temperature: Any = 1.0
) -> Tensor:
    return categorical(logits, samples, temperature=temperature, key=key)


_FIRST = "Tensor logits, Tensor key, "
define_composite(
    "categorical.tensor", _FIRST + "SymInt? num_samples, Tensor temperature", _categorical
)
define_composite(
    "categorical", _FIRST + "SymInt? num_samples=None, float temperature=1.0", _categorical
)
define_composite(
    "multinomial",
    "Tensor input, Tensor key, SymInt num_samples, bool replacement=False",
    lambda input, key, *rest: multinomial(input, *rest, key=key),
)
define_composite(
    "gumbel_softmax",
    _FIRST + "float tau=1.0, bool hard=False, int dim=-1",
    lambda logits, key, tau=1.0, hard=False, dim=-1: gumbel_softmax(
        logits, tau, hard, dim=dim, key=key
    ),
)
