"""randint: exact arithmetic, any range, and torch's signatures."""

import pytest
import reference
import torch
from helpers import KEY, assert_rate, assert_same

import torchrand as tr

RANGES = [
    (0, 1),
    (-3, 7),
    (0, 3 * 2**26),
    (0, 2**32 - 1),
    (0, 2**32),
    (1, 2**32 + 2),
    (0, 3 * 2**61),
]
RANGES += [(-(2**63), 2**63 - 1), (-(2**63), 2**63), (2**63 - 2, 2**63), (-(2**63), -(2**63) + 3)]


@pytest.mark.parametrize(("low", "high"), RANGES)
def test_it_is_the_floor_of_a_128_bit_fraction(low, high, device):
    columns = zip(*[reference.words(9, 0, 20_000, j).tolist() for j in range(4)], strict=True)
    expected = [
        low + ((a << 96 | b << 64 | c << 32 | d) * (high - low) >> 128) for a, b, c, d in columns
    ]
    assert tr.randint(low, high, 20_000, key=tr.key(9), device=device).tolist() == expected


@pytest.mark.parametrize("third", [2**26, 2**30, 2**61])
def test_each_third_is_as_likely(third):
    x = tr.randint(3 * third, 10**6, key=KEY)
    for parts in (x // third, x % 3):
        for count in parts.bincount():
            assert_rate(count, 10**6, 1 / 3)


def test_signatures():
    expected = tr.randint(0, 9, (2, 3), key=KEY)
    for actual in [
        tr.randint(9, (2, 3), key=KEY),
        tr.randint(9, size=(2, 3), key=KEY),
        tr.randint(low=0, high=9, size=(2, 3), key=KEY),
        tr.randint(0, high=torch.full((2, 3), 9), key=KEY),
        tr.randint(9, (2, 3), out=torch.empty(2, 3, dtype=torch.uint8), key=KEY).long(),
        tr.randint_like(expected, 9, key=KEY),
        tr.randint_like(expected.float(), low=0, high=9, key=KEY).long(),
        tr.randint_(expected.clone(), 9, key=KEY),
    ]:
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (torch.bool, 0, 2),
        (torch.uint8, 0, 256),
        (torch.int8, -128, 128),
        (torch.bfloat16, -256, 257),
    ],
)
def test_the_range_must_fit_the_dtype(dtype, low, high):
    x = tr.randint(low, high, 20_000, dtype=dtype).long()
    assert (x.min(), x.max()) == (low, high - 1)
    for bounds in ((low - 1, high), (low, high + 1)):
        for given in (bounds, torch.tensor(bounds)):
            with pytest.raises(ValueError, match=str(dtype)):
                tr.randint(*given, 3, dtype=dtype)


def test_bad_bounds():
    for error, bounds in [
        (ValueError, (0, 2**63 + 1)),
        (TypeError, (0.0, 2)),
        (TypeError, (0, 1, 2)),
    ]:
        with pytest.raises(error, match="randint"):
            tr.randint(*bounds, 3)
