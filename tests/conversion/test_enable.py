"""tr.enable in eager code. test_as_stock.py compares it with stock, call by call."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_alike, assert_same, enabled, python, saved_bytes, with_gradient
from stock_programs import CALLS, SEQUENCES, Noisy, Recompute, X, seeded
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import torchrand as tr
from torchrand._convert.table import TABLE

pytestmark = pytest.mark.filterwarnings("error:torchrand")


def assert_as_override(function):
    with tr.override():
        expected = seeded(function), torch.get_rng_state()
    with enabled():
        assert_same(seeded(function), expected[0])
    assert_same(torch.get_rng_state(), expected[1])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, torch.profiler.profile])
def test_stock_calls_are_served(mode):
    expected = [(seeded(ours), torch.get_rng_state()) for _, ours in CALLS]
    with enabled(), mode():
        for (stock, ours), (values, state) in zip(CALLS, expected, strict=True):
            for call in (stock, ours):
                assert_same(seeded(call), values)
                assert_same(torch.get_rng_state(), state)


def test_on_a_device(device):
    x = X.to(device)
    assert_as_override(lambda: F.dropout(x) + torch.rand_like(x) + torch.randn(5, device=device))


def test_switching():
    stock = seeded(partial(torch.rand, 3))
    for _ in range(2):
        assert not tr.is_enabled()
        tr.enable(), tr.enable(), tr.enable(attention=True)
        assert tr.is_enabled() and torch.equal(
            seeded(partial(torch.rand, 3)), seeded(partial(tr.rand, 3))
        )
        tr.disable(), tr.disable()
        assert_same(seeded(partial(torch.rand, 3)), stock)
    with pytest.raises(TypeError, match="attention"):
        tr.enable(attention="yes")
    assert not tr.is_enabled()


def test_it_says_nothing_and_does_not_import_the_compiler():
    program = """if True:
        import sys, torch, torchrand as tr
        from torch.nn.functional import gumbel_softmax
        tr.enable()
        torch.nn.TransformerEncoderLayer(8, 2)(torch.randn(3, 2, 8)).sum().backward()
        torch.nn.LSTM(4, 4, 2, dropout=0.5)(torch.randn(3, 2, 4))
        x, draws = torch.ones(99).bfloat16(), []
        for function in gumbel_softmax, tr.gumbel_softmax:
            torch.manual_seed(0)
            draws.append(function(x))
        assert torch.equal(*draws) and "torch._dynamo" not in sys.modules
        from torch.distributed.tensor import randn  # which is redirected as it is imported
        assert any(name.startswith("_torchrand") for name in randn.__code__.co_names)
    """
    result = python("-W", "error", "-c", program)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_table_has_every_operator_that_takes_a_generator():
    """Each is in the table, or is torch's own composite of some that are."""
    listed = {n for call in TABLE for n in call.operators()}
    missing = [
        str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::") and "Generator" in str(schema)
        for name in [f"{schema.name}.{schema.overload_name}".rstrip(".")]
        if torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        and name.removeprefix("aten::") not in listed
    ]
    assert missing == []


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


def test_a_named_generator_gives_the_key():
    def named():
        return torch.Generator().manual_seed(1)

    state = torch.get_rng_state()
    with enabled():
        assert_same(torch.randn(5, generator=named()), tr.randn(5, generator=named()))
        assert_same(torch.poisson(X, named()), tr.poisson(X, generator=named()))
        assert_same(torch.randperm(9, generator=named()), tr.randperm(9, generator=named()))
    assert_same(torch.get_rng_state(), state)


def test_an_override_inside_has_its_own_generator():
    with enabled():
        with tr.override(tr.Generator(4)):
            assert_same(F.dropout(X), tr.dropout(X, key=tr.key(4)))
        assert_same(seeded(partial(F.dropout, X)), seeded(partial(tr.dropout, X)))


def test_threads_are_served_and_never_share_a_key():
    def draws(_):
        barrier.wait()
        return [int(torch.randint(2**62, ())) for _ in range(500)]

    expected, barrier = (
        seeded(lambda: [int(tr.randint(2**62, ())) for _ in range(2000)]),
        threading.Barrier(4),
    )
    with ThreadPoolExecutor(4) as pool, enabled():
        drawn = seeded(lambda: [x for part in pool.map(draws, range(4)) for x in part])
    assert sorted(drawn) == sorted(expected)


class Served(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.equal(seeded(partial(torch.rand, 3)), seeded(partial(tr.rand, 3)))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers(start):
    with enabled():
        assert all(DataLoader(Served(), num_workers=1, multiprocessing_context=start))
    assert not any(DataLoader(Served(), num_workers=1, multiprocessing_context=start))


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
def test_any_recomputation(region):
    model = Noisy()
    recomputing = copy.deepcopy(model)
    recomputing.region = region
    with enabled():
        assert_alike(*[seeded(partial(with_gradient, m, SEQUENCES)) for m in (recomputing, model)])


def test_a_generator_that_is_seeded_inside_a_checkpoint():
    def region(x):
        return x * torch.rand(9, generator=torch.Generator().manual_seed(1))

    with enabled():
        recomputed = partial(checkpoint, region, use_reentrant=False)
        assert_alike(with_gradient(recomputed, torch.ones(9)), with_gradient(region, torch.ones(9)))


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
    assert_as_override(partial(transform(noisy), X[0]))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.functionalize,
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True).sum((0, 1)),
    ],
)
def test_other_transforms(transform):
    def function(x):
        return F.dropout(x * 1, inplace=True) * torch.empty(5).uniform_()

    with enabled():
        ones = torch.ones(4, 5)
        torch.testing.assert_close(
            seeded(partial(transform(function), ones)), seeded(partial(function, ones))
        )


def test_vmap_still_forbids_randomness():
    with enabled(), pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(F.dropout)(X)


def test_a_subclass_that_knows_only_atens_operators():
    with enabled():
        pair = seeded(TwoTensor(X.clone(), X.clone()).normal_)
        assert_same(pair.a, seeded(partial(tr.randn_like, X)))
        assert isinstance(F.dropout(pair), TwoTensor)


def test_fake_tensors_draw_nothing_outside_their_mode():
    with torch._subclasses.FakeTensorMode():
        x = torch.ones(3, 4)
    state = torch.get_rng_state()
    with enabled():
        assert F.dropout(x).shape == nn.init.kaiming_uniform_(x).shape == x.shape
    assert x.uniform_().shape == torch.bernoulli(x).shape == x.shape  # after disable too
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_meta_tensor_moves_the_generator(mode):
    def program():
        with mode(), torch.device("meta"):
            F.dropout(nn.Linear(3, 3)(torch.randn(3)))
        return torch.rand(3)

    assert_as_override(program)


def test_the_unfused_attention_returns_its_weights():
    with enabled():
        result, weights = torch._scaled_dot_product_attention_math(X, X, X, None, 0.5)
    torch.testing.assert_close(weights @ X, result)


def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged)
    assert_as_override(lambda: (F.dropout(x) + torch.rand_like(x)).values())


def test_a_draw_that_is_left_to_stock_is_stocks():
    stock = seeded(partial(torch.randn, 3, dtype=torch.cfloat))
    with enabled(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(seeded(partial(torch.randn, 3, dtype=torch.cfloat)), stock)
    assert [
        (w.filename.endswith("stock_programs.py"), "of normal_" in str(w.message)) for w in caught
    ] == [(True, True)]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript():
    tr.override()  # which also changes the transformers' code
    with enabled():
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
