"""tr.record: what it lists, what it prints, and its comparisons."""

import contextlib
import inspect
import io
import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    KEY,
    ROOT,
    assert_alike,
    assert_same,
    each_conversion,
    enabled,
    everything,
    with_gradient,
)
from stock_programs import CALLS, DROPOUTS, OTHER_DRAWS, Recompute, X, seeded
from table import EVERYTHING, each_source, positive, source
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchrand as tr
from torchrand._kernels.native import entry

LARGE = torch.ones(64, 1000)


def recorded(function, *args, **kwargs):
    with tr.record() as draws:
        function(*args, **kwargs)
    return draws


@each_source
@pytest.mark.parametrize("name", EVERYTHING)
def test_each_function_is_one_draw_with_the_values_that_it_had(name, kind):
    def run():
        return with_gradient(partial(EVERYTHING[name], **source(kind)), x)

    x = positive()
    expected = run()
    with tr.record() as draws:
        assert_alike(run(), expected)
    (draw,) = draws
    assert draw.function.startswith(name.partition("-")[0]) and draw.served and not draw.reason
    assert draw.place.startswith(str(ROOT))
    assert_same(EVERYTHING[name](x, key=draw.key), expected[0])


@pytest.mark.parametrize(
    "call",
    [
        partial(tr.randn, 2, 3, dtype=torch.cfloat),
        partial(tr.dropout2d, X[None].half()),
        partial(tr.gumbel_softmax, X.half()),
        partial(tr.gumbel_softmax, LARGE.clone().requires_grad_()),
        partial(tr.dirichlet, X),
        partial(tr.dirichlet, LARGE.clone().requires_grad_()),
        partial(tr.categorical, X),
        partial(tr.choice, X, 9, dim=1, weights=X[0, :, 0]),
        partial(tr.random_crop, X, (2, 2)),
        partial(tr.init.sparse_, X[0].clone(), 0.5),
        partial(tr.init.orthogonal_, X.clone()),
        partial(tr.scaled_dot_product_attention, X, X, X[..., :2], None, 0.5),
        partial(torch.ops.torchrand.dropout, X, KEY, 0.5),
        partial(torch.ops.torchrand.randn, KEY, [2, 3]),
        partial(torch.ops.torchrand.shuffle, X, KEY),
    ],
)
def test_a_draw_describes_its_result_and_its_place(call):
    with tr.record() as draws:
        result, line = call(), inspect.currentframe().f_lineno
        if result.requires_grad:
            result.sum().backward()
    found = [(draw.shape, draw.dtype, draw.device, draw.place) for draw in draws]
    assert found == [(result.shape, result.dtype, result.device, f"{__file__}:{line}")]


@each_conversion
def test_each_stock_call_is_one_served_draw(converted):
    with converted():
        for stock, ours in CALLS:
            (draw,) = seeded(partial(recorded, stock))
            assert draw.served
            assert_same(draw.key, seeded(partial(recorded, ours))[0].key)


@pytest.mark.parametrize(
    ("contexts", "calls", "reason"),
    [
        ([], CALLS, "it is not converted"),
        ([enabled], OTHER_DRAWS, "it is not a dropout"),
        ([tr.stock], CALLS, "it is inside torchrand.stock"),
        ([enabled, tr.stock], CALLS, "it is inside torchrand.stock"),
        ([everything, tr.stock], CALLS, "it is inside torchrand.stock"),
    ],
)
def test_each_that_stock_makes_is_one_draw_with_the_values_that_it_had(contexts, calls, reason):
    expected = [seeded(stock) for stock, _ in calls]
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        for (stock, _), values in zip(calls, expected, strict=True):
            with tr.record() as draws:
                assert_same(seeded(stock), values)
            assert [(draw.served, draw.key, draw.reason) for draw in draws] == [
                (False, None, reason)
            ]


def test_under_enable_each_dropout_is_one_served_draw():
    with enabled():
        for stock, _ in DROPOUTS:
            assert [draw.served for draw in recorded(stock)] == [True]


def test_it_follows_enable_and_disable_while_it_is_open():
    with tr.record() as draws:
        for switch in tr.enable, partial(tr.enable, drop_in=False), tr.enable, tr.disable:
            switch(), F.dropout(X), torch.rand(3)
    assert [draw.served for draw in draws] == [True, False, True, True, True, False, False, False]


def test_a_stock_call_that_draws_nothing_is_not_listed():
    with tr.record() as draws:
        F.dropout(X, 0.0), F.rrelu(-X), torch.native_dropout(X, 0.5, False)
        torch.rand(0), torch.rand(3, device="meta"), tr.draw_key()
    assert len(draws) == 0


def test_the_table():
    with tr.record() as draws, enabled():
        line = inspect.currentframe().f_lineno
        for _ in range(3):
            F.dropout(LARGE), F.dropout(LARGE, 0.0), F.dropout(LARGE, training=False)
        torch.randperm(5000), torch.rand(5000, generator=torch.Generator())
        torch.randn(2000, dtype=torch.cfloat)
    assert [" ".join(row.split()) for row in str(draws).splitlines()] == [
        "place function calls elements drawn by",
        f"test_record.py:{line + 2} dropout 3 192,000 torchrand",
        f"test_record.py:{line + 3} randperm 1 5,000 stock: it is not a dropout",
        f"test_record.py:{line + 3} uniform_ 1 5,000 stock: it names a generator",
        f"test_record.py:{line + 4} normal_ 1 2,000 stock: it is not a dropout",
        "torchrand made 3 of 6 draws, with 94.1% of the elements. Stock made the rest.",
    ]


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.rand(())


@pytest.mark.parametrize("converted", [contextlib.nullcontext, enabled, everything])
@pytest.mark.parametrize(
    "region",
    [Recompute.apply, *[partial(checkpoint, use_reentrant=kind) for kind in (False, True)]],
)
def test_drawing_again_is_no_new_draw_but_a_draw_in_backward_is(converted, region):
    def function(x):
        x = NoisyGradient.apply(NoisyGradient.apply(x))
        return region(lambda x: F.dropout(x) * torch.rand(1000) * x, x)

    with converted():
        draws = recorded(with_gradient, function, LARGE)
    assert [draw.shape for draw in draws] == [LARGE.shape, (1000,), (), ()]


def test_transforms_and_samples():
    mapped = torch.func.vmap(partial(tr.dropout, generator=tr.Generator(1)), randomness="different")
    (draw,) = recorded(mapped, X)
    assert_same(draw.key, tr.key(1, [0, 24, 48]))
    assert len(recorded(torch.func.jvp, partial(tr.gamma, key=KEY), (X,), (X,))) == 1
    with tr.per_sample(KEY, [1, 2, 3]), tr.record() as draws:
        F.dropout(X), torch.randn_like(X), F.scaled_dot_product_attention(X, X, X, dropout_p=0.5)
    assert [(draw.shape, draw.key.shape) for draw in draws] == [(X.shape, (3, 2))] * 3
    assert draws.overlaps() == []


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_is_seen_as_it_runs_and_is_not_compiled_again(backend):
    def function(x):
        return F.scaled_dot_product_attention(x, x, F.dropout(x), dropout_p=0.5)

    with enabled():
        compiled = torch.compile(function, fullgraph=True, backend=backend)
        expected = seeded(partial(recorded, with_gradient, function, X))
        assert len(expected) == 2
        assert (
            seeded(partial(recorded, with_gradient, compiled, X)).first_difference(expected) is None
        )
        assert all(draw.place.startswith(str(ROOT / "tests")) for draw in recorded(compiled, X))
        with torch.compiler.set_stance("fail_on_recompile"):
            with_gradient(compiled, X)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_stocks_compiled_draws_are_seen_and_stay_as_they_were(backend):
    def step(seed):
        torch.manual_seed(seed)
        return with_gradient(compiled, X)

    def function(x):
        return checkpoint(lambda x: torch.rand_like(x) * x * x, x, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    with tr.record() as first:
        values = step(1)
    assert_alike(values, step(1))
    assert len(first) == len(recorded(compiled, X.clone().requires_grad_())) > 0  # none in backward
    assert first.first_difference(recorded(step, 1)) is None
    assert first.first_difference(recorded(step, 2)) == 0


def test_the_place_of_a_draw_inside_one_of_torchs_layers():
    layer = torch.nn.MultiheadAttention(5, 1, 0.5)
    with tr.override():
        assert recorded(layer, X, X, X)[0].place.startswith(__file__)


def is_watched(_):
    return entry.is_watched()


def test_it_has_only_its_own_thread_and_block():
    with tr.record() as outer, ThreadPoolExecutor(1) as pool:
        pool.submit(tr.rand, 1).result(), pool.submit(torch.rand, 1).result()
        assert not pool.submit(entry.is_watched).result()
        assert not any(DataLoader([0], num_workers=1, collate_fn=is_watched))
        with pytest.raises(ValueError), tr.record() as inner:
            tr.rand(2), tr.rand(-1)
        with pytest.raises(RuntimeError, match="open already"), outer:
            pass
        tr.rand(3)
    tr.rand(4)
    # The first is the loader's draw of a seed for its workers.
    assert [[draw.shape for draw in each] for each in (outer, inner)] == [[(), (2,), (3,)], [(2,)]]
    assert not entry.is_watched()


def test_first_difference():
    def run(*calls):
        return recorded(lambda: [call(key=KEY) for call in calls])

    same = partial(tr.rand, 3)
    first = run(same, same)
    assert first.first_difference(run(same, partial(tr.rand, 3, dtype=torch.float64))) is None
    for other in (partial(tr.randn, 3), partial(tr.rand, 4), lambda key: same(key=key + 1)):
        assert first.first_difference(run(same, other)) == 1
    assert first.first_difference(run(same)) == run(same).first_difference(first) == 1
    with pytest.raises(TypeError, match="other"):
        first.first_difference([])


@pytest.mark.parametrize("converted", [contextlib.nullcontext, enabled, tr.stock])
def test_two_of_stocks_draws_match_only_from_the_same_state(converted):
    def run(call, seed, skipped=0):
        generator = torch.Generator().manual_seed(seed)
        torch.manual_seed(seed), torch.rand(skipped), torch.rand(skipped, generator=generator)
        with converted():
            return recorded(lambda: (tr.rand(3, key=KEY), call(generator)))

    calls = [lambda _, stock=stock: stock() for stock, _ in OTHER_DRAWS]
    calls += [lambda g: torch.randperm(9, generator=g), lambda g: torch.poisson(X, g)]
    for call in calls:
        first = run(call, 1)
        assert first.first_difference(run(call, 1)) is None
        assert first.first_difference(run(call, 2)) == first.first_difference(run(call, 1, 1)) == 1


def test_a_run_first_differs_from_its_converted_twin_at_the_first_dropout():
    def run():
        torch.manual_seed(0)
        return recorded(lambda: F.dropout(torch.nn.Linear(5, 5)(X[torch.randperm(3)])))

    stock = run()
    with enabled():
        assert run().first_difference(stock) == 3


@pytest.mark.parametrize(
    "call",
    [
        partial(tr.rand, 4, 6),
        partial(tr.randn, 4, 6, dtype=torch.cfloat),
        partial(tr.dropout, positive()),
        partial(tr.stochastic_round, positive(), torch.bfloat16),
        partial(
            tr.scaled_dot_product_attention, X[0], X[1:].view(8, 5)[:6], torch.ones(6, 2), None, 0.5
        ),
    ],
)
def test_two_of_ours_match_only_with_the_same_window(call):
    def run(whole, start):
        return recorded(call, key=KEY, window=tr.Window(whole, start))

    first = run((9, 6), (2, 0))
    assert first.first_difference(run((9, 6), (2, 0))) is None
    assert first.first_difference(run((9, 6), (3, 0))) == 0
    assert first.first_difference(recorded(call, key=KEY)) == 0
    assert run((4, 6), (0, 0)).first_difference(recorded(call, key=KEY)) is None


def stored_record():
    with tr.record() as draws:
        tr.rand(2, 9, key=tr.key([1, 2])), torch.rand(3), tr.dropout(X, key=tr.key(2, 8))
    return draws


def test_it_pickles_and_a_stored_one_opens():
    draws, file = stored_record(), io.BytesIO()
    torch.save(draws, file)
    for twin in (
        pickle.loads(pickle.dumps(draws)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        pickle.loads((ROOT / "tests/fixtures/record-format-1.pickle").read_bytes()),
    ):
        assert twin.first_difference(draws) is None and twin.overlaps() == [(0, 2)]
    assert pickle.loads(pickle.dumps(draws)).first_difference(stored_record()) == 1
    assert all(pickle.loads(pickle.dumps(draw)).matches(draw) for draw in draws)
    with pytest.raises(ValueError, match="format 3"):
        draws.__setstate__({"format": 3})


@pytest.mark.parametrize("seed", range(10))
def test_overlaps_against_the_words_that_each_draw_gave(seed):
    """These few words all differ, so two draws share one only if they share a position."""
    chance, words = random.Random(seed), []
    with tr.record() as draws:
        for _ in range(12):
            whole = [chance.randint(1, 5) for _ in range(chance.randint(1, 3))]
            size = [chance.randint(1, n) for n in whole]
            start = [chance.randint(0, n - own) for n, own in zip(whole, size, strict=True)]
            offsets = [chance.randint(-30, 30) for _ in range(size[0])]  # round the stream's end
            key = tr.key(chance.randint(0, 1), chance.choice([offsets, offsets[0]]))
            drawn = tr.bits(size, key=key, window=tr.Window(whole, start))
            words.append(set(drawn.flatten().tolist()))
    pairs = itertools.combinations(range(12), 2)
    assert draws.overlaps() == [(i, j) for i, j in pairs if words[i] & words[j]]


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_draw_covers_the_positions_that_a_generator_gives_it(name):
    g, x = tr.Generator(1), positive(8, 8)
    with tr.record() as draws:
        EVERYTHING[name](x, generator=g)
        tr.rand(8, key=tr.key(1, g.get_offset() - 8)), tr.rand(8, generator=g)
    assert draws.overlaps() == [(0, 1)]
