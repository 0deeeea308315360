"""per_sample beside threads, tasks and workers, and the draws that would escape it in silence."""

import asyncio
import contextlib
import multiprocessing
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_same, enabled, everything, with_gradient
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand")
IDS, X = [7, -3, 2**40, 11], torch.ones(4, 50)


def draws(seed):
    def layers(x):
        with tr.per_sample(tr.key(seed), IDS):
            x = checkpoint(lambda x: F.dropout(x) * x, F.dropout(x), use_reentrant=False)
            return x + torch.rand(4, 1)

    return torch.cat(with_gradient(layers, X))


def test_threads_each_get_what_they_would_alone():
    expected, state = [draws(seed) for seed in range(100)], torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        assert_same(torch.stack(list(pool.map(draws, range(100)))), torch.stack(expected))
    assert_same(torch.get_rng_state(), state)


def test_another_threads_stock_draws_stand():
    expected = torch.rand(2, 3, generator=torch.manual_seed(1))
    with tr.per_sample(KEY, IDS):
        alone = torch.rand(4)
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="another thread"):
        with tr.per_sample(KEY, IDS):
            theirs = pool.submit(torch.rand, 3).result()
            assert_same(torch.rand(4), alone)
        assert_same(torch.stack([theirs, torch.rand(3)]), expected)


def test_an_idle_thread_is_no_excuse():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(), time.sleep(0.1)
        with pytest.raises(RuntimeError, match="seeded"), tr.per_sample(KEY, IDS):
            torch.manual_seed(1)


@pytest.mark.parametrize("waits", [(1, 1), (1, 3), (3, 1), (2, 0)])
def test_tasks_that_await_in_their_blocks_are_right_or_refused(waits):
    async def task(seed, waits):
        with tr.per_sample(tr.key(seed), IDS):
            first = torch.rand(4)
            for _ in range(waits):
                await asyncio.sleep(0)
            return torch.stack([first, torch.rand(4)])

    async def both():
        return await asyncio.gather(*map(task, range(2), waits), return_exceptions=True)

    results = asyncio.run(both())
    for seed, result in enumerate(results):
        if isinstance(result, RuntimeError):
            assert "Do not await" in str(result)
        else:
            assert_same(result, asyncio.run(task(seed, 0)))
    assert torch.rand(3).shape == (3,)  # no block is left open


def test_generators_that_yield_in_their_blocks_are_refused():
    def generator():
        with tr.per_sample(KEY, IDS):
            yield

    first, second = generator(), generator()
    next(first), next(second)
    with pytest.raises(RuntimeError, match="or yield"):
        next(first)
    assert list(second) == [] and torch.rand(3).shape == (3,)


def test_torchs_generator_is_the_users_and_a_forked_worker_starts_outside():
    expected = torch.rand(3, generator=torch.manual_seed(5))
    state, context = torch.manual_seed(5).get_state(), multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    with tr.per_sample(KEY, IDS):
        torch.rand(4)
        assert torch.initial_seed() == 5 and torch.equal(torch.get_rng_state(), state)
        child = context.Process(target=lambda: queue.put(torch.rand(3).tolist()))
        child.start(), child.join()
    assert child.exitcode == 0 and queue.get() == expected.tolist()


@pytest.mark.parametrize("conversion", [contextlib.nullcontext, enabled, everything, tr.override])
def test_the_fill_of_a_parameter_is_no_samples(conversion):
    def first_call(block):
        torch.manual_seed(0)
        layer, own = nn.LazyLinear(4), nn.Parameter(torch.empty(4, 3))
        with conversion(), block:
            layer(X), tr.normal_(own), tr.init.xavier_uniform_(own[:2])
            after = torch.rand(4)
        return torch.cat([layer.weight.flatten(), layer.bias, own.flatten()]), after

    weights, after = first_call(tr.per_sample(KEY, IDS))
    assert_same(weights, first_call(contextlib.nullcontext())[0])
    with tr.per_sample(KEY, IDS):
        assert_same(after, torch.rand(4))


def test_fork_rng_around_stock_in_a_block():
    state = torch.get_rng_state()
    with tr.per_sample(KEY, IDS), torch.random.fork_rng(), tr.stock():
        torch.manual_seed(3), torch.rand(5)
    assert_same(torch.get_rng_state(), state)


def test_a_block_whose_ids_change_nothing_is_warned_of():
    with pytest.warns(UserWarning, match=r"torchrand\.data\.seeded"), tr.per_sample(KEY, [5]):
        torch.randint(14, ())
    with tr.per_sample(KEY, IDS):
        torch.rand(()), torch.rand(4)


def test_a_draw_that_names_a_generator_is_warned_of_at_its_place():
    with pytest.warns(UserWarning, match="names a generator") as seen, tr.per_sample(KEY, IDS):
        torch.bernoulli(X / 2, generator=torch.Generator())
    assert seen[0].filename == __file__
    with tr.per_sample(KEY, IDS), tr.stock():
        torch.bernoulli(X / 2, generator=torch.Generator())


# check_per_sample.

TEXTS, LENGTHS = tr.randn(4, 4, 8, key=KEY), torch.tensor([1, 3, 2, 2])
LAYER = nn.TransformerEncoderLayer(8, 2, 16)


def sequence_first(ids):
    return LAYER(TEXTS[ids].transpose(0, 1))


def test_sound_draws_pass_and_the_record_shows_the_shared():
    def function(ids):
        sequence_first(ids), torch.rand(())
        tr.rand(len(ids), 3, key=tr.fold_in(KEY, ids))
        with tr.stock():
            torch.rand(len(ids) + 1), tr.rand(len(ids) + 1)

    for ids in [0, 1, 2, 3], torch.arange(4), [2, 1], range(1):
        found = tr.check_per_sample(function, ids, dim=1)
        assert len(found) == 8 and found[4].key.shape == (2,) and not found[6].served


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (sequence_first, r"traps\.py:\d+ .*dropout.* \(4, 3, 8\)"),
        (lambda ids: F.dropout(torch.ones(12, len(ids))), r"dropout at .*\(12, 4\).*\(12, 3\)"),
        (lambda ids: F.dropout(torch.ones(12 * LENGTHS[ids].sum(), 8)), r"\(96, 8\).*\(84, 8\)"),
        (lambda ids: [torch.rand(len(ids)) for i in ids if i == 0], "how many draws"),
        (lambda ids: (torch.rand if 0 in ids else torch.randn)(len(ids)), "which draws"),
        (lambda ids: tr.rand(len(ids), key=KEY), r"rand at .*traps\.py"),
        (lambda ids: torch.rand(len(ids), generator=torch.Generator()), "no generator"),
        (lambda ids: random.random(), "Python's random"),
        (lambda ids: np.random.rand(), "NumPy's"),
    ],
)
def test_a_draw_that_fits_by_chance_is_named(function, words):
    with pytest.raises(ValueError, match=words), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tr.check_per_sample(function, [0, 1, 2, 3])


@pytest.mark.parametrize(("function", "ids"), [(None, IDS), (len, []), (len, 3), (len, [0.5])])
def test_the_checks_bad_arguments(function, ids):
    with pytest.raises((TypeError, ValueError), match="check_per_sample"):
        tr.check_per_sample(function, ids)
