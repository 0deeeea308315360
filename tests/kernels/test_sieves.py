"""The bounds by which a choosing kernel rules classes out before it scores them."""

import itertools
import math
import random

import pytest
from native_build import is_ruled_out

pytestmark = pytest.mark.xdist_group("probe")  # which is compiled once

LAST = 2**32 - 1
# The bounds are tightest where the gap to the last word is near a power of two.
EDGES = [0, 1, *(LAST - max(2**k + step, 0) for k in range(32) for step in (-2, -1, 0, 1))]
SIZES = [0.0, 1e-45, 1e-38, 1e-30, 1e-7, 0.3, 1.0, 17.0, 1e4, 1e12, 1e30, 3.4e38]
TEMPERATURES = [0.0, 1e-300, 1e-40, 1e-30, 1e-3, 0.7, 1.0, 100.0, 1e30, 3.4e38]


def columns():
    seeded = random.Random(0)
    return itertools.product([*EDGES, *(seeded.getrandbits(32) for _ in range(50))], (0, LAST))


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_no_logit_is_ruled_out_by_its_own_score(temperature):
    for words, size, sign in itertools.product(columns(), SIZES, (1, -1)):
        assert not is_ruled_out(sign * size, sign * size, words, temperature), (words, sign * size)


def test_no_weight_is_ruled_out_by_its_own_score():
    for words, weight in itertools.product(columns(), SIZES[1:]):
        assert not is_ruled_out(weight, weight, words), (words, weight)


@pytest.mark.parametrize("lead", [0.0, 1.0, 3.4e38])
def test_a_bad_class_is_never_ruled_out(lead):
    for words in columns():
        assert not any(is_ruled_out(bad, lead / 2, words, 1.0) for bad in (math.nan, math.inf))
        assert not any(is_ruled_out(bad, lead, words) for bad in (math.nan, math.inf, -1e-45))


def test_a_class_that_is_a_little_behind_is_ruled_out():
    seeded = random.Random(1)
    for _ in range(1000):
        words = LAST - seeded.randrange(2**8, 2**26), 0  # as the noise of a row's best class is
        assert is_ruled_out(4.9, 5.0, words, 1.0) and is_ruled_out(0.98, 1.0, words)
    assert is_ruled_out(-math.inf, -math.inf, (LAST, LAST), 1.0) and is_ruled_out(0, 0, (0, 0))
