"""Several data sets, each with its share of a run."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NoReturn

from torch import Tensor
from torch.utils.data import Dataset

from .._arguments.errors import OutOfRange, bad_type, bad_value
from .._arguments.numbers import as_integer
from ._datasets import as_positive, length_of, read_item
from ._tables import as_weights

_FUNCTION = "data.Mixture"


class Mixture(Dataset[Any]):
    """A data set for `DataLoader` in which each source has a fixed share of the samples.

    Any stretch of the run has each source's share, to within as many samples as there are sources.
    A source gives all its items before it repeats one, across epochs too. An index, as in
    `samples.indices`, counts through the sources' items in turn. Only that loader can read it.

    Args:
        datasets: The sources, which are indexed and have lengths.
        weights: Each source's share of the samples, in any unit. One of 0 leaves its source out.
        length: The samples in an epoch.

    Example:
        >>> mixture = tr.data.Mixture([range(100), range(-3, 0)], [3, 1], length=8)
        >>> batch, samples = next(iter(tr.data.DataLoader(mixture, 8, seed=0)))
        >>> sorted(mixture.locate(index)[0] for index in samples.indices)
        [0, 0, 0, 0, 0, 0, 1, 1]
    """

    def __init__(
        self, datasets: Sequence[Any], weights: Sequence[float] | Tensor, *, length: int
    ) -> None:
        if not isinstance(datasets, list | tuple):
            raise bad_type(_FUNCTION, "datasets", "a list or tuple of data sets", datasets)
        if not datasets:
            raise bad_value(_FUNCTION, "datasets", "have a source", datasets)
        for i, each in enumerate(datasets):
            if isinstance(each, Mixture):
                raise bad_type(_FUNCTION, f"datasets[{i}]", "a plain data set", each)
        self.datasets, self.length = [*datasets], as_positive(_FUNCTION, "length", length)
        self.sizes = [length_of(_FUNCTION, f"datasets[{i}]", x) for i, x in enumerate(datasets)]
        self.starts = [*itertools.accumulate(self.sizes, initial=0)]
        self.weights = as_weights(_FUNCTION, weights, len(datasets), "sources").tolist()

    def _shares(self) -> list[int]:
        """The smallest integers that are exactly in the weights' proportions, which are binary."""
        exact = [*map(Fraction, self.weights)]
        unit = Fraction(math.gcd(*[x.numerator for x in exact]), max(x.denominator for x in exact))
        return [int(each / unit) for each in exact]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns the number of an index's source, and its index in that source."""
        index = as_integer(_FUNCTION, "index", index)
        if not 0 <= index < self.starts[-1]:
            raise OutOfRange(
                f"torchrand.{_FUNCTION}: index must be in [0, {self.starts[-1]}), got {index}"
            )
        source = bisect.bisect_right(self.starts, index) - 1
        return source, index - self.starts[source]

    def __len__(self) -> int:
        return self.length

    def _read(self, index: int) -> Any:
        source, own = self.locate(index)
        return read_item(self.datasets[source], own)

    def __getitem__(self, index: int) -> NoReturn:
        """Another loader, or a data set around this one, would take no notice of the weights."""
        raise TypeError(
            f"torchrand.{_FUNCTION}: only torchrand.data.DataLoader follows a mixture's weights. "
            "Give it the mixture itself, and split or validate on the sources"
        )
