"""What the dropouts and their modules compute, and what they keep."""

import copy
import math
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from distribution_table import FLOATING
from helpers import KEY, allocations, assert_moments, assert_same, cpu_path, saved_bytes
from table import PERTURBATIONS, each

import torchrand as tr

MODULES = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize(
    "mask", [None, (6, 1, 70), (1, 40, 1), (6, 40, 1), (1, 1, 70), (70,), (40, 1), (1, 1, 1), ()]
)
def test_it_drops_where_bernoulli_is_one(dtype, mask, device):
    x = torch.randn(6, 40, 70).to(dtype)
    dropped = tr.bernoulli(0.4, x.shape if mask is None else mask, dtype=torch.bool, key=KEY)
    wide = x.to(torch.promote_types(dtype, torch.float32))
    expected = torch.where(dropped, 0, wide * (1 / (1 - 0.4))).to(dtype)
    for order in [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 0, 2)]:
        stored = x.permute(order).contiguous().permute(order).to(device)
        assert_same(tr.dropout(stored, 0.4, mask_shape=mask, key=KEY), expected)


def test_masks_with_windows_and_batched_keys(device):
    x, keys = torch.randn(4, 6, 10), tr.split(KEY, 4)
    window, block = tr.Window(x.shape, (1, 2, 3)), (slice(1, 3), slice(2, 5), slice(3, 9))
    part = x[block].to(device)
    for whole_key, own in ((KEY, KEY), (keys, keys[1:3])):
        expected = tr.dropout(x, mask_shape=(4, 1, 10), key=whole_key)[block]
        assert_same(tr.dropout(part, mask_shape=(4, 1, 10), key=own, window=window), expected)
        assert_same(
            tr.dropout1d(part, key=own, window=window), tr.dropout1d(x, key=whole_key)[block]
        )
    keys = tr.split(KEY, 6)
    dropped = tr.dropout(x.to(device), mask_shape=(6, 10), key=keys) == 0
    assert_same(dropped, tr.bernoulli(0.5, (6, 10), dtype=torch.bool, key=keys).expand(x.shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("path", tr.info()["cpu_paths"])
def test_every_half_precision_value_rounds_as_in_torch(dtype, path, device):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    for scale in (1.0, 1 / 0.9, 0.5, 1.5, 2.0**-9):
        with cpu_path(path):
            actual = tr.affine_dropout(x.to(device), 0, scale=scale, shift=-0.0)
        assert_same(actual, (x.float() * scale).to(dtype))


def test_reported_values():
    kept = tr.dropout(torch.full((99,), 7.0, dtype=torch.bfloat16), 0.1, key=KEY)
    assert kept.unique().tolist() == [0, 7.78125]
    assert_moments(tr.dropout(torch.ones(10**6), 0.7, key=KEY), 1, 1.52753**2)
    x = torch.randn(10**6, dtype=torch.float64)
    constants = {"scale": 1.026469126, "shift": 1.263244286, "fill": -1.7580993408}
    alpha = tr.alpha_dropout(x, 0.7, True, key=KEY)
    torch.testing.assert_close(
        alpha, tr.affine_dropout(x, 0.7, **constants, key=KEY), rtol=0, atol=1e-8
    )
    assert_moments(alpha, 0, 1)


def test_a_dropped_element_is_replaced():
    x = torch.tensor([math.inf, -math.inf, math.nan, -0.0]).repeat(50).requires_grad_()
    dropped = tr.bernoulli(0.5, 200, dtype=torch.bool, key=KEY)
    y = tr.dropout(x, key=KEY)
    assert_same(y, torch.where(dropped, 0, x))
    y.backward(torch.full_like(x, math.inf))
    assert_same(x.grad, torch.where(dropped, 0, math.inf))


def test_the_ends_of_p_and_evaluation():
    x = torch.randn(100)
    for function in (tr.dropout, tr.alpha_dropout):
        assert torch.equal(function(x, 0.0, True), x)
        assert torch.equal(function(x, 1.0, True), torch.zeros(100))
        assert function(x, 0.5, False) is x
        assert_same(function(x, 0.5, False, out=torch.empty(100)), x)
    assert tr.alpha_dropout(x) is x


@each([perturbation for perturbation in PERTURBATIONS if perturbation.writes])
def test_in_place_and_out(draw):
    x = torch.randn(30, 40)
    expected = draw.on(x, key=KEY)
    for out in (torch.empty(30, 40), torch.empty(40, 30).T, torch.empty(0)):
        assert draw.on(x, out=out, key=KEY) is out
        assert_same(out, expected)
    same = x.clone()
    assert_same(draw.on(same, out=same[1:1], key=KEY), expected)
    assert_same(draw.on(same, out=same.view(30, 40), key=KEY), expected)
    assert draw.on(x, inplace=True, key=KEY) is x
    assert_same(x, expected)


@each(PERTURBATIONS)
def test_backward_keeps_the_key_alone(draw):
    x = torch.randn(1000, requires_grad=True) + 1
    y = x.detach()
    function, options = getattr(tr, draw.name), dict(draw.options)

    def forward():
        return function(*[x, y][: draw.inputs], *draw.numbers, **options)

    assert saved_bytes(forward) == 0  # the key is kept as two integers
    assert allocations(forward) == [x.nbytes]
    if draw.writes:
        assert allocations(lambda: draw.on(x, inplace=True)) == []
        assert saved_bytes(lambda: draw.on(x, inplace=True)) == 0
        out = torch.empty(1000)
        assert allocations(lambda: draw.on(x, out=out)) == []


@pytest.mark.parametrize("name", ["dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout"])
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5, 6])
def test_channels_are_those_of_torch(name, rank):
    x = torch.ones((12, 11, 3, 3, 3, 3)[:rank])

    def shared_axes(y):
        return [bool((y == y.narrow(d, 0, 1)).all()) for d in range(rank)]

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stock = getattr(F, name)(x, 0.5, True)
    except RuntimeError:
        with pytest.raises(ValueError, match=name):
            getattr(tr, name)(x, 0.5, True)
        return
    ours = getattr(tr, name)(x, 0.5, True)
    assert shared_axes(ours) == shared_axes(stock)
    torch.testing.assert_close(ours.unique(), stock.unique())


@pytest.mark.parametrize("name", MODULES)
def test_modules(name):
    x = torch.randn(4, 20, 3)
    layer = getattr(tr.nn, name)(0.25, generator=tr.Generator(1))
    assert isinstance(layer, getattr(torch.nn, name)) and layer.state_dict() == {}
    function = getattr(
        tr,
        {"AlphaDropout": "alpha_dropout", "FeatureAlphaDropout": "feature_alpha_dropout"}.get(
            name, name.lower()
        ),
    )
    assert_same(layer(x), function(x, 0.25, True, key=tr.key(1)))
    stored = pickle.loads(pickle.dumps(layer))
    assert_same(stored(x), layer(x))
    assert layer.eval()(x) is x
    assert (getattr(tr.nn, name)(inplace=True)(x) is x) == ("Alpha" not in name)
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(stored))
    assert not torch.equal(traced(x), traced(x)) and traced.eval()(x) is x
    with pytest.raises(ValueError, match=name):
        getattr(tr.nn, name)(math.nan)
    with pytest.raises(TypeError, match="generator"):
        getattr(tr.nn, name)(generator=1)


def test_copies_of_a_module_share_its_generator():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), tr.nn.Dropout(generator=tr.Generator(1)))
    twin = copy.deepcopy(model)
    assert twin[1].generator is model[1].generator and twin[0].weight is not model[0].weight
    assert not torch.equal(twin[1](torch.ones(99)), model[1](torch.ones(99)))
    twin.eval()
    assert model[1].training


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [32, 49, 64, 65, 128, 196, 3 * 2**16, 2**16 + 1])
def test_a_coin_for_each_line(length, dtype):
    """Lines that are dense in memory have a loop of their own, in place too."""
    x = torch.randn(3, max(9000 // length, 2), length + 5, dtype=dtype)[..., :length]
    for mask, key in ((x.shape[:2], KEY), ((1, x.shape[1]), KEY), (x.shape[:2], tr.split(KEY, 3))):
        dropped = tr.bernoulli(0.5, (*mask, 1), dtype=torch.bool, key=key)
        drop = partial(tr.dropout, mask_shape=(*mask, 1), key=key)
        for path in tr.info()["cpu_paths"]:
            with cpu_path(path):
                for y in (drop(x), drop(x.clone(), inplace=True)):
                    assert_same(y, torch.where(dropped, 0, x * 2))


def test_a_line_whose_coin_ties():
    lines = 2**18
    ties = (tr.bernoulli(0.5 + 2**-17, lines, key=KEY) != tr.bernoulli(0.5, lines, key=KEY)).sum()
    y = tr.drop_path(torch.ones(lines, 64), 0.5 + 2**-17, key=KEY)
    assert ties > 0
    assert_same(y[:, -1] == 0, tr.bernoulli(0.5 + 2**-17, lines, dtype=torch.bool, key=KEY))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 64, 32, 32), (2, 192, 7, 7), (5, 1024, 3, 1), (9, 64, 1, 13)]
)
def test_channels_that_fill_whole_vectors_in_channels_last(shape, dtype, device):
    x = tr.randn(shape, key=KEY, dtype=dtype, device=device)
    last = x.contiguous(memory_format=torch.channels_last)
    kept = ~tr.bernoulli(0.5, size=(*shape[:2], 1, 1), dtype=torch.bool, key=KEY, device=device)
    for own in last, last[:, :, ::2]:
        assert_same(tr.dropout2d(own, 0.5, key=KEY), torch.where(kept, 2 * own, 0))
