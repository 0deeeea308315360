"""Loops over the loader behave as those over torch's do, and lose no sample."""

import contextlib
import copy
import itertools

import pytest
import torch
from data_sets import Noisy
from helpers import assert_same
from loaders import RUN, WORKERS, loader, rows

pytestmark = pytest.mark.filterwarnings("error:torchrand", "ignore:This DataLoader will create")
each_reader = pytest.mark.parametrize("options", [{}, WORKERS[1]], ids=str)
BATCHES = RUN[:, :6]


def read(loop, count=None):
    return torch.cat([batch for batch, _ in itertools.islice(loop, count)])


@each_reader
def test_a_peek_changes_nothing(options):
    each, found = loader(**options), []
    state, (fixed, samples) = each.state_dict(), next(iter(each))
    assert_same(fixed, BATCHES[:4])
    assert each.state_dict() == state
    kept = iter(each)
    next(kept)
    for _ in range(2):
        for batch, _ in each:
            found.append(batch)
            with samples if len(found) > 1 else torch.no_grad():  # as for a picture at each step
                state = each.state_dict()
            next(iter(each))
            if len(found) > 1:
                next(kept := iter(each))
            assert each.state_dict() == state and state["step"] == len(found) // 2
    assert_same(torch.cat(found), BATCHES)
    each.seek(1)
    assert_same(read(each, 1), BATCHES[8:12])
    assert_same(read(each), BATCHES[8:32])


@pytest.mark.parametrize("block", [lambda samples: samples, lambda samples: samples.block(dim=1)])
def test_a_batch_whose_samples_are_entered_is_no_peek(block):
    each = loader()
    for epoch in range(3):
        with pytest.warns(match="dry run") if epoch == 1 else contextlib.nullcontext():
            _, samples = next(iter(each))
        with block(samples):
            assert (samples.epoch, each.state_dict()["offset"]) == (epoch, 4)


def test_peeking_again_and_again_is_pointed_out():
    each = loader()
    with pytest.warns(UserWarning, match="keep one iterator"):
        [next(iter(each)) for _ in range(10)]


@each_reader
def test_a_loop_after_a_break_is_a_whole_epoch(options):
    each = loader(8, **options)
    assert_same(read(each, 3), BATCHES[:24])
    assert each.state_dict()["step"] == 3
    assert_same(read(copy.deepcopy(each)), BATCHES[32:])
    assert_same(read(each, 3), BATCHES[32:56])
    epochs = [[s.epoch for (_, s), _ in zip(each, range(2), strict=False)] for _ in range(3)]
    assert epochs == [[2, 2], [3, 3], [4, 4]]


def test_a_kept_iterator_goes_on():
    loop = iter(loader())
    assert_same(torch.cat([read(loop, 1), read(loop, 2), read(loop)]), BATCHES[:32])


@each_reader
def test_two_loops_at_once_are_an_error(options):
    each = loader(**options)
    with pytest.raises(RuntimeError, match="another loop"):
        for _ in each:
            list(each)
    with pytest.raises(RuntimeError, match="another loop"):
        list(zip(each, each, strict=True))


@each_reader
def test_the_state_names_the_next_batch_that_was_not_handed_out(options):
    each = loader(dataset=Noisy(bad=int(RUN[13, 0])), **options)
    with pytest.raises(KeyError, match="a bad item"):
        for i, _ in enumerate(each, 1):
            assert each.state_dict()["step"] * 2 + each.state_dict()["offset"] // 4 == i
    resumed = loader(2, **options)
    resumed.load_state_dict(each.state_dict())
    assert_same(rows(resumed), RUN[12:])


@each_reader
@pytest.mark.parametrize("taken", [1, 3, 8])
def test_a_seek_redirects_a_running_loop(taken, options):
    each = loader(**options)
    read(loop := iter(each), taken)
    each.load_state_dict(each.state_dict())
    each.seek(5)
    assert_same(read(loop), BATCHES[40:])
    assert next(iter(each))[1].epoch == 2


def test_set_epoch_chooses_an_epoch_and_loses_no_resumed_place():
    def starts(*epochs):
        return [each.sampler.set_epoch(e) or min(s.step for _, s in each) for e in epochs]

    each = loader()
    each.sampler.set_epoch(5)
    assert starts(1, 1, 0, 7) == [4, 4, 0, 28]
    each.seek(9)
    assert starts(2, 3) == [9, 12]
    each.seek(9)
    assert starts(3, 4) == [12, 16]
    each.seek(9)
    assert starts(0, 1, 2) == [9, 12, 16]  # as Fabric counts after a resume
