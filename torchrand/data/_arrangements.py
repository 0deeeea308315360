"""The orders that an epoch can have. docs/stream.md defines them.

Each is a function of an epoch, a first place in it and a count, and gives those samples' indices
and ids. None depends on what was asked before, or holds an index of the whole run.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._arguments.window import Window
from .._functions.factories import rand
from .._functions.permute import permute
from .._sources.keys import fold_in
from ._keys import ORDER, run_key

Chosen = tuple[list[int], list[int]]  # indices and ids
Arrangement = Callable[[int, int, int], Chosen]

_PLACES_AT_ONCE = 256  # which take little longer to permute than one does
_STEPS_SORTED_TOGETHER = 50


@functools.lru_cache(maxsize=1024)
def _permuted_stretch(
    seed: int, number: int, branch: int | None, length: int, stretch: int
) -> list[int]:
    key, first = run_key(seed, ORDER, number), stretch * _PLACES_AT_ONCE
    places = torch.arange(first, min(first + _PLACES_AT_ONCE, length), device="cpu")
    return permute(places, length, key=key if branch is None else fold_in(key, branch)).tolist()


class Permutation:
    """Each item once, and then again from the start. A `seed` of None leaves them in order."""

    def __init__(self, seed: int | None, length: int, branch: int | None = None) -> None:
        self.seed, self.length, self.branch = seed, length, branch

    def part(self, number: int, place: int, most: int) -> list[int]:
        """At least one value of permutation `number`, from this place on."""
        if self.seed is None:
            return [*range(place, min(place + most, self.length))]
        stretch, at = divmod(place, _PLACES_AT_ONCE)
        indices = _permuted_stretch(self.seed, number, self.branch, self.length, stretch)
        return indices[at : at + most]

    def __call__(self, epoch: int, first: int, count: int) -> Chosen:
        indices: list[int] = []
        ids: list[int] = []
        while len(ids) < count:
            repeats, place = divmod(first + len(ids), self.length)
            found = self.part(epoch, place, count - len(ids))
            indices += found
            ids += [index + repeats * self.length for index in found] if repeats else found
        return indices, ids


class Weighted:
    """Independent draws. `cumulative` has the running sums of the weights."""

    def __init__(self, seed: int, cumulative: Tensor, epoch_size: int) -> None:
        self.seed, self.cumulative, self.epoch_size = seed, cumulative, epoch_size
        self.total = float(cumulative[-1])

    def __call__(self, epoch: int, first: int, count: int) -> Chosen:
        key, window = run_key(self.seed, ORDER, epoch), Window((self.epoch_size,), (first,))
        units = rand(count, dtype=torch.float64, device="cpu", key=key, window=window)
        # A product may round up to the total, which is past the last item that has any weight.
        points = (units * self.total).clamp_(max=math.nextafter(self.total, 0))
        indices = torch.searchsorted(self.cumulative, points, right=True).tolist()
        length = len(self.cumulative)
        return indices, [(index + at * length) % 2**63 for at, index in enumerate(indices, first)]


class Mixed:
    """Sources that take turns by their shares, each going through its own permutations."""

    def __init__(
        self, seed: int | None, sizes: Sequence[int], shares: Sequence[int], epoch_size: int
    ) -> None:
        self.orders = [Permutation(seed, size, source) for source, size in enumerate(sizes)]
        self.starts = [*itertools.accumulate(sizes, initial=0)]
        self.shares_before = [*itertools.accumulate(shares, initial=0)]
        self.epoch_size = epoch_size

    def _source_at(self, position: int) -> tuple[int, int]:
        """The source of a sample of the run, and how many that source has given before it.

        The sources are halved again and again. Each halving deals its samples between its halves,
        and is never half a sample from their shares. So the errors add up to less than its depth.
        """
        before, low, high = self.shares_before, 0, len(self.orders)
        while high - low > 1:
            middle = (low + high) // 2
            left, both = before[middle] - before[low], before[high] - before[low]
            dealt, rest = divmod(position * left + both // 2, both)
            if rest + left >= both:
                position, high = dealt, middle
            else:
                position, low = position - dealt, middle
        return low, position

    def __call__(self, epoch: int, first: int, count: int) -> Chosen:
        indices, ids, start = [], [], epoch * self.epoch_size + first
        for source, number in map(self._source_at, range(start, start + count)):
            passes, place = divmod(number, self.orders[source].length)
            indices.append(self.starts[source] + self.orders[source].part(passes, place, 1)[0])
            ids.append((indices[-1] + passes * self.starts[-1]) % 2**63)
        return indices, ids


class Grouped:
    """Another order, sorted by length within windows of some steps, which are then shuffled."""

    def __init__(
        self, base: Arrangement, seed: int | None, lengths: Tensor, step_size: int, epoch_size: int
    ) -> None:
        self.base, self.seed, self.lengths = base, seed, lengths
        self.step_size, self.epoch_size = step_size, epoch_size
        self.size = _STEPS_SORTED_TOGETHER * step_size
        self.last: dict[tuple[int, int], Tensor] = {}

    def _window(self, epoch: int, window: int) -> Tensor:
        """Its indices and ids, as two rows."""
        first = window * self.size
        found = self.base(epoch, first, min(self.size, self.epoch_size - first))
        chosen = torch.tensor(found, device="cpu")
        steps = self.lengths[chosen[0]].argsort(stable=True).view(-1, self.step_size)
        order = Permutation(self.seed, len(steps), -1 - window).part(epoch, 0, len(steps))
        return chosen[:, steps[order].flatten()]

    def __call__(self, epoch: int, first: int, count: int) -> Chosen:
        """The samples are of one step, and so of one window."""
        window, at = divmod(first, self.size)
        if (epoch, window) not in self.last:
            self.last = {(epoch, window): self._window(epoch, window)}
        indices, ids = self.last[epoch, window][:, at : at + count].tolist()
        return indices, ids
