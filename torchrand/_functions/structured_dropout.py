"""The dropouts of whole channels and of whole samples."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._arguments.docstrings import PERTURBATION, documented
from .._arguments.errors import bad_value
from .._arguments.tensors import check_tensor
from .._arguments.window import Window, check_inside, unpack_window
from .._elementwise.perturbation import Perturbation
from .._operators.library import define_composite
from .._sources.source import AnyGenerator, Generators
from .dropout import ALPHA_DROPOUT, DROPOUT


class _Structured:
    """A dropout whose mask has only `leading[rank]` dimensions, or else `otherwise`."""

    def __init__(
        self, name: str, perturbation: Perturbation, leading: dict[int, int], otherwise: int
    ) -> None:
        self.name, self.perturbation = name, perturbation
        self.leading, self.otherwise = leading, otherwise
        define_composite(name, "Tensor input, Tensor key, float p", self._operator)

    def _mask(self, shape: Sequence[int]) -> list[int]:
        rank = len(shape)
        kept = self.leading.get(rank, self.otherwise)
        if not 0 < kept <= rank:
            needs = " or ".join([str(n) for n in self.leading]) or f"at least {self.otherwise}"
            raise bad_value(self.name, "input", f"have {needs} dimensions", rank)
        return [*shape[:kept], *[1] * (rank - kept)]

    def _operator(self, input: Tensor, key: Tensor, p: float) -> Tensor:
        return self.perturbation.pure.overload(input, key, p, self._mask(input.shape))

    def apply(
        self,
        input: Tensor,
        p: float,
        training: bool,
        inplace: bool,
        out: Tensor | None,
        generator: AnyGenerator,
        key: Tensor | None,
        window: Window | None,
    ) -> Tensor:
        if not isinstance(input, Tensor) or (input.is_nested and training):
            check_tensor(self.name, "input", input)
        mask = None
        if window is not None:
            whole, start = unpack_window(self.name, window)
            check_inside(self.name, input.shape, whole, start)
        if training:
            mask = self._mask(input.shape if window is None else whole or ())
        return self.perturbation.apply(
            (input,), (p,), generator, key, window, training, inplace, out, mask, self.name
        )


# These follow torch.nn.functional, also for the ranks that it has deprecated.
_DROPOUT1D = _Structured("dropout1d", DROPOUT, {2: 1, 3: 2}, 0)
_DROPOUT2D = _Structured("dropout2d", DROPOUT, {}, 2)
_DROPOUT3D = _Structured("dropout3d", DROPOUT, {5: 2}, 1)
_DROP_PATH = _Structured("drop_path", DROPOUT, {}, 1)
_FEATURE_ALPHA_DROPOUT = _Structured("feature_alpha_dropout", ALPHA_DROPOUT, {}, 2)


@documented(PERTURBATION)
def dropout1d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Zeroes whole channels with probability `p`, and scales the rest by 1 / (1 - p).

    Args:
        input: A tensor of shape (N, C, L) or (C, L).
        p: The probability of dropping a channel.

    Example:
        >>> tr.dropout1d(torch.ones(3, 2), 0.5, key=tr.key(1))
        tensor([[2., 2.],
                [0., 0.],
                [0., 0.]])
    """
    return _DROPOUT1D.apply(input, p, training, inplace, out, generator, key, window)


@documented(PERTURBATION)
def dropout2d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Zeroes whole channels with probability `p`, and scales the rest by 1 / (1 - p).

    Args:
        input: A tensor of shape (N, C, H, W). As in torch, three dimensions are (N, C, L).
        p: The probability of dropping a channel.

    Example:
        >>> tr.dropout2d(torch.ones(1, 3, 2, 2), 0.5, key=tr.key(1)).flatten(2)
        tensor([[[2., 2., 2., 2.],
                 [0., 0., 0., 0.],
                 [0., 0., 0., 0.]]])
    """
    return _DROPOUT2D.apply(input, p, training, inplace, out, generator, key, window)


@documented(PERTURBATION)
def dropout3d(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Zeroes whole channels with probability `p`, and scales the rest by 1 / (1 - p).

    Args:
        input: A tensor of shape (N, C, D, H, W) or (C, D, H, W).
        p: The probability of dropping a channel.

    Example:
        >>> tr.dropout3d(torch.ones(1, 3, 2, 2, 2), 0.5, key=tr.key(1)).flatten(2)
        tensor([[[2., 2., 2., 2., 2., 2., 2., 2.],
                 [0., 0., 0., 0., 0., 0., 0., 0.],
                 [0., 0., 0., 0., 0., 0., 0., 0.]]])
    """
    return _DROPOUT3D.apply(input, p, training, inplace, out, generator, key, window)


@documented(PERTURBATION)
def feature_alpha_dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Alpha dropout of whole channels.

    Args:
        input: A tensor of shape (N, C, ...).
        p: The probability of dropping a channel.

    Example:
        >>> tr.feature_alpha_dropout(torch.ones(1, 3, 2), 0.5, training=True, key=tr.key(1))
        tensor([[[ 1.6656,  1.6656],
                 [-0.7792, -0.7792],
                 [-0.7792, -0.7792]]])
    """
    return _FEATURE_ALPHA_DROPOUT.apply(input, p, training, inplace, out, generator, key, window)


@documented(PERTURBATION)
def drop_path(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Zeroes whole samples, and scales the rest by 1 / (1 - p): stochastic depth.

    Args:
        input: A tensor whose first dimension is the batch.
        p: The probability of dropping a sample.

    Example:
        >>> tr.drop_path(torch.ones(3, 2), 0.5, key=tr.key(1))
        tensor([[2., 2.],
                [0., 0.],
                [0., 0.]])
    """
    return _DROP_PATH.apply(input, p, training, False, None, generator, key, window)
