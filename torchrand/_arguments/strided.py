"""Finds which of many strided sets may share a place, without trying every pair.

A set is a tensor's bytes in memory, or a window's positions in a stream.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_NO_PERIOD = 2**128


class Strided(NamedTuple):
    """`width` places from `first` on, repeated along each axis, which is a stride and a size."""

    first: int
    axes: Sequence[tuple[int, int]]
    width: int

    def span(self, period: int = _NO_PERIOD) -> int:
        """The places from its first to its last, ignoring the strides that `period` divides."""
        return self.width + sum(step * (size - 1) for step, size in self.axes if step % period)


def _groups(sets: Sequence[Strided], members: list[int], period: int) -> list[list[int]]:
    """Splits sets wherever their spans leave a gap, on a circle as long as the period."""
    groups: list[list[int]] = []
    begins, end = [], -1
    for begin, i in sorted((sets[i].first % period, i) for i in members):
        if begin >= end:
            groups.append([])
            begins.append(begin)
        groups[-1].append(i)
        end = max(end, begin + sets[i].span(period))
    joined = sum(begin + period < end for begin in begins[:-1])  # which the last reaches round to
    return [*groups[joined:-1], [i for group in (*groups[:joined], groups[-1]) for i in group]]


def near_pairs(sets: Sequence[Strided]) -> Iterator[tuple[int, int]]:
    """Pairs of indices, among which are all that overlap.

    The columns of a matrix all span most of it, but take turns within the stride of its rows. So
    sets are split by their spans, and then by their spans within each of their strides.
    """
    pending = [list(range(len(sets)))] if sets else []
    while pending:
        if len(members := pending.pop()) < 2:
            continue
        periods = _NO_PERIOD, *[step for step, _ in sets[members[0]].axes if step]
        splits = (_groups(sets, members, period) for period in periods)
        if groups := next((each for each in splits if len(each) > 1), None):
            pending += groups
        else:
            yield from _reaching(sets, members, periods)


def _reaching(
    sets: Sequence[Strided], members: list[int], periods: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """The pairs whose spans meet, within the period that they fill least."""
    start = min(sets[i].first for i in members)
    extent = max(sets[i].first + sets[i].span() for i in members) - start
    period = min(periods, key=lambda n: sum(sets[i].span(n) for i in members) / min(n, extent))
    spans = [(sets[i].first % period, min(sets[i].span(period), period), i) for i in members]
    spans += [(begin - period, span, i) for begin, span, i in spans if begin + span > period]
    reaching: list[tuple[int, int]] = []
    for begin, span, i in sorted(spans):
        reaching = [(end, j) for end, j in reaching if end > begin]
        yield from [(j, i) for _, j in reaching if j != i]
        reaching.append((begin + span, i))
