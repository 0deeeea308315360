"""The source inside `per_sample`: a key for each sample, and where a draw lies in its stream."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch
from .._arguments.shapes import Shape, Sizes
from .._kernels import cuda
from .._kernels.native import entry
from .._torch import compiler, private
from . import draw_count
from .cuda_graphs import beside_draw
from .keys import fold_in
from .overrides import Override, StockMode, is_marked_stock, overrides, remove_overrides, set_aside
from .placement import Placement, SamplePlacement

# By a draw's number of dimensions, the bits of a position that each has, but for the batch axis. A
# sample's run along that has what is left of 62. docs/stream.md has the same table.
_BITS = {1: 0, 2: 31, 3: 21, 4: 17, 5: 13, 6: 11, 7: 9, 8: 8}
_KEYS_AT_ONCE = 128  # which take about as long to derive as the call does


def refusal(function: str, reason: str) -> SourceMismatch:
    return SourceMismatch(f"torchrand.per_sample: {function} cannot be the sample's own: {reason}")


def _by_sample(sizes: Sizes, dim: int) -> Shape:
    return sizes[dim], *sizes[:dim], *sizes[dim + 1 :]


class Samples:
    """`own` has a key for each sample, and `shared` is for the draws that have no batch axis."""

    def __init__(self, own: Tensor, shared: Tensor, dim: int) -> None:
        self.own, self.shared, self.dim = own, shared, dim

    def along(self, dim: int) -> Samples:
        return self if dim == self.dim else Samples(self.own, self.shared, dim)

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
            return Placement(function, self._keys(False, device)[0], (), None, (), ())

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
        key = self._keys(not is_shared, device)
        placement = SamplePlacement(function, key, placed, mask, whole, [0] * len(whole))
        return placement.split_axis(dim, shape[dim])

    def batch_axis(self, function: str, shape: Sequence[int]) -> int:
        if not -len(shape) <= self.dim < len(shape):
            raise self._misfit(function, shape, f"has no dimension {self.dim}")
        return self.dim % len(shape)

    def _misfit(self, function: str, shape: Sequence[int], fault: str) -> SourceMismatch:
        batch = f"the batch has {self.own.shape[0]} samples"
        return refusal(function, f"{batch}, and its shape {tuple(shape)} {fault}")

    def _keys(self, is_own: bool, device: torch.device) -> Tensor:
        """Counts a draw, and gives a row of keys: one for each sample, or else the shared one."""
        number = draw_count.next_number(is_own)
        if torch.compiler.is_dynamo_compiling():
            return beside_draw(self._derive(is_own, number), device)
        with private.no_function_modes():
            if isinstance(number, Tensor) or not is_own or entry.is_watched():
                return beside_draw(self._derive(is_own, number), device)
            ahead = vars(self).setdefault("_keys_ahead", {})  # by number. Old pickles have none.
            if (keys := ahead.pop(number, None)) is None:
                numbers = range(number, number + _KEYS_AT_ONCE // (len(self.own) + 1) + 1)
                column = torch.arange(numbers.start, numbers.stop, device="cpu").unsqueeze(1)
                keys, *later = fold_in(self.own, column).unbind()
                ahead.update(zip(numbers[1:], later, strict=True))
            return keys

    def _derive(self, is_own: bool, number: int | Tensor) -> Tensor:
        return fold_in(self.own if is_own else self.shared[None], number)


def _blocks() -> list[Samples]:
    """The `per_sample` blocks, from the outermost, that have no `stock` block further in."""
    found: list[Samples] = []
    for mode in overrides():
        if isinstance(mode, StockMode):
            found = []
        elif isinstance(mode.generator, Samples):
            found.append(mode.generator)
    return [] if found and is_marked_stock() else found


def samples_of(generator: object = None) -> Samples | None:
    """The samples to which a draw from this generator, and with no key, belongs, if it does."""
    if generator is None or generator is torch.default_generator:
        found = _blocks()
        return found[-1] if found else None
    return generator if isinstance(generator, Samples) else None


def refuse_samples(function: str, generator: object, reason: str) -> None:
    if samples_of(generator) is not None:
        raise refusal(function, reason)


def _is_per_sample(mode: Override) -> bool:
    return isinstance(mode.generator, Samples)


def _leave_in_child() -> None:
    """A worker that is forked inside a block starts outside it."""
    if overrides():
        remove_overrides(_is_per_sample)


os.register_at_fork(after_in_child=_leave_in_child)


def is_parameter_fill(target: object) -> bool:
    """Whether a draw into `target` initialises a model, as a lazy layer's first call does."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(target, Tensor):
        return isinstance(target, torch.nn.Parameter)
    return isinstance(private.base_of(target), torch.nn.Parameter)


def begin_exception(what: str) -> None:
    """Comes before draws that are meant not to be the sample's. `end_exception` follows them."""
    if torch.compiler.is_dynamo_compiling():  # a graph's draws would not stay between the two
        compiler.break_graph(f"{what} cannot be compiled inside torchrand.per_sample")
    draw_count.check_generator()


end_exception = draw_count.allow_generator


@contextlib.contextmanager
def outside_blocks() -> Iterator[None]:
    """Makes the draws inside what they would be with no `per_sample` around them."""
    begin_exception("the fill of a Parameter")
    try:
        with set_aside(_is_per_sample):
            yield
    finally:
        end_exception()
