"""The positions of the stream that a draw used, and finding the draws that share some."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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

    def _position(self, index: Sequence[int]) -> int:
        strides = [math.prod(self.whole[i + 1 :]) for i in range(len(self.whole))]
        return sum(map(operator.mul, map(operator.add, self.start, index), strides))

    def span(self) -> tuple[int, int]:
        """The first position, and the one after the last."""
        return self._position([0] * len(self.size)), self._position([n - 1 for n in self.size]) + 1

    def runs(self, offset: int) -> Iterator[tuple[int, int]]:
        """The ranges of consecutive positions, in order."""
        cut = max([i for i, n in enumerate(self.size) if n != self.whole[i]], default=0)
        length = math.prod(self.size[cut:])
        for index in itertools.product(*map(range, self.size[:cut])):
            first = offset + self._position([*index, *[0] * (len(self.size) - cut)])
            yield first, first + length


class _Use(NamedTuple):
    """One key of one draw, with the span of its positions."""

    seed: int
    first: int
    end: int
    draw: int
    offset: int
    positions: Positions


def _uses(draw: int, keys: Iterable[Sequence[int]], positions: Positions) -> Iterator[_Use]:
    first, end = positions.span()
    for seed, signed in set(map(tuple, keys)):
        offset = signed % _STREAM
        yield _Use(seed, offset + first, offset + end, draw, offset, positions)
        if offset + end > _STREAM:  # the part that has wrapped round to position 0
            offset -= _STREAM
            yield _Use(seed, offset + first, offset + end, draw, offset, positions)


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
    pairs: set[tuple[int, int]] = set()
    earlier: list[_Use] = []  # those whose span reaches the present one's
    for use in sorted(each for draw in draws for each in _uses(*draw)):
        earlier = [each for each in earlier if each.seed == use.seed and each.end > use.first]
        for each in earlier:
            pair = min(each.draw, use.draw), max(each.draw, use.draw)
            if each.draw != use.draw and pair not in pairs and _share_a_position(each, use):
                pairs.add(pair)
        earlier.append(use)
    return sorted(pairs)
