"""The elementary functions against mpmath. docs/accuracy.md states these bounds."""

import mpmath as mp
import numpy as np
import pytest
from native_build import maths

pytestmark = pytest.mark.xdist_group("probe")  # which is compiled once


def probit(p):
    with mp.workdps(80):
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)


def stirling_error(n):
    return mp.loggamma(n) - ((n - 0.5) * mp.log(n) - n + mp.log(2 * mp.pi) / 2)


def spread(low, high, n=1500):
    """Points that are even in the range, and points that are even in their logarithm."""
    random = np.random.default_rng(0)
    points = [random.uniform(low, high, n), [low, high]]
    for end in (low, high):
        least = low if low > 0 else 1e-30
        if abs(end) > least:
            points.append(np.sign(end) * np.exp(random.uniform(np.log(least), np.log(abs(end)), n)))
    return np.concatenate(points)


# name, reference, dtype, ranges, the largest error in units in the last place
BOUNDS = [
    ("log", mp.log, np.float32, [(1.2e-38, 3e38), (0.5, 2)], 1.5),
    ("log", mp.log, np.float64, [(2.3e-308, 1e308), (0.5, 2)], 1.5),
    ("log1p", mp.log1p, np.float32, [(-0.999, 1), (1, 1e9)], 3),
    ("log1p", mp.log1p, np.float64, [(-0.999, 1), (1, 1e9)], 3),
    ("exp", mp.exp, np.float32, [(-104, 88.7)], 1.5),
    ("exp", mp.exp, np.float64, [(-746, 709.7)], 1.5),
    ("expm1", mp.expm1, np.float64, [(-40, 0)], 2),
    ("sinpi", mp.sinpi, np.float32, [(-0.5, 0.5)], 3),
    ("sinpi", mp.sinpi, np.float64, [(-0.5, 0.5)], 3),
    ("probit", probit, np.float32, [(2.0**-124, 0.5), (1e-6, 0.01)], 5),
    ("probit", probit, np.float64, [(2.0**-124, 0.5), (1e-6, 0.01)], 5),
    ("mills_ratio", lambda z: mp.ncdf(-z) / mp.npdf(z), np.float64, [(0, 40), (40, 1e6)], 6),
    ("erf", lambda z: mp.erf(z / mp.sqrt(2)), np.float64, [(-9, 9)], 8),
]


@pytest.mark.parametrize(("name", "reference", "dtype", "ranges", "ulps"), BOUNDS)
def test_error_in_ulps(name, reference, dtype, ranges, ulps):
    points = np.concatenate([spread(*each, 200 if name == "probit" else 1500) for each in ranges])
    worst = 0
    with mp.workdps(50):
        for x in points.astype(dtype).tolist():
            exact = reference(mp.mpf(x))
            error = abs(maths(name, dtype is np.float64, x) - exact)
            worst = max(worst, error / float(np.spacing(abs(dtype(exact)))))
    assert worst <= ulps


def test_stirling_error():
    with mp.workdps(50):
        for n in [*range(1, 200), 1e3, 1e6, 1e16]:
            assert abs(maths("stirling_error", True, n) - stirling_error(mp.mpf(n))) < 5e-11


@pytest.mark.parametrize("wide", [False, True])
def test_exp_saturates(wide):
    for x in (800, 1e30, np.inf):
        assert maths("exp", wide, x) == np.inf
        assert maths("exp", wide, -x) == 0
