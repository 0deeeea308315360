"""The positions of the stream that a draw used, and finding the draws that share some."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._arguments.strided import Strided, near_pairs

_STREAM = 2**64  # positions, after which an offset wraps round


class Positions(NamedTuple):
    """The block of `size` at `start`, in a row-major `whole` that begins at a key's offset."""

    size: tuple[int, ...]
    whole: tuple[int, ...]
    start: tuple[int, ...]

    @staticmethod
    def of(
        batch: int,
        size: Sequence[int],
        mask: Sequence[int] | None = None,
        whole: Sequence[int] | None = None,
        start: Sequence[int] | None = None,
    ) -> Positions:
        """What each key serves, for keys with `batch` dimensions and an operator's geometry."""
        axes = list(zip(size, whole or size, start or [0] * len(size), strict=True))
        if mask is not None:
            own = zip(mask, axes[len(axes) - len(mask) :], strict=True)
            axes = [(1, 1, 0) if length == 1 else axis for length, axis in own]
        return Positions(*[tuple(axis[i] for axis in axes[batch:]) for i in range(3)])

    def _strides(self) -> list[int]:
        return [math.prod(self.whole[i + 1 :]) for i in range(len(self.whole))]

    def _position(self, index: Sequence[int]) -> int:
        return sum(map(operator.mul, map(operator.add, self.start, index), self._strides()))

    def strided(self, offset: int) -> Strided:
        axes = [axis for axis in zip(self._strides(), self.size, strict=True) if axis[1] > 1]
        return Strided(offset + self._position([0] * len(self.size)), axes, 1)

    def runs(self, offset: int) -> Iterator[tuple[int, int]]:
        """The ranges of consecutive positions, in order."""
        cut = max([i for i, n in enumerate(self.size) if n != self.whole[i]], default=0)
        length = math.prod(self.size[cut:])
        for index in itertools.product(*map(range, self.size[:cut])):
            first = offset + self._position([*index, *[0] * (len(self.size) - cut)])
            yield first, first + length


class _Use(NamedTuple):
    """One key of one draw."""

    draw: int
    offset: int
    positions: Positions


def _share_a_position(one: _Use, other: _Use) -> bool:
    theirs = other.positions.runs(other.offset)
    first, end = next(theirs)
    for own_first, own_end in one.positions.runs(one.offset):
        while end <= own_first:
            if (following := next(theirs, None)) is None:
                return False
            first, end = following
        if first < own_end:
            return True
    return False


def overlapping(
    draws: Iterable[tuple[int, Iterable[Sequence[int]], Positions]],
) -> list[tuple[int, int]]:
    """The pairs of numbers that share a position, from each draw's number, keys and positions."""
    by_seed: dict[int, list[_Use]] = collections.defaultdict(list)
    for draw, keys, positions in draws:
        block = positions.strided(0)
        end = block.first + block.span()
        for seed, signed in set(map(tuple, keys)):
            by_seed[seed].append(_Use(draw, offset := signed % _STREAM, positions))
            if offset + end > _STREAM:  # the part that has wrapped round to position 0
                by_seed[seed].append(_Use(draw, offset - _STREAM, positions))
    pairs: set[tuple[int, int]] = set()
    for uses in [uses for uses in by_seed.values() if len(uses) > 1]:
        for i, j in near_pairs([use.positions.strided(use.offset + _STREAM) for use in uses]):
            pair = min(uses[i].draw, uses[j].draw), max(uses[i].draw, uses[j].draw)
            if pair[0] != pair[1] and pair not in pairs and _share_a_position(uses[i], uses[j]):
                pairs.add(pair)
    return sorted(pairs)
