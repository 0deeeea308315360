"""The noise functions and their modules, and stochastic rounding."""

import math

import pytest
import torch
from helpers import (
    KEY,
    allocations,
    assert_mean,
    assert_moments,
    assert_rate,
    assert_same,
    saved_bytes,
)

import torchrand as tr
from torchrand._arguments.dtypes import FLOAT8

TARGETS = [torch.bfloat16, torch.float16, *FLOAT8]


def test_each_is_its_definition():
    x, y = torch.randn(40, 30), torch.randn(40, 30)
    dropped, z = tr.bernoulli(0.2, x.shape, dtype=torch.bool, key=KEY), tr.randn_like(x, key=KEY)
    assert_same(tr.dropout_add(x, y, 0.2, key=KEY), y + tr.dropout(x, 0.2, key=KEY))
    assert_same(tr.dropout_add(x[0], y, 0.2, key=KEY), y + tr.dropout(x[0], 0.2, key=KEY))
    assert_same(tr.dropout_add(x, y, 0.2, False), y + x)
    assert_same(tr.merge(x, y, 0.2, key=KEY), torch.where(dropped, y, x))
    assert_same(tr.merge(x[0], y, 0.2, key=KEY), torch.where(dropped, y, x[0]))
    assert_same(tr.drop_path(x, 0.2, key=KEY), tr.dropout(x, 0.2, mask_shape=(40, 1), key=KEY))
    assert_same(tr.gaussian_dropout(x, 0.2, key=KEY), x * tr.normal(1, 0.5, x.shape, key=KEY))
    assert_same(tr.gaussian_noise(x, 0.75, key=KEY), x + 0.75 * z)
    assert_moments(tr.gaussian_dropout(torch.ones(10**6), 0.7, key=KEY), 1, 1.52753**2)


def test_dtypes_promote_as_in_an_addition():
    assert tr.merge(torch.ones(()), torch.ones(3).half()).dtype == torch.float16
    x, residual = torch.randn(99).bfloat16().requires_grad_(), torch.randn(99)
    y = tr.dropout_add(x, residual, key=KEY)
    assert_same(y, residual + tr.dropout(x.float(), key=KEY))
    assert_same(torch.autograd.grad(y.sum(), x)[0], tr.dropout(torch.ones_like(x), key=KEY))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_noise_with_a_tensor_std(dtype):
    x, std = torch.randn(999).to(dtype), torch.full((999,), 0.75, requires_grad=True)
    y = tr.gaussian_noise(x, std, key=KEY)
    assert_same(y, tr.gaussian_noise(x, 0.75, key=KEY))
    assert_same(torch.autograd.grad(y.sum(), std)[0], tr.randn(999, key=KEY))


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (tr.nn.DropPath, tr.drop_path),
        (tr.nn.GaussianDropout, tr.gaussian_dropout),
        (tr.nn.GaussianNoise, tr.gaussian_noise),
    ],
)
def test_modules(module, function):
    x, layer = torch.randn(30, 4, requires_grad=True), module(0.25, generator=tr.Generator(1))
    assert_same(layer(x), function(x, 0.25, key=tr.key(1)))
    assert saved_bytes(lambda: layer(x)) == 0 and layer.state_dict() == {} and "0.25" in repr(layer)
    assert layer.eval()(x) is x
    with pytest.raises(ValueError, match=module.__name__):
        module(-1)


def every_value(dtype):
    codes = torch.arange(2 ** (8 * dtype.itemsize))
    return codes.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)


@pytest.mark.parametrize("dtype", TARGETS)
def test_representable_values_are_left_alone(dtype, device):
    values = every_value(dtype)
    for source in (values, values.float(), values.double()):
        assert_same(tr.stochastic_round(source.to(device), dtype), values)
    assert_same(tr.stochastic_add_(values.to(device, copy=True), -0.0), values)


@pytest.mark.parametrize("dtype", TARGETS)
@pytest.mark.parametrize("source", [torch.float32, torch.float64])
def test_rounding_is_unbiased_between_any_neighbours(dtype, source, device):
    values = every_value(dtype).double()
    values = values[values.isfinite()].unique()
    middle = len(values) // 2
    for i in (0, middle - 1, middle, middle + 3, middle + middle // 2, len(values) - 2):
        low, high = values[i : i + 2].tolist()
        x = torch.full((100_000,), low + (high - low) * 0.3125, dtype=source, device=device)
        rounded = tr.stochastic_round(x, dtype, key=KEY).double()
        assert rounded.unique().tolist() == [low, high]
        assert_rate((rounded == high).sum(), len(x), 0.3125)


def test_small_fractions_are_not_lost():
    assert_mean(
        tr.stochastic_round(torch.full((10**6,), 1 + 2**-10), torch.bfloat16, key=KEY), 1 + 2**-10
    )
    x = tr.stochastic_round(torch.full((2 * 10**7,), 2.0**-42), torch.float16, key=KEY)
    assert_rate(x.count_nonzero(), len(x), 2**-18)
    x = tr.stochastic_add_(
        torch.ones(2 * 10**7, dtype=torch.bfloat16), 1.0, alpha=2.0**-26, key=KEY
    )
    assert_rate((x > 1).sum(), len(x), 2**-19)


def test_finite_values_saturate():
    x = torch.tensor([1e5, -1e38, math.inf, math.nan])
    assert_same(
        tr.stochastic_round(x, torch.half), torch.tensor([65504, -65504, math.inf, math.nan]).half()
    )


def test_an_optimiser_step():
    weight = torch.nn.Parameter(torch.ones(100_000, dtype=torch.bfloat16))
    grad = torch.ones(100_000)
    with pytest.raises(RuntimeError, match="leaf"):
        tr.stochastic_add_(weight, grad)
    with torch.no_grad():
        assert allocations(lambda: tr.stochastic_add_(weight, grad, alpha=-1e-4)) == []
    assert_mean(weight, 1 - 1e-4)


def test_gradients_pass_straight_through():
    x, other = torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True)
    y = tr.stochastic_add_(tr.stochastic_round(x, torch.bfloat16), other, alpha=3)
    assert [g.tolist() for g in torch.autograd.grad(y.sum(), (x, other))] == [[1] * 5, [3] * 5]


def test_out_and_bad_dtypes():
    x, out = torch.randn(99), torch.empty(99, dtype=torch.bfloat16)
    assert tr.stochastic_round(x, torch.bfloat16, out=out, key=KEY) is out
    assert_same(out, tr.stochastic_round(x, torch.bfloat16, key=KEY))
    for dtype, options in [(torch.int8, {}), (torch.float16, {"out": out})]:
        with pytest.raises(TypeError, match="stochastic_round"):
            tr.stochastic_round(x, dtype, **options)
