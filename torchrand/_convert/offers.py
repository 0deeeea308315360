"""Stock's dropouts and attention, offered straight to the entry before any adapter sees them.

A small model's step is mostly such calls' overhead. An offer takes the generator and then stock's
arguments. It returns None, having moved nothing, for whatever the adapter must judge. Its caller
has made sure that the call is not meant to be stock's.
"""

from __future__ import annotations

from torch import Tensor

from .._arguments.tensors import PLAIN_TYPES
from .._attention import direct
from .._elementwise.perturbation import Perturbation
from .._sources.source import AnyGenerator
from .._torch import private
from .._types import Function


def of_dropout(
    perturbation: Perturbation, trains: bool = False, is_in_place: bool = False
) -> Function:
    """For torch's functions and aten's operators. The last two are the defaults of the call."""

    def offer(
        generator: AnyGenerator,
        input: Tensor,
        p: float = 0.5,
        training: bool = trains,
        inplace: bool = is_in_place,
        **others: object,
    ) -> Tensor | None:
        is_usual = training is True and type(p) is float and 0 < p < 1 and not others
        if not (is_usual and type(input) in PLAIN_TYPES and type(inplace) is bool):
            return None
        if private.jit_tracing() or not input.numel():  # a trace would warn of reading the size
            return None
        return perturbation.offer((input,), (p,), input if inplace else None, None, generator)

    return offer


def attention(
    generator: AnyGenerator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    operands = query, key, value, attn_mask
    return direct.offer(*operands, dropout_p, is_causal, scale, enable_gqa, generator)
