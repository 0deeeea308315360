"""Weights, lengths and mixtures: their laws, their definitions, and one run for any batching."""

import bisect
import itertools
import json
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from data_sets import Noisy
from frozen_cases import FIXTURES, digest
from helpers import KEY, assert_same
from loaders import WORKERS, loader, rows
from scipy import stats

import torchrand as tr
from torchrand.data import DataLoader, Mixture

pytestmark = pytest.mark.filterwarnings("error:torchrand", "ignore:This DataLoader will create")
WEIGHTS, LENGTHS = [i % 4 + 0.5 * (i % 3) for i in range(30)], [7 * i % 11 for i in range(30)]
MIXTURE = Mixture([Noisy(20), Noisy(3), Noisy(7)], [0.5, 0.2, 0.3], length=21)
KINDS = {
    "weights": {"weights": WEIGHTS},
    "lengths": {"lengths": LENGTHS},
    "weights and lengths": {"weights": WEIGHTS, "lengths": LENGTHS},
    "mixture": {"dataset": MIXTURE},
    "mixture and lengths": {"dataset": MIXTURE, "lengths": LENGTHS},
    "mixture in order": {"dataset": MIXTURE, "shuffle": False, "drop_last": False},
    "lengths and drop_last": {"lengths": LENGTHS, "drop_last": True},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def order(each, epochs=1, name="indices"):
    return [x for _ in range(epochs) for _, samples in each for x in getattr(samples, name)]


def key(epoch):
    return tr.fold_in(tr.key(3), 4 * epoch)


@each_kind
def test_any_batch_size_workers_ranks_and_resume(kind):
    expected = rows(loader(8, **kind))
    assert len(expected[:, 1:].unique()) == expected[:, 1:].numel()
    assert_same(rows(*[loader(1, rank=r, num_replicas=4, **kind) for r in range(4)]), expected)
    assert_same(rows(loader(2, **kind, **WORKERS[0])), expected)
    first, resumed = loader(4, **kind), loader(2, **kind)
    list(itertools.islice(first, 3))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    stored = pickle.dumps(resumed)
    assert_same(rows(resumed), expected[12:])
    assert_same(rows(pickle.loads(stored)), expected[12:])
    assert b"torchrand.data._" not in stored


def orders_and_states():
    def described(each):
        state, indices, ids = each.state_dict(), order(each, 3), order(each, 3, "ids")
        return {"state": state, "order": digest(torch.tensor([indices, ids]))}

    found = {name: described(loader(**kind)) for name, kind in KINDS.items()}
    long = DataLoader(range(999), 4, seed=3, lengths=[i * i % 97 for i in range(999)])
    return found | {"several windows": described(long)}


def test_the_stored_orders_and_states():
    assert orders_and_states() == json.loads((FIXTURES / "orders.json").read_text())


def test_a_state_notices_other_weights_lengths_and_sources():
    others = [
        {},
        {"weights": [*WEIGHTS[:-1], 9]},
        {"lengths": WEIGHTS},
        {"lengths": LENGTHS[::-1]},
        *({"dataset": x} for x in (Noisy(21), Mixture(MIXTURE.datasets, [5, 3, 2], length=21))),
        {"dataset": Mixture([Noisy(19), Noisy(4), Noisy(7)], MIXTURE.weights, length=21)},
    ]
    loaders = [loader(**kind) for kind in [*KINDS.values(), *others]]
    for first, second in itertools.permutations(loaders, 2):
        if not (first.drop_last or second.drop_last):
            with pytest.raises(ValueError, match=r"other weights|state's (length|shuffle)"):
                first.load_state_dict(second.state_dict())
    for same in np.array(WEIGHTS[::-1])[::-1], torch.tensor(WEIGHTS) * 2, tuple(WEIGHTS):
        assert loader(weights=same).state_dict() == loaders[0].state_dict()


# Weights


def test_weights_are_as_documented():
    sums = [*itertools.accumulate(w / max(WEIGHTS) for w in WEIGHTS)]
    each = loader(weights=WEIGHTS)
    for epoch in range(2):
        units = tr.rand(32, dtype=torch.float64, key=key(epoch)).tolist()
        assert order(each) == [bisect.bisect_right(sums, u * sums[-1]) for u in units]


@pytest.mark.parametrize("scale", [1, 1e307, 1e-320])
def test_the_law_of_weights(scale):
    weights = np.array([0, 1, 0, 2, 7, 0.5, 0])
    given = torch.tensor(weights * scale)
    each = DataLoader(range(7), 20_000, seed=1, weights=given)
    assert_same(given, torch.tensor(weights * scale))
    indices, later, is_drawn = np.array(order(each)), np.array(order(each)), weights > 0
    chances = weights[is_drawn] / weights.sum()
    assert is_drawn[indices].all() and len(set(order(each, 1, "ids"))) == 20_000
    for first, second in (indices[::2], indices[1::2]), (indices, later):
        pairs = np.bincount(7 * first + second, minlength=49).reshape(7, 7)[is_drawn][:, is_drawn]
        expected = np.outer(chances, chances) * len(first)
        assert stats.chisquare(pairs.ravel(), expected.ravel()).pvalue > 1e-3


# Lengths


def test_lengths_are_as_documented():
    lengths = [i * i % 97 for i in range(999)]
    plain, grouped = (DataLoader(range(999), 8, seed=3, lengths=x) for x in (None, lengths))
    for epoch in range(2):
        base, expected = order(plain), []
        for window, first in enumerate(range(0, 1000, 400)):
            ranked = sorted(base[first : first + 400], key=lengths.__getitem__)
            steps = tr.randperm(len(ranked) // 8, key=tr.fold_in(key(epoch), -1 - window))
            expected += torch.tensor(ranked).view(-1, 8)[steps].flatten().tolist()
        assert order(grouped) == expected


def test_lengths_cut_the_padding_and_keep_the_steps_shuffled():
    lengths = tr.randint(5, 201, (4000,), key=KEY)
    steps = lengths[order(DataLoader(range(4000), 8, seed=0, lengths=lengths))].view(-1, 8)
    assert 1 - steps.sum() / (8 * steps.amax(1).sum()) < 0.05
    assert abs(stats.spearmanr(steps[:-1, 0], steps[1:, 0]).statistic) < 0.15


# Mixtures


def sources_of(mixture, each, epochs):
    return [mixture.locate(index) for index in order(each, epochs)]


def test_a_mixture_is_as_documented():
    def turns(weights, sources, count):
        """The sources of the first `count` samples."""
        if len(sources) == 1 or count == 0:
            return sources * count
        halves = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        left, both = (sum(Fraction(weights[s]) for s in each) for each in (halves[0], sources))
        dealt = [math.floor(n * left / both + Fraction(1, 2)) for n in range(count + 1)]
        own = (
            iter(turns(weights, halves[0], dealt[-1])),
            iter(turns(weights, halves[1], count - dealt[-1])),
        )
        return [next(own[a == b]) for a, b in itertools.pairwise(dealt)]

    for weights in [0.5, 0.2, 0.3], [1, 1, 1], [3, 0, 4]:
        mixture, given = Mixture(MIXTURE.datasets, weights, length=21), [0, 0, 0]
        found = sources_of(mixture, loader(dataset=mixture), 4)
        assert [source for source, _ in found] == turns(weights, [0, 1, 2], 96)
        for source, index in found:
            passes, place = divmod(given[source], size := mixture.sizes[source])
            assert index == tr.randperm(size, key=tr.fold_in(key(passes), source))[place]
            given[source] += 1


@pytest.mark.parametrize("count", [1, 2, 3, 7, 40])
def test_any_stretch_has_each_share_and_no_item_repeats_early(count):
    weights = tr.exponential(1.0, (count,), key=tr.key(count), dtype=torch.float64) ** 3
    sizes = tr.randint(1, 300, (count,), key=KEY).tolist()
    mixture = Mixture([range(size) for size in sizes], weights, length=500)
    each = DataLoader(mixture, 64, seed=0)
    found = torch.tensor(sources_of(mixture, each, 4))
    counts = torch.nn.functional.one_hot(found[:, 0], count).cumsum(0)
    ahead = counts - torch.arange(1, len(found) + 1)[:, None] * weights / weights.sum()
    assert (ahead.amax(0).clamp(min=0) - ahead.amin(0).clamp(max=0)).max() < count
    for source, size in enumerate(sizes):
        for one_pass in found[found[:, 0] == source, 1].split(size):
            assert len(one_pass.unique()) == len(one_pass)
    assert len(set(order(each, 1, "ids"))) == 512


def test_a_huge_mixture():
    mixture = Mixture([range(10**12), range(-5, 0)], [3, 1], length=10**10)
    each = DataLoader(mixture, 8, seed=0)
    each.seek(10**11)
    batch, samples = next(iter(each))
    assert batch.tolist() == [
        mixture.datasets[s][i] for s, i in map(mixture.locate, samples.indices)
    ]
    assert int((batch < 0).sum()) == 2 and samples.epoch == 80


def test_a_source_is_read_as_torch_reads_it():
    class Doubling(list):
        def __getitems__(self, indices):
            return [2 * self[i] for i in indices]

    mixture = Mixture([Doubling([5]), [1]], [1, 1], length=2)
    assert sorted(next(iter(DataLoader(mixture, 2, seed=0)))[0].tolist()) == [1, 10]


def test_nothing_else_takes_a_mixture():
    wrapped = torch.utils.data.Subset(MIXTURE, range(8)), MIXTURE + Noisy()
    for each in MIXTURE, torch.utils.data.DataLoader(MIXTURE), *(loader(4, x) for x in wrapped):
        with pytest.raises(TypeError, match="follows a mixture's weights"):
            list(each)
    with pytest.raises(IndexError, match="30"):
        MIXTURE.locate(30)


BAD_TABLES = [
    *([1, 2, x] for x in (-1, math.nan, math.inf, "a", None, 1j)),
    *([1, 2], [[1, 2, 3]], 3, "abc", {0: 1, 1: 1, 2: 1}, {1, 2, 3}, [[1], [1, 2], [3]]),
    *(torch.ones(3, dtype=torch.cfloat), np.ones(3, complex), np.array(["a"] * 3), torch.ones(())),
]


@pytest.mark.parametrize("table", BAD_TABLES, ids=str)
def test_bad_weights_and_lengths(table):
    for name in "weights", "lengths":
        with pytest.raises((TypeError, ValueError), match=f"DataLoader: {name} must"):
            DataLoader(range(3), 1, seed=0, **{name: table})
    with pytest.raises((TypeError, ValueError), match="Mixture: weights must"):
        Mixture([range(2)] * 3, table, length=4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: loader(weights=[0] * 30), "not all be 0"),
        (lambda: loader(weights=WEIGHTS, shuffle=False), "shuffle"),
        (lambda: loader(dataset=MIXTURE, weights=WEIGHTS), "has its own"),
        (lambda: loader(dataset=MIXTURE, lengths=[1] * 21), "30 items"),
        (lambda: Mixture([range(3), range(3)], [0, 0], length=4), "not all be 0"),
        (lambda: Mixture([range(3), []], [1, 1], length=4), r"datasets\[1\] must have from 1"),
        (lambda: Mixture([range(3), iter([1])], [1, 1], length=4), r"datasets\[1\].*iterable"),
        (lambda: Mixture([MIXTURE], [1], length=4), "plain data set"),
        (lambda: Mixture([], [], length=4), "a source"),
        (lambda: Mixture(Noisy(), [1], length=4), "list or tuple"),
        (lambda: Mixture([range(3)], [1], length=0), "length"),
        (lambda: Mixture([range(3)], [1], length=1e10), "length"),
    ],
)
def test_what_does_not_match(make, words):
    with pytest.raises((TypeError, ValueError), match=f"torchrand.data.*{words}"):
        make()
