"""Chosen words reach what sampling never would."""

import itertools
import math
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from distribution_table import FILLS
from native_build import accepted_share, feed, share_of_margin
from scipy import stats
from table import each_params

pytestmark = pytest.mark.xdist_group("probe")  # which is compiled once

TOP = 0xFFFFFFFF
both = pytest.mark.parametrize("wide", [False, True], ids=["float32", "float64"])


def digits(u, wide):
    """The words that spell the binary fraction u, and the unit that they stand for."""
    places = [0, 1, 16] if wide else [0, 16]
    whole = int(u * 2 ** (32 * len(places)))
    words = {j: whole >> 32 * i & TOP for i, j in enumerate(reversed(places))}
    return words, Fraction(2 * whole + 1, 2 ** (32 * len(places) + 1))


@both
@pytest.mark.parametrize("exponent", [18, 24, 31, 33, 47, 63, 200])
def test_normal_and_exponential_follow_the_digits_at_both_ends(wide, exponent):
    close = {"rel": 2e-15 if wide else 6e-7, "abs": 0}
    for distance in (Fraction(4, 3 * 2**exponent), 1 - Fraction(4, 3 * 2**exponent)):
        words, unit = digits(distance, wide)
        with mp.workdps(80):
            u = mp.mpf(unit.numerator) / unit.denominator
            z, e = float(mp.sqrt(2) * mp.erfinv(2 * u - 1)), float(-mp.log(u))
        assert feed("normal", (0, 1), words, wide=wide)[0] == pytest.approx(z, **close)
        assert feed("exponential", (1,), words, wide=wide)[0] == pytest.approx(e, **close)


def test_normal_reaches_nine_deviations_symmetrically():
    assert feed("normal", (0, 1), {}, rest=TOP)[0] == -feed("normal", (0, 1), {})[0] > 9


@both
@pytest.mark.parametrize("a", [-1.0, 0.25, 4.99, 5.01, 30.0, 1000.0])
def test_trunc_normal_inverts_its_tail(wide, a):
    for u in (Fraction(1, 1000), Fraction(1, 2), 1 - Fraction(1, 2**20), 1 - Fraction(1, 2**62)):
        words, unit = digits(u, wide)
        x = feed("trunc_normal", (0, 1, a, math.inf), words, wide=wide)[0]
        with mp.workdps(60):
            above = mp.log(mp.ncdf(-a) * (1 - unit).numerator / unit.denominator)
            exact = mp.findroot(lambda z, above=above: mp.log(mp.ncdf(-z)) - above, x)
        assert x == pytest.approx(float(exact), rel=4e-15 if wide else 8e-7, abs=0)


@both
@each_params([fill for fill in FILLS if fill.name != "randint"])
def test_extreme_words_stay_in_the_support(draw, params, wide):
    low, high = draw.reference(*params).support()
    extremes = [0, 1, 0x7FFFFFFF, 0x80000000, TOP]
    for first, second, rest in itertools.product(extremes, repeat=3):
        words = {0: first, 1: second}
        value, _ = feed(draw.name, params, words, wide=wide, rest=rest, halfword=first >> 16)
        assert math.isfinite(value)
        assert low - 1e-12 * abs(low) <= value <= high + 1e-12 * abs(high)
        assert draw.name != "uniform" or value < params[1]
        assert value > 0 or draw.name not in ("exponential", "log_normal", "gamma", "beta")


@pytest.mark.parametrize("p", [0.3, 0.5, 1e-30, 5e-324, 1 - 2.0**-53])
def test_bernoulli_compares_every_digit(p):
    places = 16 + 32 * 34
    for step, heads in ((-1, 1), (0, 0)):
        whole = int(Fraction(p) * 2**places) + step
        words = {16 + j: whole >> 32 * (33 - j) & TOP for j in range(34)}
        assert feed("bernoulli", (p,), words, halfword=whole >> 32 * 34)[0] == heads


def test_certain_outcomes_hold_for_any_words():
    for halfword, rest in itertools.product([0, 0xFFFF], [0, TOP]):
        assert feed("bernoulli", (0,), {}, rest=rest, halfword=halfword)[0] == 0
        assert feed("bernoulli", (1,), {}, rest=rest, halfword=halfword)[0] == 1
        assert feed("binomial", (7, 0), {}, rest=rest) == (0, True)
        assert feed("binomial", (7, 1), {}, rest=rest) == (7, True)


REJECTION = [
    ("binomial", stats.binom, p) for p in [(20, 0.5), (23, 0.45), (1000, 0.01), (100, 0.3)]
]
REJECTION += [("poisson", stats.poisson, (rate,)) for rate in (10, 11.5, 14.05, 30)]


@pytest.mark.parametrize(("name", "reference", "params"), REJECTION)
def test_rejection_gives_each_count_its_mass(name, reference, params):
    """Integrates over both words, so a hat that dips under the mass function would show."""
    steps = 6000
    found = np.array(
        [accepted_share(name, params, int((i + 0.5) * 2**32 / steps)) for i in range(steps)]
    )
    assert found[:, 1].max() < 1
    mass = np.bincount(found[:, 0].astype(int), found[:, 1]) / found[:, 1].sum()
    assert np.abs(mass - reference(*params).pmf(np.arange(len(mass)))).max() < 1.5 / steps


@pytest.mark.parametrize("prob", [0, 1e-9, 0.01, 0.5], ids=["poisson", "rare", "uneven", "even"])
def test_float32_never_misjudges_a_count(prob):
    chance, worst = np.random.default_rng(0), 0
    for mean in np.exp(chance.uniform(np.log(10.1), np.log(9e15 * (prob or 1)), 20_000)):
        first = round(mean / prob) if prob else mean
        count = np.clip(round(mean + chance.normal() * 4 * mean**0.5), 0, first if prob else np.inf)
        worst = max(worst, share_of_margin(first, prob, count, np.exp(-chance.uniform(0, 60))))
    assert 0 < worst < 0.5
