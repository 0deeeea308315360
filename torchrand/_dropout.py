"""The dropouts. An element is dropped where bernoulli(p, mask_shape), from the same key, is 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import _checks, _shortcut, _window
from ._checks import FINITE, NOT_NAN, PROBABILITY, Rule, Size
from ._effect import Effect
from ._operator import define_composite
from ._source import Source
from ._window import Window

_SELU_FLOOR = -1.7580993408473766  # what SELU gives at minus infinity


def rescaling(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _affine(p: float, scale: float, shift: float, fill: float) -> tuple[float, ...]:
    """The sampler's p, scale, shift and dropped value."""
    return p, scale, shift, (float(scale) * fill if scale else 0.0) + shift


def _alpha(p: float) -> tuple[float, ...]:
    """Klambauer et al., "Self-normalizing neural networks", 2017: mean 0 and variance 1 stay."""
    scale = 1 / math.sqrt((1 + p * _SELU_FLOOR * _SELU_FLOOR) * (1 - p)) if p < 1 else 0.0
    return _affine(p, scale, -scale * p * _SELU_FLOOR, _SELU_FLOOR)


def _dropout_effect(name: str, rules: dict[str, Rule], constants: Any) -> Effect:
    def partial(_: str, v: Tensor, arguments: dict[str, Any]) -> Tensor:
        p, scale, _, _ = constants(*[arguments[each] for each in effect.rules])
        return AFFINE_DROPOUT.again((v,), (p, scale, 0.0, 0.0), arguments)

    effect = Effect(name, rules, sampler="dropout", constants=constants, partial=partial)
    return effect


AFFINE_DROPOUT: Effect = _dropout_effect(
    "affine_dropout",
    {"p": PROBABILITY, "scale=1.0": FINITE, "shift=0.0": FINITE, "fill=0.0": NOT_NAN},
    _affine,
)
# Adding -0.0 changes nothing, not even the sign of a zero.
DROPOUT = _dropout_effect("dropout", {"p": PROBABILITY}, lambda p: (p, rescaling(p), -0.0, 0.0))
ALPHA_DROPOUT = _dropout_effect("alpha_dropout", {"p": PROBABILITY}, _alpha)


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    mask_shape: Size | None = None,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p).

    A 1 in `mask_shape` makes one draw serve that whole axis. Backward keeps only the key.
    """
    if training is True and type(inplace) is bool and out is None:  # as apply would, a call later
        result = _shortcut.apply(
            DROPOUT, (input,), (p,), inplace, mask_shape, generator, key, window
        )
        if result is not None:
            return result
    return DROPOUT.apply(
        (input,),
        (p,),
        (generator, key, window),
        training=training,
        inplace=inplace,
        out=out,
        mask_shape=mask_shape,
    )


def alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    mask_shape: Size | None = None,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1."""
    return ALPHA_DROPOUT.apply(
        (input,),
        (p,),
        (generator, key, window),
        training=training,
        inplace=inplace,
        out=out,
        mask_shape=mask_shape,
    )


def affine_dropout(
    input: Tensor,
    p: float = 0.5,
    *,
    scale: float = 1.0,
    shift: float = 0.0,
    fill: float = 0.0,
    inplace: bool = False,
    mask_shape: Size | None = None,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """scale * (fill if dropped else input) + shift. The defaults drop without rescaling."""
    return AFFINE_DROPOUT.apply(
        (input,),
        (p, scale, shift, fill),
        (generator, key, window),
        inplace=inplace,
        out=out,
        mask_shape=mask_shape,
    )


class _Structured:
    """A dropout whose mask has only the leading dimensions, `leading[rank]` of them."""

    def __init__(self, name: str, effect: Effect, leading: dict[int, int], otherwise: int) -> None:
        self.name, self.effect, self.leading, self.otherwise = name, effect, leading, otherwise
        define_composite(name, "Tensor input, Tensor key, float p", self._operator)

    def _mask(self, shape: Sequence[int]) -> list[int]:
        rank = len(shape)
        kept = self.leading.get(rank, self.otherwise)
        if not 0 < kept <= rank:
            needs = " or ".join([str(n) for n in self.leading]) or f"at least {self.otherwise}"
            raise _checks.bad_value(self.name, "input", f"have {needs} dimensions", rank)
        return [*shape[:kept], *[1] * (rank - kept)]

    def _operator(self, input: Tensor, key: Tensor, p: float) -> Tensor:
        return self.effect.pure.overload(input, key, p, self._mask(input.shape))

    def apply(
        self, input: Tensor, p: float, training: bool, inplace: bool, out: Any, *source: Any
    ) -> Tensor:
        if not isinstance(input, Tensor):
            raise _checks.bad_type(self.name, "input", "a tensor", input)
        whole, start = _window.unpack(self.name, source[2])
        _window.check_inside(self.name, input.shape, whole, start)
        return self.effect.apply(
            (input,),
            (p,),
            source,
            training=training,
            inplace=inplace,
            out=out,
            mask_shape=self._mask(whole or input.shape) if training else None,
            function=self.name,
        )


# These follow torch.nn.functional, also for the ranks that it has deprecated.
_DROPOUT1D = _Structured("dropout1d", DROPOUT, {2: 1, 3: 2}, 0)
_DROPOUT2D = _Structured("dropout2d", DROPOUT, {}, 2)
_DROPOUT3D = _Structured("dropout3d", DROPOUT, {5: 2}, 1)
_DROP_PATH = _Structured("drop_path", DROPOUT, {}, 1)
_FEATURE_ALPHA_DROPOUT = _Structured("feature_alpha_dropout", ALPHA_DROPOUT, {}, 2)


def dropout1d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Dropout of whole channels of (N, C, L) or (C, L)."""
    return _DROPOUT1D.apply(input, p, training, inplace, out, generator, key, window)


def dropout2d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Dropout of whole channels of (N, C, H, W). As in torch, three dimensions are (N, C, L)."""
    return _DROPOUT2D.apply(input, p, training, inplace, out, generator, key, window)


def dropout3d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Dropout of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    return _DROPOUT3D.apply(input, p, training, inplace, out, generator, key, window)


def feature_alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Alpha dropout of whole channels of (N, C, ...)."""
    return _FEATURE_ALPHA_DROPOUT.apply(input, p, training, inplace, out, generator, key, window)


def drop_path(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Dropout of whole samples, along the first dimension: stochastic depth."""
    return _DROP_PATH.apply(input, p, training, False, None, generator, key, window)
