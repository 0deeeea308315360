"""per_sample beside threads, tasks and workers, and the draws that would escape it in silence."""

import asyncio
import contextlib
import itertools
import multiprocessing
import random
import sys
import time
import types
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


NAMED = [
    lambda: torch.bernoulli(X / 2, generator=torch.Generator()),
    lambda: torch.poisson(X, torch.Generator()),
    lambda: tr.nn.Dropout(generator=tr.Generator(0))(X),
    lambda: tr.rand(4, generator=torch.Generator()),
    lambda: tr.rand(4, generator=tr.Generator(0).split(4)),
    lambda: tr.shuffle(X, generator=tr.Generator(0)),
    lambda: tr.draw_key(tr.Generator(0)),
]
GLOBAL = [
    lambda: random.random(),
    lambda: random.seed(),
    lambda: np.random.beta(0.8, 0.8),
    lambda: np.random.seed(),
]


@pytest.mark.parametrize("conversion", [contextlib.nullcontext, everything])
@pytest.mark.parametrize("call", NAMED + GLOBAL)
def test_a_draw_from_another_generator_is_refused_unless_it_is_stocks(call, conversion):
    error, words = (ValueError, r"traps\.py:\d+") if call in NAMED else (RuntimeError, "drew from")
    words += r".*torchrand\.stock\(\)"
    with conversion():
        with pytest.raises(error, match=words), tr.per_sample(KEY, IDS):
            call()
        with pytest.raises(error, match=words), tr.per_sample(KEY, IDS):
            call()
            with tr.stock():
                pass
        with tr.per_sample(KEY, IDS), tr.stock():
            call()


def test_a_generator_that_draws_nothing_or_fills_a_parameter_is_allowed():
    weight, g = nn.Parameter(torch.empty(3, 5)), tr.Generator(0)
    with tr.per_sample(KEY, IDS):
        tr.nn.Dropout(0.0, generator=g)(X), tr.nn.Dropout(generator=g).eval()(X)
        tr.normal_(weight, generator=tr.Generator(1))
    assert_same(weight.detach(), tr.randn(3, 5, key=tr.key(1)))


def test_numpy_with_another_bit_generator():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        with tr.per_sample(KEY, IDS):
            torch.rand(4)
        with pytest.raises(RuntimeError, match="NumPy"), tr.per_sample(KEY, IDS):
            np.random.rand()
    finally:
        np.random.set_bit_generator(before)


def test_a_gpus_generator_is_watched(monkeypatch):
    gpu = types.SimpleNamespace(get_offset=lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (gpu,))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.raises(RuntimeError, match="flash-attn"), tr.per_sample(KEY, IDS):
        gpu.get_offset = lambda: 4


@pytest.mark.parametrize("in_backward", [False, True])
def test_restoring_torch_to_repeat_a_block_is_refused(in_backward):
    def gradcache(make_block):
        state = torch.get_rng_state()
        with torch.no_grad(), make_block():
            first = F.dropout(X)

        def again(_):
            with torch.random.fork_rng(), torch.enable_grad():
                torch.set_rng_state(state)
                with make_block():
                    assert_same(F.dropout(X), first)

        loss = torch.ones((), requires_grad=True)
        (loss.register_hook(again), loss.backward()) if in_backward else again(None)

    gradcache(lambda: tr.per_sample(KEY, IDS))
    block = tr.per_sample(KEY, IDS)
    with pytest.raises(RuntimeError, match="new per_sample"):
        gradcache(lambda: block)
    with block:
        with torch.random.fork_rng():
            first = F.dropout(X)
        assert not torch.equal(F.dropout(X), first)


def test_an_interrupt_at_almost_any_call_leaves_no_block_open():
    """Python raises one at a function's start or after a call. That of `__exit__` is unsafe."""

    def interrupted(at):
        chances, block = itertools.count(), tr.per_sample(KEY, IDS)
        unsafe = interrupted.__code__, type(block).__exit__.__code__

        def profile(frame, event, _):
            is_chance = event == "c_return" or (event == "call" and frame.f_code not in unsafe)
            if is_chance and frame.f_code is not unsafe[0] and next(chances) == at:
                raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            with block:
                pass
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)

    with tr.per_sample(KEY, IDS):
        expected = torch.rand(4)
    for at in itertools.takewhile(interrupted, itertools.count()):
        assert torch.rand(3).shape == (3,), at
        with tr.per_sample(KEY, IDS):
            assert_same(torch.rand(4), expected)
    assert at > 20
    with pytest.raises(ValueError, match="Ctrl-C"), tr.per_sample(KEY, IDS):
        torch.rand(3)
