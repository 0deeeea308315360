"""Backward, double backward, forward mode and in-place use."""

import math

import pytest
import torch
from distribution_table import FILLS
from helpers import KEY, assert_mean, assert_same
from table import PERTURBATIONS, each
from torch.autograd import gradcheck, gradgradcheck

import torchrand as tr

# Their samples move smoothly with the parameters, so finite differences apply.
INVERTED = [fill for fill in FILLS if not fill.discrete and fill.name not in ("gamma", "beta")]


def check(function, *inputs):
    inputs = [x.double().requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


@each(PERTURBATIONS)
def test_perturbations(draw, device):
    function, options = getattr(tr, draw.name), {**dict(draw.options), "key": KEY}
    inputs = [torch.randn(3, 4, device=device), torch.randn(4, device=device)][: draw.inputs]
    check(lambda *x: function(*x, *draw.numbers, **options), *inputs)
    options.update(key=tr.split(KEY, 3), window=tr.Window((9, 9), (1, 2)))
    check(lambda *x: function(*x, *draw.numbers, **options), *inputs)


@each([perturbation for perturbation in PERTURBATIONS if perturbation.writes])
def test_perturbations_that_write(draw):
    def on_a_view(x):
        y = x * x
        draw.on(y[1:].T, inplace=True, mask_shape=(4, 1), key=KEY)
        return y

    def into(x, out):
        out = out * out
        draw.on(x, out=out[1], key=KEY)
        return out

    check(lambda x: draw.on(x * x, inplace=True, key=KEY), torch.randn(3, 4))
    check(on_a_view, torch.randn(3, 4))
    check(into, torch.randn(4), torch.randn(2, 4))
    check(lambda out: into(torch.ones(4, dtype=torch.float64), out), torch.randn(2, 4))


@each(INVERTED)
def test_parameters(draw, device):
    shapes = [(3, 1), (4,), (), (3, 4)]
    params = [torch.full(s, p, device=device) for p, s in zip(draw.params[0], shapes, strict=False)]
    check(lambda *p: draw.function(*p, (3, 4), key=KEY), *params)
    fill = getattr(tr, draw.name + "_")
    check(lambda x, *p: fill(x * x, *p, key=KEY), torch.randn(3, 4, device=device), *params)


@pytest.mark.parametrize(
    "bounds", [(6.0, 7.0), (-30.0, -29.0), (1.0, 1.01), (-math.inf, 0.5), (8.0, math.inf)]
)
def test_trunc_normal_in_its_tails(bounds, device):
    finite = [torch.tensor(b) for b in bounds if math.isfinite(b)]

    def draw(mean, std, *ends):
        a = ends[0] if math.isfinite(bounds[0]) else bounds[0]
        b = ends[-1] if math.isfinite(bounds[1]) else bounds[1]
        return tr.trunc_normal(mean, std, a, b, 20, key=KEY)

    check(draw, torch.tensor(0.1, device=device), torch.tensor(0.9), *finite)


@each(INVERTED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_dtypes_have_the_gradients_of_float64(draw, dtype):
    grads = []
    for kind in (dtype, torch.float64):
        params = [torch.full((500,), p, dtype=kind, requires_grad=True) for p in draw.params[0]]
        grads.append(torch.autograd.grad(draw.function(*params, key=KEY).sum(), params))
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(*grads, check_dtype=False, rtol=tolerance, atol=tolerance)


def test_a_discrete_draw_has_gradient_zero():
    p = torch.full((5,), 0.5, requires_grad=True)
    assert not torch.autograd.grad(tr.bernoulli(p).sum(), p)[0].any()
    assert not tr.bernoulli(p, dtype=torch.bool).requires_grad


@each([fill for fill in FILLS if torch.float32 in fill.dtypes])
def test_filling_in_place(draw):
    weight = torch.nn.Parameter(torch.zeros(4, 5))
    assert draw.over(weight, key=KEY) is weight and weight.is_leaf and weight.requires_grad
    draw.over(weight[0], key=KEY)
    assert_same(weight, draw((4, 5), torch.float32, key=KEY))

    y = weight * 2
    draw.over(y[:2])
    y.sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize(
    "write",
    [
        tr.normal_,
        lambda x: tr.dropout(x, inplace=True),
        lambda x: tr.dropout(torch.ones(4), out=x),
        lambda x: torch.ops.torchrand.dropout_(x, KEY, 0.5),
        lambda x: torch.ops.torchrand.uniform_(x, KEY, 0.0, 1.0),
    ],
)
@pytest.mark.parametrize("detach", [False, True])
def test_autograd_notices_a_write(write, detach):
    y = torch.randn(4, requires_grad=True).exp()
    total = y.sum()
    write(y.detach() if detach else y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_what_autograd_forbids_is_not_written():
    leaf, g = torch.ones(8, requires_grad=True), tr.Generator(0)
    for tensor in (leaf, leaf[:4]):
        with pytest.raises(RuntimeError, match="leaf"):
            tr.dropout(tensor, inplace=True, generator=g)
        with pytest.raises(RuntimeError, match="leaf"):
            torch.ops.torchrand.dropout_(tensor, KEY, 0.5)
    piece = (leaf * 1).chunk(2)[0]
    with pytest.raises(RuntimeError, match="multiple views"):
        tr.dropout(piece, inplace=True)
    assert (leaf == 1).all() and (piece.detach() == 1).all() and g.get_offset() == 0


def test_later_draws_do_not_change_the_backward_mask():
    x, g = torch.ones(100, requires_grad=True), tr.Generator(0)
    y = tr.dropout(x, generator=g)
    g.manual_seed(5).reserve(8)
    y.sum().backward()
    assert_same(x.grad, y)


def test_half_precision_gradients_are_summed_in_float32():
    mean = torch.tensor(0.0, requires_grad=True)
    tr.normal(mean, 1, 100_001, dtype=torch.float16).float().sum().backward()
    assert mean.grad == 100_001


@pytest.mark.parametrize(
    ("std", "a"), [(1e-4, 1.0), (1e-4, 0.1), (1.0, 1000.0), (1.0, 1e5), (1e-20, 1.0)]
)
def test_far_from_the_mean_trunc_normal_moves_as_an_exponential(std, a):
    """x = a + e std^2 / (a - mean), for an exponential e."""
    params = [torch.tensor(p, requires_grad=True) for p in (0.0, std, a)]
    x = tr.trunc_normal(*params, math.inf, 5000, key=KEY)
    e = float(-torch.log1p(-tr.rand(5000, dtype=torch.float64, key=KEY)).mean())
    expected = [e * (std / a) ** 2, 2 * e * std / a, 1]
    assert torch.autograd.grad(x.mean(), params) == pytest.approx(expected, rel=1e-4, abs=1e-44)


@pytest.mark.parametrize("std", [0.0, 1e-6])
def test_far_from_its_bounds_trunc_normal_moves_as_a_normal(std):
    std = torch.full((99,), std, requires_grad=True)
    tr.trunc_normal(100, std, 0, 200, key=KEY).sum().backward()
    torch.testing.assert_close(std.grad, tr.randn(99, key=KEY))


def test_a_leaf_that_is_a_view_is_filled_as_a_parameter():
    weight = torch.zeros(2, 3).T.requires_grad_()
    assert_same(tr.normal_(weight, key=KEY), tr.randn(3, 2, key=KEY))


def test_an_operator_does_not_take_small_tensors_for_numbers():
    mean = torch.zeros(1, requires_grad=True)
    assert torch.ops.torchrand.normal(KEY, [2], mean, torch.ones(1)).requires_grad


@each([fill for fill in FILLS if not fill.discrete])
def test_numbers_mix_with_tensors_on_another_device(draw):
    first = torch.full((3,), draw.params[0][0], device="meta")

    def function(x):
        return draw.function(x, *draw.params[0][1:], key=KEY)

    assert torch.func.jvp(function, (first,), (first,))[1].is_meta
    assert torch.func.grad(lambda x: function(x).sum())(first).is_meta


def mean_gradients(function, params, statistic):
    params = [torch.full((200_000,), p, dtype=torch.float64, requires_grad=True) for p in params]
    return torch.autograd.grad(statistic(function(*params, key=KEY)).sum(), params)


@pytest.mark.parametrize("a", [1e-4, 0.05, 0.9, 2.5, 1e3, 1e8])
def test_gamma_has_the_gradients_of_its_moments(a):
    by_a, by_rate = mean_gradients(tr.gamma, (a, 2.0), lambda x: x)
    assert_mean(by_a, 1 / 2)
    assert_mean(by_rate, -a / 4)
    assert_mean(mean_gradients(tr.gamma, (a, 1.0), lambda x: x * x)[0], 2 * a + 1)


@pytest.mark.parametrize(("a", "b"), [(2.0, 5.0), (1e-3, 1e-3), (0.5, 3.0), (3.0, 1e6), (1e8, 1e8)])
def test_beta_and_dirichlet_have_the_gradients_of_their_means(a, b):
    def first_of_dirichlet(a, b, key):
        return tr.dirichlet(torch.stack([a, b], -1), key=key)[:, 0]

    for function in (tr.beta, first_of_dirichlet):
        by_a, by_b = mean_gradients(function, (a, b), lambda x: x)
        assert_mean(by_a, b / (a + b) ** 2)
        assert_mean(by_b, -a / (a + b) ** 2)


@pytest.mark.parametrize("function", [tr.gamma, tr.beta])
def test_implicit_gradients_agree_between_modes_and_dtypes(function):
    a = torch.tensor([0.3, 2.0, 50.0]).repeat(20_000).requires_grad_()
    x = function(a, 2.0, key=KEY)
    (grad,) = torch.autograd.grad(x.sum(), a, create_graph=True)
    forward = torch.func.jvp(lambda a: function(a, 2.0, key=KEY), (a,), (torch.ones_like(a),))[1]
    torch.testing.assert_close(forward, grad)
    assert_mean(grad[1::3], 1 / 2 if function is tr.gamma else 2 / 16)
    with pytest.raises(NotImplementedError):
        grad.sum().backward()


@pytest.mark.parametrize("dim", [0, -1])
def test_gumbel_softmax(dim, device):
    check(lambda x: tr.gumbel_softmax(x, 0.7, dim=dim, key=KEY), torch.randn(3, 4, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_tiny_gammas_have_finite_gradients(dtype):
    a = torch.full((5000, 3), 0.005, dtype=dtype, requires_grad=True)
    for x in (tr.gamma(a), tr.beta(a, 1.0), tr.dirichlet(a)):
        assert torch.autograd.grad(x.log().sum(), a)[0].isfinite().all()
