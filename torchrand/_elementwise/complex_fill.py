"""A complex fill, which is a real one with one more axis, as in `torch.view_as_real`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._arguments.memory import as_initialiser, check_writable, is_concrete
from .._arguments.shapes import Shape
from .._arguments.window import Window
from .._record.listening import listed_as
from .._sources.source import Keywords, Source
from .fill_operators import Param
from .local import LocalDraw

OfParts = Callable[..., Sequence[Param]]


def _keywords_of_parts(source: Source, shape: Shape, device: torch.device) -> Keywords:
    """The source of the real draw, arranged so that its extra axis is not taken for a batch."""
    source.check_rows(source.rows_of(shape))
    (generator, key, window), samples = source.keywords(), source.samples
    if samples is not None and not shape:
        generator, key = None, source.place(shape, device).key
    elif samples is not None:
        samples.layout.fit(source.function, shape)  # so that an error has the caller's shape
        dim, rank = samples.layout.dim, len(shape)
        generator = samples.along(dim % rank if -rank <= dim < rank else rank + 1)
    if source.whole is not None and source.start is not None:
        window = Window((*source.whole, 2), (*source.start, 0))
    return generator, key, window


def draw_complex(
    source: Source,
    params: Sequence[Param],
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    target: Tensor | None,
    draw: LocalDraw,
) -> Tensor:
    """Draws a new tensor, or fills `target`, from the checked parameters of the parts."""
    if target is not None:
        if is_concrete(target) and target.is_conj():
            fault = "the output is a conjugated view: clone it first"
            raise ValueError(f"torchrand.{source.function}: {fault}")
        check_writable(source.function, target)
    own = tuple([x.unsqueeze(-1) if isinstance(x, Tensor) else x for x in params])
    keywords = _keywords_of_parts(source, shape, device)
    with listed_as(shape=shape, dtype=dtype):
        if target is None:
            result = torch.view_as_complex(draw(own, keywords, None, (*shape, 2)))
            has_tensors = any([isinstance(x, Tensor) for x in own])
            return result if has_tensors else result.detach()  # which autograd takes for no view
        with as_initialiser(target):
            draw(own, keywords, torch.view_as_real(target), None)
    return target
