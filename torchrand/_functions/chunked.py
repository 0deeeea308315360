"""Runs a large draw on rows a few rows at a time, so that its float64 temporaries stay small.

Each piece is a window of the one draw, so the values do not depend on the pieces. Backward draws
each piece again.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._arguments.memory import is_concrete, is_recorded
from .._arguments.tensors import PLAIN_TYPES
from .._arguments.window import Window
from .._operators.launch import key_tensor
from .._operators.saved import keep, restore
from .._record.listening import unlisted
from .._sources.source import Source
from .._torch import compiler, private

# draw(shape, generator, key, window, *inputs), whose inputs broadcast to the shape.
RowDraw = Callable[..., Tensor]
Rows = tuple[int, int]  # the first of a piece, and how many it has

_MOST_PIECES = 64
_LEAST_ELEMENTS = {"cpu": 2**15, "cuda": 2**20}  # below these, a piece's calls cost too much


def suits_pieces(
    shape: Sequence[int],
    classes: int,
    device: torch.device,
    inputs: Sequence[Tensor],
    source: Source,
) -> bool:
    """Whether the draw is large and eager. A tracer, transform or subclass must see it whole."""
    return (
        not torch.compiler.is_compiling()
        and compiler.is_known(math.prod(shape) > _LEAST_ELEMENTS.get(device.type, sys.maxsize))
        and not (compiler.is_tracing() or private.jit_tracing() or private.in_forward_mode())
        and math.prod(shape) > shape[classes]
        and all(type(x) in PLAIN_TYPES and is_concrete(x) for x in inputs)
        and source.samples is None
    )


def in_pieces(
    draw: RowDraw, out: Tensor, classes: int, inputs: Sequence[Tensor], source: Source
) -> Tensor:
    """Fills the new tensor `out`, whose dimension `classes` is never cut, from checked inputs."""
    if is_recorded(inputs):  # the caller may change them before backward
        inputs = [x.clone() for x in inputs]
    placed = source.place(out.shape, out.device)
    along = max((dim for dim in range(out.dim()) if dim != classes), key=out.size)
    out = _InPieces.apply(_Cut(draw, out.shape, along, out.device), [out], placed.key, *inputs)
    return placed.listed(out)


@dataclass(frozen=True)
class _Cut:
    draw: RowDraw
    shape: torch.Size
    dim: int
    device: torch.device

    def ranges(self) -> Iterator[Rows]:
        size, elements = self.shape[self.dim], self.shape.numel()
        most = max(elements // _MOST_PIECES, _LEAST_ELEMENTS[self.device.type])
        step = max(most * size // elements, 1)
        return ((start, min(step, size - start)) for start in range(0, size, step))

    def piece_of(self, x: Tensor, rows: Rows) -> Tensor:
        dim = self.dim - len(self.shape) + x.dim()
        return x if dim < 0 or x.shape[dim] == 1 else x.narrow(dim, *rows)

    def drawn(self, rows: Rows, key: Tensor, pieces: Sequence[Tensor]) -> Tensor:
        shape, start = list(self.shape), [0] * len(self.shape)
        start[self.dim], shape[self.dim] = rows
        if self.dim < key.dim() - 1:
            key = key.narrow(self.dim, *rows)
        with unlisted():
            return self.draw(shape, None, key, Window(self.shape, start), *pieces)


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cut: _Cut, outs: list[Tensor], key: Tensor, *inputs: Tensor) -> Tensor:
        out = outs.pop()  # in a list, or autograd would take it for an input
        for rows in cut.ranges():
            pieces = [cut.piece_of(x, rows) for x in inputs]
            cut.piece_of(out, rows).copy_(cut.drawn(rows, key, pieces))
        if any(ctx.needs_input_grad):
            ctx.cut, ctx.key = cut, keep(key.clone())
            ctx.save_for_backward(*inputs)
            # A saved-tensor hook may give these copies to others, or give backward other tensors.
            ctx.private = [] if private.saved_tensor_hooks(True) else [*map(weakref.ref, inputs)]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cut, key, inputs = ctx.cut, key_tensor(restore(ctx.key, grad)), ctx.saved_tensors
        needed = [i for i, needs in enumerate(ctx.needs_input_grad[3:]) if needs]
        again = torch.is_grad_enabled()
        # An input is a private copy. Once no one will read it again, its gradient takes its place.
        may_overwrite = not (again or private.keeps_graph() or private.is_special(grad))
        found: dict[int, Tensor] = {}
        for rows in cut.ranges():
            with torch.inference_mode(False), torch.enable_grad():
                # The gradient of an input that every piece shares is summed in float64.
                pieces = [cut.piece_of(x, rows) for x in inputs]
                pieces = [x.double() if x is inputs[i] else x for i, x in enumerate(pieces)]
                drawn = cut.drawn(rows, key, pieces)
            wanted = [pieces[i] for i in needed]
            parts = torch.autograd.grad(drawn, wanted, cut.piece_of(grad, rows), create_graph=again)
            for i, part in zip(needed, parts, strict=True):
                if part.shape == inputs[i].shape:
                    found[i] = found.get(i, 0) + part
                    continue
                if i not in found:
                    x = inputs[i]
                    is_free = may_overwrite and any(x is copy() for copy in ctx.private)
                    found[i] = x.detach() if is_free else part.new_empty(x.shape)
                cut.piece_of(found[i], rows).copy_(part)
        return None, None, None, *map(found.get, range(len(inputs)))
