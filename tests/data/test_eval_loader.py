"""EvalLoader gives every item once, with the same draws for any batching and in every loop."""

import itertools
import pickle

import pytest
import torch
from data_sets import Noisy, masking
from helpers import assert_same
from loaders import RUN, WORKERS, rows

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand", "ignore:This DataLoader will create")


def loader(batch_size=4, dataset=None, **options):
    options = {"seed": 3, "collate_fn": masking} | options
    return tr.data.EvalLoader(Noisy() if dataset is None else dataset, batch_size, **options)


def in_turn(loaders):
    return [x for x in itertools.chain(*itertools.zip_longest(*loaders)) if x is not None]


EXPECTED = rows(loader(), epochs=1)


def test_the_keys_are_as_documented_and_not_those_of_training():
    def key(purpose):
        return tr.fold_in(tr.key(3), purpose - 4)

    for index, row in enumerate(EXPECTED):
        with tr.data.seeded(tr.fold_in(key(1), index)):
            assert_same(row[:4], Noisy()[index])
        for purpose, drawn in (2, row[4:6]), (3, row[6:]):
            with tr.per_sample(key(purpose), [index]):
                assert_same(torch.rand(1, len(drawn), dtype=drawn.dtype)[0], drawn)
    assert not torch.isin(EXPECTED[:, 1:], RUN).any()
    assert not torch.isin(EXPECTED[:, 1:], rows(loader(seed=4))).any()


@pytest.mark.parametrize("batch_size", [1, 4, 7, 30, 64])
@pytest.mark.parametrize("ranks", [1, 2, 4, 31])
def test_any_batch_size_and_ranks(batch_size, ranks):
    loaders = [loader(batch_size, rank=rank, num_replicas=ranks) for rank in range(ranks)]
    for _ in range(2):
        assert_same(rows(in_turn(loaders), epochs=1), EXPECTED)


def test_the_sizes_of_the_batches():
    for length, batch_size, ranks in itertools.product(range(1, 14), range(1, 5), range(1, 5)):
        counts, seen = [], []
        for rank in range(ranks):
            each = tr.data.EvalLoader(
                range(length), batch_size, seed=0, rank=rank, num_replicas=ranks
            )
            batches = [samples for _, samples in each]
            indices = [index for samples in batches for index in samples.indices]
            assert (len(each), len(each.sampler), [*each.sampler]) == (
                len(batches),
                len(indices),
                indices,
            )
            assert all(len(s.ids) == batch_size and not s.ends_step for s in batches[:-1])
            assert all(s.ends_step for s in batches[-1:])
            counts.append(len(batches)), seen.extend(indices)
        assert sorted(seen) == [*range(length)] and max(counts) - min(counts) <= 1
        assert min(counts) > 0 or length < ranks


@pytest.mark.parametrize("options", WORKERS[:2], ids=str)
def test_workers_breaks_and_loops_at_once(options):
    each = loader(16, **options)
    next(iter(each))
    each.sampler.set_epoch(3)
    assert_same(rows(each, each, epochs=1)[:32], EXPECTED[:16].repeat(2, 1))
    assert_same(rows(each), EXPECTED.repeat(2, 1))
    stored = pickle.dumps(each)
    assert b"torchrand.data._" not in stored and not hasattr(each, "state_dict")
    assert_same(rows(pickle.loads(stored), epochs=1), EXPECTED)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dataset": []}, "from 1"),
        ({"dataset": iter([1])}, "iterable"),
        ({"dataset": tr.data.Mixture([range(3)], [1], length=3)}, "plain data set"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": "0"}, "seed"),
        ({"rank": 2, "num_replicas": 2}, "rank"),
        ({"shuffle": True}, "shuffle"),
        ({"drop_last": True}, "drop_last"),
        ({"sampler": range(3)}, "sampler"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=f"torchrand.data.EvalLoader.*{words}"):
        loader(**options)
