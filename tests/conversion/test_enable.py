"""tr.enable in eager code. test_seeds_are_kept.py has the draws that it leaves alone."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_alike,
    assert_same,
    both,
    each_enable,
    enabled,
    everything,
    python,
    saved_bytes,
    with_gradient,
)
from stock_programs import (
    DROPOUTS,
    SEQUENCES,
    Noisy,
    Recompute,
    X,
    assert_as_override,
    assert_served,
    assert_stocks,
    seeded,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand")


def is_served(*_):
    """Whether dropout is torchrand's, and whether other draws are."""
    pairs = (F.dropout, tr.dropout), (torch.rand_like, tr.rand_like)
    return [torch.equal(*[seeded(partial(each, X)) for each in pair]) for pair in pairs]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, torch.profiler.profile])
def test_every_dropout_is_served(mode):
    assert_served(partial(both, enabled, mode), DROPOUTS)


@pytest.mark.parametrize("size", [(), (1,), (1023,), (70_000,)])
def test_a_dropout_of_any_size_is_served(size, device):
    x = torch.ones(size, device=device)
    assert_served(enabled, [(partial(F.dropout, x, 0.3), partial(tr.dropout, x, 0.3))])


def test_switching():
    for _ in range(2):
        assert not tr.is_enabled() and is_served() == [False, False]
        tr.enable(), tr.enable(), tr.enable(attention=True)
        assert tr.is_enabled() and is_served() == [True, False]
        tr.enable(drop_in=False)
        assert is_served() == [True, True]
        tr.enable()
        assert is_served() == [True, False]
        tr.disable(), tr.disable()
    for option in "attention", "drop_in":
        with pytest.raises(TypeError, match=option):
            tr.enable(**{option: "yes"})
    assert not tr.is_enabled()


def test_it_says_nothing_and_does_not_import_the_compiler():
    program = """if True:
        import sys, torch, torchrand as tr
        tr.enable()
        torch.nn.TransformerEncoderLayer(8, 2)(torch.randn(3, 2, 8)).sum().backward()
        torch.nn.LSTM(4, 4, 2, dropout=0.5)(torch.randn(3, 2, 4))
        assert "torch._dynamo" not in sys.modules
    """
    result = python("-W", "error", "-c", program)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_a_dropout_that_torchrand_refuses_is_stocks_with_no_warning():
    def on_a_negated_view():
        return F.dropout(torch.complex(X, X).conj().imag, inplace=True)

    assert_stocks(enabled, [on_a_negated_view])
    with everything(), pytest.warns(UserWarning, match="leaves the draws of"):
        on_a_negated_view()


@pytest.mark.slow
def test_kernels_come_and_go_while_other_threads_are_inside_them():
    program = """if True:
        import threading, time, torch, torchrand as tr
        def draw():
            while True:
                torch.rand(3), tr.rand(3), torch.nn.functional.dropout(torch.ones(3))
        for _ in range(3):
            threading.Thread(target=draw, daemon=True).start()
        for turn in range(60):
            with tr.record():
                time.sleep(0.001), tr.enable(drop_in=turn % 6 > 0), time.sleep(0.001)
            tr.disable()
        print("done", flush=True), __import__("os")._exit(0)
    """
    result = python("-c", program)
    assert (result.returncode, result.stdout + result.stderr) == (0, "done\n")


def test_dropout_keeps_no_mask():
    x = torch.ones(4, 8, 100, requires_grad=True)
    for layer in nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout(), nn.Dropout(inplace=True):
        assert saved_bytes(lambda: layer(x * 1)) > 0  # noqa: B023
        with enabled():
            assert saved_bytes(lambda: layer(x * 1)) == 0  # noqa: B023


def test_callers_in_cpp_are_reached():
    lstm, x = nn.LSTM(5, 5, 2, dropout=0.5), X
    first, second = (nn.LSTM(5, 5) for _ in range(2))
    for i, single in enumerate((first, second)):
        single.load_state_dict(
            {k[:-1] + "0": v for k, v in lstm.state_dict().items() if k[-1] == str(i)}
        )
    expected = seeded(lambda: second(tr.dropout(first(x)[0]))[0])
    with enabled():
        torch.testing.assert_close(seeded(lambda: lstm(x)[0]), expected)
        result, kept = seeded(partial(torch.native_dropout, X, 0.3, True))
        assert_same(result, seeded(partial(tr.dropout, X, 0.3)))
        assert_same(kept, result != 0)


@each_enable
def test_an_override_inside_has_its_own_generator(converted):
    with converted():
        with tr.override(tr.Generator(4)):
            assert_same(F.dropout(X), tr.dropout(X, key=tr.key(4)))
        assert_same(seeded(partial(F.dropout, X)), seeded(partial(tr.dropout, X)))


@each_enable
def test_threads_are_served_and_never_share_a_key(converted):
    def masks(dropout, count):
        return [dropout(X).flatten().tolist() for _ in range(count)]

    def in_thread(_):
        barrier.wait()
        return masks(F.dropout, 500)

    expected, barrier = seeded(partial(masks, tr.dropout, 2000)), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool, converted():
        drawn = seeded(lambda: [x for part in pool.map(in_thread, range(4)) for x in part])
    assert sorted(drawn) == sorted(expected)


class Served(Dataset):
    __getitem__ = is_served

    def __len__(self):
        return 1


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers(start):
    loader = DataLoader(Served(), None, num_workers=1, multiprocessing_context=start)
    with enabled():
        assert list(loader) == [[True, False]]
    with everything():
        assert list(loader) == [[True, True]]
    assert list(loader) == [[False, False]]


def composable(function, x):
    from torch.distributed._composable import checkpoint

    class Region(nn.Module):
        def forward(self, x):
            return function(x)

    return checkpoint(Region())(x)


@pytest.mark.parametrize(
    "region",
    [
        Recompute.apply,
        composable,
        partial(checkpoint, use_reentrant=True),
        partial(checkpoint, use_reentrant=False),
    ],
)
@each_enable
def test_any_recomputation(converted, region):
    model = Noisy()
    recomputing = copy.deepcopy(model)
    recomputing.region = region
    with converted():
        assert_alike(*[seeded(partial(with_gradient, m, SEQUENCES)) for m in (recomputing, model)])


def dropouts(x):
    return F.dropout(x) * x + F.alpha_dropout(x, training=True)


def noisy(x):
    return F.dropout(x) * torch.rand(5) + torch.normal(x, 1.0) + F.alpha_dropout(x, training=True)


@pytest.mark.parametrize(
    "transform",
    [
        partial(torch.func.vmap, randomness="different"),
        partial(torch.func.vmap, randomness="same"),
        lambda f: torch.func.grad(lambda x: f(x).square().sum()),
        torch.func.jacrev,
        partial(torch.func.jacfwd, randomness="same"),
        lambda f: partial(torch.autograd.functional.jacobian, f),
    ],
)
def test_torch_func(transform):
    assert_as_override(enabled, partial(transform(dropouts), X[0]))
    assert_as_override(everything, partial(transform(noisy), X[0]))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.functionalize,
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True).sum((0, 1)),
    ],
)
@each_enable
def test_other_transforms(converted, transform):
    def function(x):
        return F.dropout(x * 1, inplace=True) * torch.empty(5).uniform_()

    with converted():
        ones = torch.ones(4, 5)
        torch.testing.assert_close(
            seeded(partial(transform(function), ones)), seeded(partial(function, ones))
        )


@each_enable
def test_vmap_still_forbids_randomness(converted):
    with converted(), pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(F.dropout)(X)


@each_enable
def test_fake_tensors_draw_nothing_outside_their_mode(converted):
    with torch._subclasses.FakeTensorMode():
        x = torch.ones(3, 4)
    state = torch.get_rng_state()
    with converted():
        assert F.dropout(x).shape == nn.init.kaiming_uniform_(x).shape == x.shape
    assert x.uniform_().shape == torch.bernoulli(x).shape == x.shape  # after disable too
    assert_same(torch.get_rng_state(), state)


def test_the_unfused_attention_returns_its_weights():
    with enabled():
        result, weights = torch._scaled_dot_product_attention_math(X, X, X, None, 0.5)
    torch.testing.assert_close(weights @ X, result)


def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged)
    assert_as_override(enabled, lambda: F.dropout(x).values())
    assert_as_override(everything, lambda: (F.dropout(x) + torch.rand_like(x)).values())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@each_enable
def test_torchscript(converted):
    tr.override()  # which also changes the transformers' code
    with converted():
        layer = nn.TransformerEncoderLayer(8, 2, 16)
        expected = seeded(partial(layer, SEQUENCES))
        assert_same(seeded(partial(torch.jit.script(layer), SEQUENCES)), expected)
        traced = torch.jit.trace(layer, SEQUENCES, check_trace=False)
        assert "torchrand" not in str(traced.inlined_graph)
        assert_same(seeded(partial(traced, SEQUENCES)), expected)
        relaxed = torch.jit.trace(lambda x: F.gumbel_softmax(x), X, check_trace=False)
        torch.testing.assert_close(
            seeded(partial(relaxed, X)), seeded(partial(F.gumbel_softmax, X))
        )
