"""Draws on a DTensor: each rank draws its own block through a window.

Ranks communicate only to agree on a default key, where several must draw the same values.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch, bad_type, bad_value
from .._arguments.memory import is_recorded
from .._arguments.shapes import Sizes, check_broadcasts
from .._arguments.window import Window
from .._sources.source import Keywords, Source
from .._torch import private
from .local import LocalDraw

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    # Importing torch's module is slow, and there is no DTensor until someone has.
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def refuse_blocks(function: str, window: object, *values: object) -> None:
    """Refuses a window or a DTensor, for a draw that is not elementwise and so has no blocks."""
    if window is not None:
        raise bad_value(function, "window", "be None: this draw is not elementwise", window)
    for value in values:
        if is_dtensor(value):
            raise TypeError(
                f"torchrand.{function} is not elementwise, so takes no DTensor: use full_tensor()"
            )


def _sharded_dims(function: str, tensor: Any) -> list[int | None]:
    """For each dimension of the mesh, the tensor's dimension that it shards."""
    for placement in tensor.placements:
        if placement.is_partial():
            needs = "be shards or replicas (redistribute it)"
            raise bad_value(function, "a DTensor's placements", needs, tensor.placements)
    return [None if p.is_replicate() else p.dim % tensor.dim() for p in tensor.placements]


class Block:
    """The part of a DTensor that this rank holds."""

    def __init__(self, function: str, tensor: DTensor) -> None:
        self.function, self.tensor, self.mesh = function, tensor, tensor.device_mesh
        self.dims = _sharded_dims(function, tensor)
        self.start, self.size = [0] * tensor.dim(), list(tensor.shape)
        place = self.mesh.get_coordinate()
        if place is None:
            raise bad_value(function, "a DTensor's mesh", "include this rank", self.mesh)
        splits = [private.sharding_split(p) for p in tensor.placements]
        for i in [i for late in (False, True) for i, n in enumerate(splits) if (n > 1) == late]:
            dim = self.dims[i]
            if dim is not None:
                self._check_split(i, dim, splits[i])
                share = -(-self.size[dim] // self.mesh.size(i))  # as torch.chunk has it
                skipped = min(share * place[i], self.size[dim])
                self.start[dim] += skipped
                self.size[dim] = min(share, self.size[dim] - skipped)
        if tuple(self.size) != tensor.to_local().shape:
            needs = f"have the shape {tuple(self.size)} that torch.chunk gives"
            raise bad_value(function, "this rank's shard", needs, tensor.to_local().shape)

    def _check_split(self, i: int, dim: int, split: int) -> None:
        later = math.prod(
            [self.mesh.size(j) for j, d in enumerate(self.dims) if j > i and d == dim]
        )
        if split > 1 and (split != later or self.tensor.shape[dim] % (split * self.mesh.size(i))):
            needs = "give each rank one block (redistribute it)"
            raise bad_value(self.function, "a DTensor's placements", needs, self.tensor.placements)

    def _keywords(self, source: Source, rows: Sizes) -> Keywords:
        """The generator, key and window of the local draw, whose leading rows are `rows`."""
        source.refuse_samples("it is on a DTensor")
        generator, key, window = source.keywords()
        if window is not None or isinstance(generator, list | tuple):
            raise SourceMismatch(
                f"torchrand.{self.function}: a DTensor takes no window or list of generators"
            )
        first = self.tensor.dim() - len(rows)
        if source.is_default():
            own = [first + i for i, n in enumerate(rows) if n == self.tensor.shape[first + i]]
            alike = [dim not in own for dim in self.dims]
            if self._has_others(alike):
                key = self.agreed(source.take_key(rows, rows, self.tensor.device), alike)
        elif key is not None:
            source.check_rows(rows)
            for dim in range(key.dim() - 1):
                if key.shape[dim] == self.tensor.shape[first + dim]:  # else the mask is shared
                    key = key.narrow(dim, self.start[first + dim], self.size[first + dim])
        return generator, key, Window(tuple(self.tensor.shape), tuple(self.start))

    def _has_others(self, along: Sequence[bool]) -> bool:
        sizes = [self.mesh.size(i) for i, is_along in enumerate(along) if is_along]
        return math.prod(sizes) > 1 and not self.tensor.is_meta

    def agreed(self, key: Tensor, along: Sequence[bool]) -> Tensor:
        """The key of the first rank along these dimensions of the mesh. Their seeds may differ."""
        if not self._has_others(along):
            return key
        module = sys.modules["torch.distributed.tensor"]
        placements = [module.Shard(0) if is_along else module.Replicate() for is_along in along]
        return module.DTensor.from_local(key[None], self.mesh, placements).full_tensor()[0]

    def draw(
        self,
        source: Source,
        rows: Sizes,
        operands: Mapping[str, object],
        target: Tensor | None,
        draw: LocalDraw,
    ) -> Tensor:
        """Draws this rank's block. A `target` is the DTensor that this is the block of."""
        keywords = self._keywords(source, rows)
        own = tuple([self.local(name, operand) for name, operand in operands.items()])
        if target is not None and not is_recorded([target, *operands.values()]):
            draw(own, keywords, self.tensor.to_local(), self.size)
            return self.written()
        result = self.wrap(draw(own, keywords, None, self.size))
        return result if target is None else target.copy_(result)

    def local(self, name: str, operand: object) -> Any:
        """The part of an operand, which broadcasts to the DTensor, that this block needs."""
        if not isinstance(operand, Tensor):
            return operand
        check_broadcasts(self.function, name, operand.shape, self.tensor.shape)
        shape, first = operand.shape, self.tensor.dim() - operand.dim()
        held = [0] * operand.dim()
        if is_dtensor(operand):
            operand, held = self._unwrap(name, operand, first)
        elif operand.requires_grad and torch.is_grad_enabled():
            raise bad_type(self.function, name, "a DTensor too, to get its whole gradient", operand)
        for dim, size in enumerate(shape):
            at = first + dim
            if size == self.tensor.shape[at] and operand.shape[dim] != self.size[at]:
                operand = operand.narrow(dim, self.start[at] - held[dim], self.size[at])
        return operand

    def _unwrap(self, name: str, operand: DTensor, first: int) -> tuple[Tensor, list[int]]:
        own, gradient = Block(self.function, operand), list(operand.placements)
        fits = own.mesh == self.mesh
        for i, dim in enumerate(own.dims if fits else []):
            if dim is not None:
                fits &= self.dims[i] == first + dim and own.start[dim] == self.start[first + dim]
                fits &= own.size[dim] == self.size[first + dim]
            elif self.dims[i] is not None:  # each rank finds a part of a replica's gradient
                gradient[i] = sys.modules["torch.distributed.tensor"].Partial()
        if not fits:
            needs = f"be replicated or placed as {self.tensor.placements}, on the same mesh"
            raise bad_value(self.function, name, needs, operand.placements)
        return operand.to_local(grad_placements=gradient), own.start

    def wrap(self, local: Tensor) -> Tensor:
        """The DTensor that is placed as this one, and holds `local` here."""
        like = self.tensor
        alike = local.stride() == like.to_local().stride()
        stride = like.stride() if alike else torch.empty(like.shape, device="meta").stride()
        return type(like).from_local(
            local if alike else local.contiguous(),
            self.mesh,
            like.placements,
            shape=like.shape,
            stride=stride,
        )

    def written(self) -> Tensor:
        """The DTensor, after its local tensor was changed."""
        torch.autograd.graph.increment_version(self.tensor)
        return self.tensor


def placed_like(function: str, target: Tensor | None, operands: Sequence[object]) -> DTensor | None:
    """The DTensor that a result is placed as, if any: the target, else the largest operand."""
    found = None
    for operand in operands:
        if is_dtensor(operand) and (found is None or operand.numel() > found.numel()):
            found = operand
    if target is None or not (found is not None or is_dtensor(target)):
        return found
    if not is_dtensor(target):
        raise bad_type(function, "the tensor that is written", "a DTensor too", target)
    return target
