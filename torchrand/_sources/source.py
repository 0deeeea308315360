"""Where a draw's randomness comes from: a key, a generator, a sample, or torch's default generator.

`parse_source` turns the keywords `generator`, `key` and `window` into a Source, which has a
subclass for each kind. Taking its key moves a generator, so that is a draw's last step before the
operator.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch, bad_value
from .._arguments.shapes import Sizes
from .._arguments.window import Window, mask_rows, unpack_window
from .._kernels import cuda
from .._torch import private
from . import draw_count, replay
from .cuda_graphs import beside_draw
from .fresh_keys import Generators, check_generator, default_key, key_from_torch, stack_keys
from .generator import Generator
from .keys import as_key, check_key_batch
from .layouts import refusal
from .overrides import overriding_generator
from .placement import Placement
from .sample_keys import SampleKeys, named_generator_error, samples_of
from .tracing import held

__all__ = ["AnyGenerator", "Generators", "Source", "parse_source"]

# Inside torchrand, the samples of a `per_sample` block travel as a draw's `generator`.
AnyGenerator = Generators | SampleKeys | None
Keywords = tuple[AnyGenerator, Tensor | None, Window | None]


class Source:
    """The default source, and what all kinds share. `function` is the name that errors carry."""

    samples: SampleKeys | None = None
    whole: Sizes | None
    start: Sizes | None

    def __init__(
        self, function: str, generator: AnyGenerator, key: Tensor | None, window: Window | None
    ) -> None:
        self.function, self.generator, self.key, self.window = function, generator, key, window
        self.whole, self.start = unpack_window(function, window)

    def keywords(self) -> Keywords:
        """The generator, key and window, with which to hand the draw to another function."""
        return self.generator, self.key, self.window

    def is_default(self) -> bool:
        return self.generator is None and self.key is None

    def batch(self) -> tuple[int, ...]:
        """The shape of the rows that each have their own stream."""
        return ()

    def check_rows(self, rows: Sizes) -> None:
        """Checks the batch against a draw's leading dimensions."""

    def refuse_samples(self, reason: str) -> None:
        """Raises inside `per_sample`, for a draw that cannot be the sample's own."""
        if self.samples is not None:
            raise refusal(self.function, reason)

    def rows_of(self, shape: Sizes, mask: Sizes | None = None) -> Sizes:
        """Checks the window and the mask, and gives the shape of this block's part of the mask."""
        return mask_rows(self.function, shape, mask, self.whole, self.start)

    def _whole_of(self, shape: Sizes, mask: Sizes | None) -> Sizes:
        return (self.whole or shape) if mask is None else mask

    def place(self, shape: Sizes, device: torch.device, mask: Sizes | None = None) -> Placement:
        """Takes the key of an elementwise draw."""
        key = self.take_key(self.rows_of(shape, mask), self._whole_of(shape, mask), device)
        return Placement(self.function, key, shape, mask, self.whole, self.start)

    def skip(self, shape: Sizes, device: torch.device, mask: Sizes | None = None) -> None:
        """Moves on as `place` would. That is allowed even where vmap forbids randomness."""
        self.check_rows(self.rows_of(shape, mask))
        mapped = not (private.transforming() and private.vmap_forbids_randomness())
        self._next_key(self._whole_of(shape, mask), device, mapped)

    def take_key(self, rows: Sizes, whole: Sizes, device: torch.device) -> Tensor:
        """The key of a draw with these leading rows, and a position for each element of `whole`."""
        self.check_rows(rows)
        return beside_draw(self._next_key(whole, device, True), device)

    def _next_key(self, whole: Sizes, device: torch.device, mapped: bool) -> Tensor:
        """Unless `mapped`, all the rows of a vmap get one key, whatever its randomness."""
        return default_key(device, mapped, math.prod(whole))

    def _refuse_freezing(self, device: torch.device, *held: torch.device) -> None:
        if cuda.is_capturing(device) and any(each.type != "cuda" for each in held):
            raise cuda.frozen_error(self.function)


class _FromKey(Source):
    key: Tensor

    def batch(self) -> tuple[int, ...]:
        return tuple(self.key.shape[:-1])

    def check_rows(self, rows: Sizes) -> None:
        check_key_batch(self.function, self.key.shape, rows)

    def _next_key(self, whole: Sizes, device: torch.device, mapped: bool) -> Tensor:
        self._refuse_freezing(device, self.key.device)
        return held(self.key)


def _reserve(
    generator: Generator | torch.Generator, shape: Sizes, device: torch.device, mapped: bool
) -> Tensor:
    if isinstance(generator, Generator):
        return generator._reserve(math.prod(shape), mapped)
    return key_from_torch(generator, device, mapped, math.prod(shape))


class _FromNamed(Source):
    def take_key(self, rows: Sizes, whole: Sizes, device: torch.device) -> Tensor:
        if samples_of() is not None:
            raise named_generator_error(self.function)
        return super().take_key(rows, whole, device)


class _FromGenerator(_FromNamed):
    generator: Generator | torch.Generator

    def _next_key(self, whole: Sizes, device: torch.device, mapped: bool) -> Tensor:
        self._refuse_freezing(device, self.generator.device)
        return _reserve(self.generator, whole, device, mapped)


class _FromList(_FromNamed):
    generator: Sequence[Generator | torch.Generator]

    def batch(self) -> tuple[int, ...]:
        return (len(self.generator),)

    def check_rows(self, rows: Sizes) -> None:
        if tuple(rows)[:1] != self.batch():
            needs = f"list one generator for each row of the shape {tuple(rows)}"
            fault = bad_value(self.function, "generator", needs, len(self.generator))
            raise SourceMismatch(str(fault))

    def _next_key(self, whole: Sizes, device: torch.device, mapped: bool) -> Tensor:
        self._refuse_freezing(device, *[each.device for each in self.generator])
        return stack_keys([_reserve(each, whole[1:], device, mapped) for each in self.generator])


class _FromSamples(Source):
    samples: SampleKeys

    def __init__(self, function: str, samples: SampleKeys, window: Window | None) -> None:
        super().__init__(function, samples, None, window)
        self.samples = samples

    def place(self, shape: Sizes, device: torch.device, mask: Sizes | None = None) -> Placement:
        if self.window is not None:
            raise refusal(self.function, "it has a window")
        return self.samples.place(self.function, shape, device, mask)

    def skip(self, shape: Sizes, device: torch.device, mask: Sizes | None = None) -> None:
        draw_count.next_number()

    def take_key(self, rows: Sizes, whole: Sizes, device: torch.device) -> Tensor:
        raise refusal(self.function, "it is not elementwise, so give it a key")


def parse_source(
    function: str, generator: AnyGenerator, key: Tensor | None, window: Window | None = None
) -> Source:
    """Checks a draw's three keywords. It moves nothing."""
    if key is not None:
        if generator is not None:
            raise ValueError(f"torchrand.{function}: give generator or key, not both")
        return _FromKey(function, None, as_key(function, "key", key), window)
    samples = samples_of(generator)
    if samples is not None:
        return _FromSamples(function, samples, window)
    if generator is None:
        generator = overriding_generator()
        if generator is not None and not torch.compiler.is_dynamo_compiling():
            replay.note_draw_in_block()
    if generator is None:
        return Source(function, None, None, window)
    check_generator(function, generator)
    kind = _FromList if isinstance(generator, (list, tuple)) else _FromGenerator
    return kind(function, generator, None, window)
