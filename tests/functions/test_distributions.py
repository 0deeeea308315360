"""The values follow their laws: SciPy's, and the right values for faults reported elsewhere."""

import math

import numpy as np
import pytest
import torch
from distribution_table import FILLS, FLOATING
from helpers import KEY, assert_mean, assert_moments, assert_rate, assert_same, chunks
from scipy import stats
from table import each, each_params

import torchrand as tr

FIVE_SIGMA = 5.7e-7
HALVES = [torch.float16, torch.bfloat16]
QUANTILES = [5e-5, 1e-3, *np.linspace(0.01, 0.99, 50), 1 - 1e-3, 1 - 1e-4]


@each_params(FILLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_goodness_of_fit(draw, params, dtype):
    if draw.discrete:
        dtype = dtype if dtype is torch.float64 and dtype in draw.dtypes else torch.int64
    reference, n = draw.reference(*params), 500_000
    x = draw.function(*params, n, dtype=dtype, key=KEY).double().numpy()
    edges = reference.ppf(QUANTILES)
    if not draw.discrete:  # half-way between values of the dtype, and away from its ends
        limits = torch.finfo(dtype)
        edges = torch.tensor(edges[(abs(edges) > limits.tiny) & (abs(edges) < limits.max)]).to(
            dtype
        )
        edges = (edges.double() / 2 + edges.nextafter(edges + math.inf).double() / 2).numpy()
        edges = edges[
            edges < reference.support()[1] * (1 - 4 * limits.eps * np.sign(reference.support()[1]))
        ]
    edges = np.unique(edges[reference.cdf(edges) < 1 - 1e-5])
    counts = np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)
    assert stats.chisquare(counts, n * np.diff([0, *reference.cdf(edges), 1])).pvalue > FIVE_SIGMA


@each(FILLS)
def test_elements_are_uncorrelated(draw):
    generator = tr.Generator(1)
    x, y = (stats.zscore(stats.rankdata(draw((200_000,), generator=generator))) for _ in range(2))
    for a, b in [(x[1:], x[:-1]), (x[4:], x[:-4]), (x[1:100_000], x[2::2]), (x, y)]:
        assert_mean(torch.tensor(a * b), 0)


@each([fill for fill in FILLS if torch.float16 in fill.dtypes])
@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_is_float32_rounded_into_the_support(draw, dtype):
    actual, single = draw((200_000,), dtype, key=KEY), draw((200_000,), torch.float32, key=KEY)
    limits = torch.finfo(dtype)
    low, high = (
        torch.tensor(float(end)).to(dtype) for end in draw.reference(*draw.params[0]).support()
    )
    if draw.name in ("uniform", "beta"):
        high = high.nextafter(low)
    if low == 0 and not draw.discrete:
        low = low.nextafter(high)
    assert_same(actual, single.to(dtype).clamp(low, high).clamp(limits.min, limits.max))


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("low", [0, 1])
def test_uniform_never_gives_its_upper_bound(dtype, low):
    for x in chunks(tr.uniform, low, low + 1, total=10**8, dtype=dtype):
        assert low <= x.min() and x.max() < low + 1


@pytest.mark.parametrize("dtype", FLOATING)
def test_bounds_that_the_dtype_lacks(dtype):
    for x in (
        tr.uniform(0.1, 0.103, 10**5, dtype=dtype),
        tr.trunc_normal(0, 1, 0.1, 0.103, 10**5, dtype=dtype),
    ):
        assert x.double().min() >= 0.1 and x.double().max() <= 0.103
    point = torch.full((9,), 0.1, dtype=dtype)
    assert_same(tr.uniform(0.1, 0.1, 9, dtype=dtype), point)
    assert_same(tr.trunc_normal(0, 1, 0.1, 0.1, 9, dtype=dtype), point)
    assert_same(tr.normal(0.1, 0, 9, dtype=dtype), point)
    assert_same(tr.trunc_normal(0.1, 0, -1, 1, 9, dtype=dtype), point)
    assert (tr.trunc_normal(5, 0, -1, 1, 9, dtype=dtype) == 1).all()


def test_bfloat16_uniform_is_fine_near_zero():
    x = tr.rand(10**7, dtype=torch.bfloat16, key=KEY)
    assert_rate((x.float() < 0.001).sum(), 10**7, 0.001)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_narrow_trunc_normal_has_no_value_near_its_bounds(dtype):
    for x in chunks(tr.trunc_normal, 0, 0.002, -2, 2, total=10**8, dtype=dtype):
        assert x.abs().max() < 0.002 * 7


def test_exponential_is_fine_near_zero_and_finite():
    small = 0
    for x in chunks(tr.exponential, 1, total=10**9):
        least, most = torch.aminmax(x)
        assert least > 0 and most < math.inf
        small += int((x < 2**-24).sum()) if least < 2**-24 else 0
    assert_rate(small, 10**9, 2**-24)


def test_bernoulli_at_the_ends():
    assert not any(x.any() for x in chunks(tr.bernoulli, 1e-30, total=10**9, dtype=torch.bool))
    assert not any(x.any() for x in chunks(tr.bernoulli, 0, total=10**8, dtype=torch.bool))
    assert all(x.all() for x in chunks(tr.bernoulli, 1, total=10**8, dtype=torch.bool))
    rare = sum(x.sum() for x in chunks(tr.bernoulli, 3e-6, total=10**8, dtype=torch.bool))
    assert_rate(rare, 10**8, 3e-6)


def test_normal_goes_past_five_deviations():
    far = sum((x.abs() > 5).sum() for x in chunks(tr.normal, 0, 1, total=10**8))
    assert_rate(far, 10**8, 2 * stats.norm.sf(5))


def test_no_value_of_trunc_normal_is_favoured():
    assert tr.trunc_normal(size=10**6, key=KEY).unique(return_counts=True)[1].max() < 10


MOMENTS = [
    (tr.log_normal, (2, 0.5), 8.37290, 4.46225**2),
    (tr.trunc_normal, (0, 1, -2, 2), 0, 0.87963**2),
    (tr.trunc_normal, (0, 1, 1, math.inf), 1.52514, 0.199098),
    (tr.trunc_normal, (0, 1, 5.5, 1e6), 5.67141, 0.027862),
    (tr.exponential, (2,), 0.5, 0.25),
    (tr.gamma, (2, 2), 1, 0.5),
    (tr.binomial, (20, 0.2), 4, 1.78885**2),
    (tr.binomial, (1e8, 1e-6), 100, 100),
]


@pytest.mark.parametrize(("function", "params", "mean", "variance"), MOMENTS)
def test_moments(function, params, mean, variance):
    assert_moments(function(*params, 10**6, key=KEY), mean, variance)


def test_binomial_at_its_largest_count():
    x = tr.binomial(2**53, 0.25, 10**6, dtype=torch.int64, key=KEY) - 2**51
    assert_moments(x, 0, 2**53 * 0.25 * 0.75)
    assert_mean(x % 2, 0.5)


def test_rounding_never_lifts_a_binomial_past_its_count():
    assert tr.binomial(259, 1.0, 5, dtype=torch.bfloat16).tolist() == [258] * 5


def test_parameters_are_not_rounded_to_the_dtype():
    x = tr.bernoulli(1 - 2**-13, 10**7, dtype=torch.bfloat16, key=KEY)
    assert_rate((x == 0).sum(), 10**7, 2**-13)
    assert_mean(tr.normal(1.002, 0.02, 10**6, dtype=torch.bfloat16, key=KEY), 1.002)


@pytest.mark.parametrize("dtype", FLOATING)
def test_overflow_stays_finite(dtype):
    assert tr.normal(3e38, 3e38, 1000, dtype=dtype).isfinite().all()
    x = tr.log_normal(0, 1000, 1000, dtype=dtype)
    assert x.isfinite().all() and (x > 0).all()


def test_a_narrow_uniform_is_the_real_one_rounded():
    counts = tr.uniform(2**24, 2**24 + 6, 60_000, key=KEY).unique(return_counts=True)[1]
    for count, share in zip(counts, (1 / 6, 1 / 3, 1 / 2), strict=True):
        assert_rate(count, 60_000, share)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_poisson_at_its_largest_rate(dtype):
    x = tr.poisson(1e16, 10**6, dtype=dtype, key=KEY) - 10**16
    assert_moments(x, 0, 1e16)
    assert_mean(x % 2, 0 if dtype.is_floating_point else 0.5)


def test_counts_at_the_ends():
    assert not tr.poisson(0, 999).any() and (tr.geometric(1, 999) == 1).all()
    assert tr.poisson(127, 999, dtype=torch.int8).max() == 127
    assert (tr.geometric(1e-30, 99, dtype=torch.int16) == 32767).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tiny_beta_is_seldom_in_the_middle(dtype):
    x = tr.beta(0.001, 0.001, 4 * 10**6, dtype=dtype, key=KEY)
    assert_rate(((x > 0.4) & (x < 0.6)).sum(), x.numel(), 0.000405)


@pytest.mark.parametrize(
    "a", [(1.0, 2.0, 5.0), (1e-4, 2e-4, 1e-4), (1e8, 1e8, 2e8), (0.01, 1e3, 1.0)]
)
def test_dirichlet_has_beta_marginals(a):
    x = tr.dirichlet(torch.tensor(a, dtype=torch.float64), 200_000, key=KEY)
    assert (x > 0).all() and ((x.sum(-1) - 1).abs() < 1e-15).all()
    for i, own in enumerate(a):
        reference = stats.beta(own, sum(a) - own)
        assert_mean(x[:, i], reference.mean(), reference.std())
        for edge in (reference.mean(), reference.mean() / 2):
            assert_rate((x[:, i] < edge).sum(), len(x), reference.cdf(edge))


@pytest.mark.parametrize("dtype", FLOATING)
def test_dirichlet_stays_inside_the_unit_interval(dtype):
    x = tr.dirichlet([0.02, 0.2], 100_000, dtype=dtype, key=KEY)
    assert x.min() > 0 and x.max() == 1 - torch.finfo(dtype).eps / 2
    assert (x.double().sum(-1) - 1).abs().max() <= torch.finfo(dtype).eps
    assert tr.dirichlet([2.0], dtype=dtype) == 1
