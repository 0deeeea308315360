"""The Gumbel-softmax (Jang, Gu and Poole, 2017; Maddison, Mnih and Teh, 2017)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .._arguments.constraints import requiring
from .._arguments.docstrings import ON_ROWS, documented
from .._arguments.dtypes import FLOATING, REAL
from .._arguments.numbers import check_flag
from .._arguments.shapes import as_dim, check_broadcasts, is_empty
from .._arguments.tensors import check_tensor
from .._arguments.window import Window
from .._elementwise.dtensor import refuse_blocks
from .._operators.library import define_composite
from .._operators.through_cpu import whole_on_cpu
from .._record.listening import listed_as
from .._sources.source import AnyGenerator, Generators, parse_source
from .choosing import can_look, check_logits
from .chunked import in_pieces, suits_pieces
from .continuous import GUMBEL
from .softmax import softmax

_as_positive = requiring("be finite and positive", lambda x: 0 < x < math.inf)


def _as_tau(tau: float | Tensor, logits: Tensor) -> float | Tensor:
    """A checked number, or a tensor that broadcasts to the logits."""
    function = "gumbel_softmax"
    if not isinstance(tau, Tensor):
        return _as_positive(function, "tau", tau)
    check_tensor(function, "tau", tau, REAL)
    check_broadcasts(function, "tau", tau.shape, logits.shape)
    for extreme in torch.aminmax(tau.detach()) if can_look(tau) else ():
        _as_positive(function, "tau", extreme.item())
    return tau.to(logits.device)


@documented(ON_ROWS)
@whole_on_cpu("logits")
def gumbel_softmax(
    logits: Tensor,
    tau: float | Tensor = 1.0,
    hard: bool = False,
    eps: float = 1e-10,
    dim: int = -1,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Computes `softmax((logits + Gumbel noise) / tau)`, a relaxed draw of one class.

    A large draw is computed a few rows at a time, so that its peak memory is no more than stock's.
    In compiled code, under `torch.func` and inside `per_sample` it is computed whole.

    Args:
        logits: A floating tensor.
        tau: The positive temperature. A tensor broadcasts to the logits, and gets a gradient.
        hard: Whether the result is one-hot. Its gradient is still that of the softmax.
        eps: Has no effect, as in torch.
        dim: The dimension of the classes.

    Returns:
        A contiguous tensor of the logits' shape and dtype, which sums to 1 along `dim`.

    Example:
        >>> tr.gumbel_softmax(torch.zeros(4), hard=True, key=tr.key(1))
        tensor([0., 1., 0., 0.])
    """
    function = "gumbel_softmax"
    refuse_blocks(function, window, logits, tau)
    check_tensor(function, "logits", logits, FLOATING)
    check_flag(function, "hard", hard)
    if logits.dim() == 0:  # as in torch, it is one class
        return gumbel_softmax(logits[None], tau, hard, dim=dim, generator=generator, key=key)[0]
    tau, dim = _as_tau(tau, logits), as_dim(function, dim, logits.dim())
    check_logits(function, logits, dim)
    inputs = [logits, tau] if isinstance(tau, Tensor) else [logits]
    source = parse_source(function, generator, key)
    if not suits_pieces(logits.shape, dim, logits.device, inputs, source):
        return _relax(hard, dim, logits.shape, generator, key, None, logits, tau)
    draw = partial(_relax, hard, dim) if len(inputs) == 2 else partial(_relax, hard, dim, tau=tau)
    return in_pieces(draw, logits.new_empty(logits.shape), dim, inputs, source)


def _relax(
    hard: bool,
    dim: int,
    shape: Sequence[int],
    generator: AnyGenerator,
    key: Tensor | None,
    window: Window | None,
    logits: Tensor,
    tau: float | Tensor,
) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    place, source = (shape, dtype, logits.device), (generator, key, window)
    with listed_as(dtype=logits.dtype):
        noise = GUMBEL.draw((0.0, 1.0), *place, *source, function="gumbel_softmax")

    # Large logits would absorb the noise, so a row's highest is taken off, if it has one tau.
    back = dim - logits.dim()
    may_shift = not is_empty(logits.shape) and not (
        isinstance(tau, Tensor) and tau.dim() >= -back and tau.shape[back] != 1
    )
    scores = logits.double()
    scores = (scores - scores.detach().amax(dim, keepdim=True) if may_shift else scores) + noise
    if isinstance(tau, Tensor):
        scores = scores - scores.detach().amax(dim, keepdim=True) if may_shift else scores
        masked = scores.isneginf()  # which would make tau's gradient NaN
        scores = (scores.masked_fill(masked, 0) / tau.double()).masked_fill(masked, -math.inf)
        tau = 1.0
    scores = scores if back == -1 else scores.movedim(dim, -1)
    soft = softmax(scores, tau, logits.dtype, False)
    if hard and not is_empty(soft.shape):
        winner = torch.arange(soft.shape[-1], device=soft.device) == scores.argmax(-1, keepdim=True)
        soft = winner.to(soft.dtype) + (soft - soft.detach())
    return (soft if back == -1 else soft.movedim(-1, dim)).contiguous()


define_composite(
    "gumbel_softmax",
    "Tensor logits, Tensor key, float tau=1.0, bool hard=False, int dim=-1",
    gumbel_softmax,
)
