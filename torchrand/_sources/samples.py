"""The source inside `per_sample`: a key for each sample, and where a draw lies in its stream."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch
from .._arguments.shapes import Shape, Sizes
from .._kernels import cuda
from .._torch import private
from . import draw_count
from .cuda_graphs import beside_draw
from .keys import fold_in
from .overrides import StockMode, is_marked_stock, overrides
from .placement import Placement, SamplePlacement

# By a draw's number of dimensions, the bits of a position that each has, but for the batch axis. A
# sample's run along that has what is left of 62. docs/stream.md has the same table.
_BITS = {1: 0, 2: 31, 3: 21, 4: 17, 5: 13, 6: 11, 7: 9, 8: 8}


def refusal(function: str, reason: str) -> SourceMismatch:
    return SourceMismatch(f"torchrand.per_sample: {function} cannot be the sample's own: {reason}")


def _by_sample(sizes: Sizes, dim: int) -> Shape:
    return sizes[dim], *sizes[:dim], *sizes[dim + 1 :]


class Samples:
    """`own` has a key for each sample, and `shared` is for the draws that have no batch axis.

    The last of `outside` is the state that torch's generator has outside the block.
    """

    def __init__(self, own: Tensor, shared: Tensor, dim: int, outside: list[Tensor]) -> None:
        self.own, self.shared, self.dim, self.outside = own, shared, dim, outside

    def along(self, dim: int) -> Samples:
        return Samples(self.own, self.shared, dim, self.outside)

    def place(
        self, function: str, shape: Sizes, device: torch.device, mask: Sizes | None = None
    ) -> Placement:
        """Counts a draw, and takes its keys.

        The draw becomes `(samples, run, *rest)`, at the origin of a whole whose sizes depend on no
        batch. One with no dimensions stays as it is.
        """
        if private.transforming() and private.is_mapping():
            raise refusal(function, "it is inside vmap")
        if cuda.is_capturing(device):
            raise refusal(function, "a CUDA graph would freeze the keys")
        if not shape:
            return Placement(function, self._keys(self.shared, device), (), None, (), ())

        dim, rank, count = self.batch_axis(function, shape), len(shape), self.own.shape[0]
        if rank not in _BITS:
            raise self._misfit(function, shape, f"has more than {len(_BITS)} dimensions")
        mask = None if mask is None else (*[1] * (rank - len(mask)), *mask)
        size = (shape if mask is None else mask)[dim]
        is_shared = size == 1 and count != 1
        if not is_shared and (size % count if count else size):
            raise self._misfit(function, shape, f"has no equal run for each along dimension {dim}")
        count = 1 if is_shared else count
        placed = count, shape[dim] // max(count, 1), *_by_sample(shape, dim)[1:]
        whole = count, 2 ** (62 - _BITS[rank] * (rank - 1)), *[2 ** _BITS[rank]] * (rank - 1)
        if any([n > whole[i] for i, n in enumerate(placed)]):
            fault = f"has a run above {whole[1]} or a size above {whole[-1]}"
            raise self._misfit(function, shape, fault)
        if mask is not None:  # it shares what it shared before
            own = [1 if n == 1 else whole[i + 1] for i, n in enumerate(_by_sample(mask, dim))]
            mask = [count, *own]
        key = self._keys(self.shared[None] if is_shared else self.own, device)
        placement = SamplePlacement(function, key, placed, mask, whole, [0] * len(whole))
        return placement.split_axis(dim, shape[dim])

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


def samples_of(generator: object = None) -> Samples | None:
    """The samples to which a draw from this generator, and with no key, belongs, if it does."""
    if generator is None or generator is torch.default_generator:
        found = _blocks()
        return found[-1] if found else None
    return generator if isinstance(generator, Samples) else None


def refuse_samples(function: str, generator: object, reason: str) -> None:
    if samples_of(generator) is not None:
        raise refusal(function, reason)
