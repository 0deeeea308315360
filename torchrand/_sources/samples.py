"""The source inside `per_sample`: a key for each sample, and where a draw lies in its stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch
from .._kernels import cuda
from .._torch import private
from . import draw_count
from .cuda_graphs import beside_draw
from .keys import fold_in
from .overrides import StockMode, is_marked_stock, overrides

# By a draw's number of dimensions, the bits of a position that each has, but for the batch axis. A
# sample's run along that has what is left of 62. docs/stream.md has the same table.
_BITS = {1: 0, 2: 31, 3: 21, 4: 17, 5: 13, 6: 11, 7: 9, 8: 8}


def refusal(function: str, reason: str) -> SourceMismatch:
    return SourceMismatch(f"torchrand.per_sample: {function} cannot be the sample's own: {reason}")


class Placed:
    """A draw as `(samples, run, *rest)`, at the origin of a whole whose sizes depend on no batch.

    A draw with no dimensions stays as it is.
    """

    def __init__(self, shape: Sequence[int], dim: int, samples: int) -> None:
        self.original, self.dim, rank = tuple(shape), dim, len(shape)
        self.shape: tuple[int, ...] = ()
        self.whole: tuple[int, ...] = ()
        if rank:
            self.shape = samples, shape[dim] // max(samples, 1), *shape[:dim], *shape[dim + 1 :]
            run = 2 ** (62 - _BITS[rank] * (rank - 1))
            self.whole = samples, run, *[2 ** _BITS[rank]] * (rank - 1)

    @property
    def window(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.whole, [0] * len(self.whole)

    def view(self, x: Any) -> Any:
        """Of an operand that broadcasts to the draw."""
        if not isinstance(x, Tensor) or x.dim() == 0:
            return x
        if x.dim() < len(self.original):
            x = x[(None,) * (len(self.original) - x.dim())]
        x = x.movedim(self.dim, 0) if self.dim else x
        is_whole = x.shape[0] == self.original[self.dim]
        return torch.unflatten(x, 0, self.shape[:2] if is_whole else (1, 1))

    def restore(self, x: Tensor) -> Tensor:
        if not self.shape:
            return x
        x = x.flatten(0, 1)
        return x.movedim(0, self.dim) if self.dim else x

    def mask(self, mask: Sequence[int]) -> list[int]:
        """The mask_shape that shares what this one, of the draw's number of dimensions, shares."""
        own = mask[self.dim], *mask[: self.dim], *mask[self.dim + 1 :]
        return [self.whole[0], *[1 if n == 1 else self.whole[i + 1] for i, n in enumerate(own)]]


class Samples:
    """`own` has a key for each sample, and `shared` is for the draws that have no batch axis.

    The last of `outside` is the state that torch's generator has outside the block.
    """

    def __init__(self, own: Tensor, shared: Tensor, dim: int, outside: list[Tensor]) -> None:
        self.own, self.shared, self.dim, self.outside = own, shared, dim, outside

    def along(self, dim: int) -> Samples:
        return Samples(self.own, self.shared, dim, self.outside)

    def take(
        self,
        function: str,
        shape: Sequence[int],
        device: torch.device,
        window: Any = None,
        mask: Sequence[int] | None = None,
    ) -> tuple[Tensor, Placed]:
        """Counts a draw, and returns its keys. A `mask` has as many dimensions as the shape."""
        if window is not None:
            raise refusal(function, "it has a window")
        if private.transforming() and private.is_mapping():
            raise refusal(function, "it is inside vmap")
        if cuda.is_capturing(device):
            raise refusal(function, "a CUDA graph would freeze the keys")
        if not shape:
            return self._keys(self.shared, device), Placed((), 0, 1)

        dim, count = self.batch_axis(function, shape), self.own.shape[0]
        if len(shape) not in _BITS:
            raise self._misfit(function, shape, f"has more than {len(_BITS)} dimensions")
        size = (shape if mask is None else mask)[dim]
        is_shared = size == 1 and count != 1
        if not is_shared and (size % count if count else size):
            raise self._misfit(function, shape, f"has no equal run for each along dimension {dim}")
        placed = Placed(shape, dim, 1 if is_shared else count)
        if any([n > placed.whole[i] for i, n in enumerate(placed.shape)]):
            run, other = placed.whole[1], placed.whole[-1]
            raise self._misfit(function, shape, f"has a run above {run} or a size above {other}")
        return self._keys(self.shared[None] if is_shared else self.own, device), placed

    def batch_axis(self, function: str, shape: Sequence[int]) -> int:
        if not -len(shape) <= self.dim < len(shape):
            raise self._misfit(function, shape, f"has no dimension {self.dim}")
        return self.dim % len(shape)

    def _misfit(self, function: str, shape: Sequence[int], fault: str) -> SourceMismatch:
        batch = f"the batch has {self.own.shape[0]} samples"
        return refusal(function, f"{batch}, and its shape {tuple(shape)} {fault}")

    def _keys(self, parents: Tensor, device: torch.device) -> Tensor:
        number = draw_count.next_number()
        if torch.compiler.is_dynamo_compiling():
            return beside_draw(fold_in(parents, number), device, False)
        with private.no_function_modes():
            return beside_draw(fold_in(parents, number), device, False)


def _blocks() -> list[Samples]:
    """The `per_sample` blocks, from the outermost, that have no `stock` block further in."""
    found: list[Samples] = []
    for mode in overrides():
        if isinstance(mode, StockMode):
            found = []
        elif isinstance(mode.generator, Samples):
            found.append(mode.generator)
    return [] if found and is_marked_stock() else found


def states_outside() -> list[Tensor] | None:
    """The `outside` of the outermost `per_sample` block in force, which has the user's state."""
    found = _blocks()
    return found[0].outside if found else None


def samples_of(generator: Any, key: Any) -> Samples | None:
    """The samples to which a draw with these keywords belongs, if it does."""
    if (generator is None or generator is torch.default_generator) and key is None:
        found = _blocks()
        return found[-1] if found else None
    return generator if isinstance(generator, Samples) else None


def refuse_samples(function: str, generator: Any, key: Any, reason: str) -> None:
    if samples_of(generator, key) is not None:
        raise refusal(function, reason)
