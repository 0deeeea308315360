"""The source inside `per_sample`, which has a key for each sample, and how a draw finds it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch
from .._arguments.shapes import Shape, Sizes
from .._arguments.window import Window
from .._kernels import cuda
from .._kernels.native import batch_takers
from .._torch import compiler, private
from . import draw_count, sample_placement
from .cuda_graphs import beside_draw
from .keys import fold_in
from .layouts import ADJACENT, SHARED, Fit, Layout, refusal
from .overrides import Override, StockMode, is_marked_stock, overrides, remove_overrides, set_aside
from .placement import Placement


class SampleKeys:
    """`own` has a key for each sample, and `shared` is for the draws that have no batch axis."""

    def __init__(self, own: Tensor, shared: Tensor, layout: Layout) -> None:
        self.own, self.shared, self.layout = own, shared, layout
        self.fits: list[Fit] | None = None  # how each draw fitted, if `check_per_sample` asks

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """Opens what 0.3.0 or an earlier release pickled, under the rule that those had."""
        layout = Layout(len(stored["own"]), stored["dim"], ADJACENT, None, True)
        SampleKeys.__init__(self, stored["own"], stored["shared"], layout)

    def along(self, dim: int, heads: int | None = None) -> SampleKeys:
        """The same samples with another batch axis. `heads` is for attention, as in a Layout."""
        other = SampleKeys(self.own, self.shared, self.layout.along(dim, heads))
        other.fits = self.fits
        return other

    def place(
        self, function: str, shape: Sizes, device: torch.device, mask: Sizes | None = None
    ) -> Placement:
        """Counts a draw, and takes its keys."""
        if private.transforming() and private.is_mapping():
            raise refusal(function, "it is inside vmap")
        if cuda.is_capturing(device):
            raise refusal(function, "a CUDA graph would freeze the keys")
        if not shape:
            return Placement(function, beside_draw(self._keys(False), device)[0], (), None, (), ())
        mask = None if mask is None else (*[1] * (len(shape) - len(mask)), *mask)
        fit = self.layout.fit(function, shape, mask)
        if self.fits is not None:
            self.fits.append(fit)
        return sample_placement.place(
            function,
            self.layout,
            fit,
            shape,
            mask,
            lambda: self._keys(fit.holds != SHARED),
            lambda keys: beside_draw(keys, device),
        )

    def _keys(self, is_own: bool) -> Tensor:
        """Counts a draw, and gives a row of keys: one for each sample, or else the shared one."""
        number = draw_count.next_number(is_own)
        if torch.compiler.is_dynamo_compiling():
            return self._derive(is_own, number)
        with private.no_function_modes():
            return self._derive(is_own, number)

    def _derive(self, is_own: bool, number: int | Tensor) -> Tensor:
        return fold_in(self.own if is_own else self.shared[None], number)

    def geometry_for_entry(
        self, shape: Shape, mask: Any = None, is_attention: bool = False
    ) -> tuple[Window, Shape | None] | None:
        """The window and the mask with which the entry can make a draw, or None if it cannot."""
        layout = self.layout
        has_rows = is_attention or (layout.dim == 0 and layout.heads is None)
        if not (has_rows and shape and shape[0] == layout.count > 0):
            return None
        if layout.segments is not None or self.fits is not None:
            return None
        if mask is None:
            return sample_placement.geometry_of_rows(shape, None)
        is_plain = isinstance(mask, tuple | list) and set(map(type, mask)) == {int}
        return sample_placement.geometry_of_rows(shape, tuple(mask)) if is_plain else None

    def take(self, positions: int, gpu: int, capturing: bool) -> Tensor | None:
        """Counts a draw and gives its keys, once the entry has checked the draw."""
        if capturing:
            return None
        keys = fold_in(self.own, draw_count.count_draw(True))
        return keys if gpu < 0 else cuda.moved("per_sample", keys, torch.device("cuda", gpu))


batch_takers[SampleKeys] = SampleKeys.take


def _blocks() -> list[SampleKeys]:
    """The `per_sample` blocks, from the outermost, that have no `stock` block further in."""
    found: list[SampleKeys] = []
    for mode in overrides():
        if isinstance(mode, StockMode):
            found = []
        elif isinstance(mode.generator, SampleKeys):
            found.append(mode.generator)
    return [] if found and is_marked_stock() else found


def samples_of(generator: object = None) -> SampleKeys | None:
    """The samples to which a draw from this generator, and with no key, belongs, if it does."""
    if generator is None or generator is torch.default_generator:
        found = _blocks()
        return found[-1] if found else None
    return generator if isinstance(generator, SampleKeys) else None


def samples_for_entry(generator: object) -> SampleKeys | None:
    """As `samples_of`, but None if another library's mode must see the draw.

    torchrand's modes only look for stock's calls. So its own functions may turn them off, and offer
    a draw to the entry.
    """
    if not private.in_function_mode():
        return None
    are_ours = all([isinstance(mode, Override) for mode in private.function_modes()])
    return samples_of(generator) if are_ours else None


def refuse_samples(function: str, generator: object, reason: str) -> None:
    if samples_of(generator) is not None:
        raise refusal(function, reason)


def named_generator_error(function: str) -> SourceMismatch:
    return refusal(
        function,
        "it names a generator, so its values would depend on the batch. Leave the generator out, "
        "or if this is meant, make the call inside torchrand.stock()",
    )


def _is_per_sample(mode: Override) -> bool:
    return isinstance(mode.generator, SampleKeys)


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
