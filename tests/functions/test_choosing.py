"""The draws that are not elementwise: classes, permutations and crops."""

import collections
import itertools
import math

import pytest
import torch
from distribution_table import FLOATING, stats
from helpers import KEY, allocations, assert_mean, assert_rate, assert_same, cpu_path, threads

import torchrand as tr

inf, nan = math.inf, math.nan

# Each takes a positive (rows, n) tensor, with the positions that it advances a Generator by.
CHOICES = {
    "categorical": (lambda x, **s: tr.categorical(x, temperature=0.5, **s), lambda n: n),
    "categorical-7": (lambda x, **s: tr.categorical(x, 7, **s), lambda n: 7),
    "multinomial": (lambda x, **s: tr.multinomial(x, 1, **s), lambda n: n),
    "multinomial-7": (lambda x, **s: tr.multinomial(x, 7, True, **s), lambda n: 7),
    "multinomial-3-of": (lambda x, **s: tr.multinomial(x, 3, **s), lambda n: n),
    "gumbel_softmax": (lambda x, **s: tr.gumbel_softmax(x, 0.3, **s), lambda n: n),
    "gumbel_softmax-hard": (lambda x, **s: tr.gumbel_softmax(x, hard=True, **s), lambda n: n),
    "dirichlet": (tr.dirichlet, lambda n: n),
    "shuffle": (lambda x, **s: tr.shuffle(x, -1, **s), lambda n: n),
    "choice": (lambda x, **s: tr.choice(x, 7, dim=-1, **s), lambda n: 7),
    "choice-3-of": (lambda x, **s: tr.choice(x, 3, replacement=False, dim=-1, **s), lambda n: n),
    "choice-weighted": (
        lambda x, **s: tr.choice(x, 7, weights=x[(0,) * (x.dim() - 1)] * 0 + 1, dim=-1, **s),
        lambda n: 7,
    ),
    "random_crop": (lambda x, **s: tr.random_crop(x, 3, **s), lambda n: 1),
}
each_choice = pytest.mark.parametrize(("choose", "advance"), CHOICES.values(), ids=CHOICES)


def assert_frequencies(chosen, expected):
    for count, p in zip(chosen.flatten().bincount(minlength=len(expected)), expected, strict=True):
        assert_rate(count, chosen.numel(), float(p))


def assert_even(outcomes, kinds):
    counts = list(collections.Counter(outcomes).values())
    assert len(counts) == kinds and stats.chisquare(counts).pvalue > 5.7e-7


@each_choice
@pytest.mark.parametrize("dtype", FLOATING)
def test_same_bits_everywhere(choose, advance, dtype, device):
    for rows, n in [(700, 5), (3, 40_001)]:
        x = (torch.rand(rows, n) + 0.01).to(dtype)
        with cpu_path("portable"), threads(1):
            expected = choose(x, key=KEY)
        assert_same(choose(x.to(device), key=KEY), expected)
        assert_same(choose(x.T.contiguous().T.to(device), key=KEY), expected)


@each_choice
@pytest.mark.parametrize("n", [5, 3001])
def test_a_row_depends_on_its_own_key_alone(choose, advance, n, device):
    x, generators = torch.rand(4, n) + 0.01, [tr.Generator(i, 3) for i in range(4)]
    expected = torch.stack([choose(x[i], key=tr.key(i, 3)) for i in range(4)])
    assert_same(choose(x.to(device), generator=generators), expected)
    assert_same(
        choose(x.view(2, 2, n).to(device), key=tr.key([[0, 1], [2, 3]], 3)).flatten(0, 1), expected
    )
    choose(x[0], generator=(alone := tr.Generator(0, 3)))
    assert generators[0].get_offset() == alone.get_offset() == 3 + -(-advance(n) // 8) * 8


@each_choice
def test_meta_and_bad_sources(choose, advance):
    x = torch.rand(2, 5) + 0.01
    expected = choose(x)
    assert choose(x.to("meta")).shape == expected.shape
    g = tr.Generator(0)
    for source in (
        {"window": tr.Window((2, 5), (0, 0)), "generator": g},
        {"key": tr.split(KEY, 3)},
    ):
        with pytest.raises(ValueError, match=r"window|key"):
            choose(x, **source)
    assert g.get_offset() == 0


def test_empty_results():
    assert tr.categorical(torch.ones(0, 5)).shape == (0,)
    assert tr.multinomial(torch.ones(3, 5), 0).shape == (3, 0)
    assert (
        tr.gumbel_softmax(torch.ones(0, 5), hard=True).shape == tr.dirichlet(torch.ones(0, 5)).shape
    )
    assert (
        tr.randperm(0).shape == tr.shuffle(torch.ones(0)).shape == tr.choice(torch.ones(0), 0).shape
    )
    assert tr.categorical(torch.ones(3, 1)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("offset", [0, 1e6, -1e9])
def test_categorical_frequencies(offset):
    logits = torch.tensor([1, 1.5, 2, 2.5, 3, -inf], dtype=torch.float64) + offset
    expected, n = [0.0580, 0.0956, 0.1577, 0.2600, 0.4287, 0], 300_000
    assert_frequencies(tr.categorical(logits.expand(n, 6), key=KEY), expected)
    assert_frequencies(tr.categorical(logits, n, key=KEY), expected)
    hard = tr.gumbel_softmax(logits.expand(n, 6), hard=True, key=KEY)
    assert hard.unique().tolist() == [0, 1] and (hard.sum(-1) == 1).all()
    assert_frequencies(hard.argmax(-1), expected)


@pytest.mark.parametrize("dtype", FLOATING)
def test_equal_logits_are_equally_likely_however_large(dtype):
    for logit, temperature in [(torch.finfo(dtype).min, 1.0), (5.0, 1e-30)]:
        logits = torch.full((60_000, 3), logit, dtype=dtype)
        assert_frequencies(tr.categorical(logits, temperature=temperature, key=KEY), [1 / 3] * 3)
        assert_frequencies(tr.gumbel_softmax(logits, hard=True, key=KEY).argmax(-1), [1 / 3] * 3)


@pytest.mark.parametrize("samples", [1, 50])
def test_temperature_for_each_row(samples, device):
    logits, temperatures = torch.tensor([1.0, 3, 3, 2]), torch.tensor([0, 0.5, 4])
    rows = logits.expand(40_000 // samples, 3, 4).to(device)
    chosen = tr.categorical(rows, samples, temperature=temperatures.to(device), key=KEY).cpu()
    assert (chosen[:, 0] == 1).all()
    for i in (1, 2):
        assert_frequencies(chosen[:, i], (logits / temperatures[i]).softmax(0))
    long = torch.randint(3, (4, 5000), device=device).float()
    assert_same(tr.categorical(long, temperature=0), long.argmax(-1))


@pytest.mark.parametrize("scale", [1, 1e-310, 2.5e307])
def test_multinomial_frequencies(scale):
    p = [0.1, 0, 0.2, 0.7]
    weights, n = torch.tensor([1, 0, 2, 7], dtype=torch.float64) * scale, 100_000
    assert_frequencies(tr.multinomial(weights.expand(n, 4), 1, key=KEY), p)
    assert_frequencies(tr.multinomial(weights, n, True, key=KEY), p)
    first, second = tr.multinomial(weights.expand(n, 4), 2, key=KEY).unbind(-1)
    pairs = [p[i] * p[j] / (1 - p[i]) * (i != j) for i in range(4) for j in range(4)]
    assert_frequencies(first * 4 + second, pairs)


def test_many_classes_are_counted_in_pieces():
    weights = torch.arange(100_000.0) % 10
    chosen = tr.multinomial(weights, 3000, True, key=KEY)
    assert_frequencies(chosen % 10, torch.arange(10) / 45)
    assert_frequencies(chosen // 10_000, [0.1] * 10)


def test_more_than_2_to_the_24_classes(device):
    weights = torch.zeros(2**24 + 1, device=device)
    weights[-2:] = torch.tensor([1e-30, 1])
    assert tr.multinomial(weights, 1).tolist() == [2**24]
    assert tr.multinomial(weights, 2).tolist() == [2**24, 2**24 - 1]
    assert (
        tr.multinomial(weights, 2, True).tolist()
        == tr.categorical(weights.log(), 2).tolist()
        == [2**24] * 2
    )


@pytest.mark.parametrize("samples", [None, 10])
def test_categorical_has_no_temporary_of_the_logits_size(samples):
    for shape in [(32, 131_072), (65_536, 64)]:
        logits, out = torch.randn(shape).bfloat16(), shape[0] * (samples or 1) * 8
        sizes = allocations(lambda logits=logits: tr.categorical(logits, samples))
        assert all(size <= logits.nbytes / 8 for size in sizes if size != out)


@pytest.mark.parametrize(("samples", "replacement"), [(1, False), (3, True), (3, False)])
def test_many_short_rows_follow_the_stream(samples, replacement):
    weights, at = torch.rand(50_000, 8), 45_000
    later = tr.key(1, at * (samples if replacement else 8))
    whole = tr.multinomial(weights, samples, replacement, key=tr.key(1))
    assert_same(whole[at:], tr.multinomial(weights[at:], samples, replacement, key=later))


@pytest.mark.parametrize("samples", [1, 2])
def test_bad_rows(samples):
    g, ops = tr.Generator(0), torch.ops.torchrand
    for row in ([0, nan, 1], [-inf] * 3, [0, inf, 1]):
        logits = torch.tensor([[0.0] * 3, row])
        with pytest.raises(ValueError, match=r"categorical: logits .* in row \(1,\)"):
            tr.categorical(logits, samples, generator=g)
        with pytest.raises(RuntimeError, match="a row"):
            ops._choose(logits, KEY, torch.ones(()).double(), samples, 0)
    for row, mode in itertools.product([[1, nan, 1], [0, 0, 0], [1, inf, 1], [1, -1, 1]], [1, 2]):
        weights = torch.tensor([[1.0] * 3, row])
        with pytest.raises(ValueError, match=r"multinomial: input .* in row \(1,\)"):
            tr.multinomial(weights, samples, mode == 1, generator=g)
        with pytest.raises(RuntimeError, match="a row"):
            ops._choose(weights, KEY, torch.ones(()).double(), samples, mode)
    x = torch.ones(2, 3)
    for match, call in [
        ("2 weights above 0", lambda: tr.multinomial(torch.tensor([1.0, 0]), 2, generator=g)),
        ("num_samples", lambda: tr.multinomial(x, 4, generator=g)),
        ("num_samples", lambda: tr.choice(x, 3, replacement=False, generator=g)),
        ("temperature", lambda: tr.categorical(x, temperature=-1, generator=g)),
        ("temperature", lambda: tr.categorical(x, temperature=torch.tensor([1, nan]), generator=g)),
        ("temperature", lambda: tr.categorical(x, temperature=torch.ones(3), generator=g)),
        ("logits", lambda: tr.categorical(x[:, :0], generator=g)),
        ("tau", lambda: tr.gumbel_softmax(x, 0, generator=g)),
        ("concentration", lambda: tr.dirichlet(x * 0, generator=g)),
        ("weights", lambda: tr.choice(x, 1, weights=torch.ones(3), generator=g)),
        ("dim", lambda: tr.shuffle(x, 2, generator=g)),
        ("size", lambda: tr.random_crop(x, (3, 3), generator=g)),
        ("n must", lambda: tr.randperm(300, dtype=torch.uint8, generator=g)),
    ]:
        with pytest.raises(ValueError, match=match):
            call()
    assert g.get_offset() == 0


def test_gumbel_softmax_is_a_softmax():
    logits = torch.randn(50, 7, requires_grad=True)
    soft = tr.gumbel_softmax(logits, 0.5, dim=0, key=KEY)
    torch.testing.assert_close(soft, ((logits + tr.gumbel(size=(50, 7), key=KEY)) / 0.5).softmax(0))
    hard, v = tr.gumbel_softmax(logits, 0.5, True, dim=0, key=KEY), torch.randn(50, 7)
    assert_same(hard.argmax(0), soft.argmax(0))
    assert_same(*(torch.autograd.grad(y, logits, v)[0] for y in (hard, soft)))


@pytest.mark.parametrize("n", [1, 2, 256, 257, 1000, 65_537, 1_000_003])
def test_randperm_is_a_permutation(n, device):
    order = tr.randperm(n, device=device, key=KEY)
    assert_same(order.sort().values, torch.arange(n))
    assert_same(tr.randperm(n, dtype=torch.int32, key=KEY), order.int())


def test_every_small_permutation_is_as_likely():
    assert_even(map(tuple, tr.randperm(5, key=tr.split(KEY, 60_000)).tolist()), 120)


@pytest.mark.parametrize("n", [257, 400, 1025])
def test_large_permutations_have_the_statistics_of_random_ones(n):
    orders = tr.randperm(n, key=tr.key(list(range(20_000))))
    for i in (0, 1, n - 1):
        assert_even(orders[:, i].tolist(), n)
    for step in (1, 16, 32):
        assert_even(((orders[:, step:] - orders[:, :-step]) % n)[:2000].flatten().tolist(), n - 1)
    assert_mean((orders == torch.arange(n)).sum(-1), 1)
    assert_mean((orders[:, 1:] > orders[:, :-1]).sum(-1), (n - 1) / 2)
    least, jump = torch.arange(n).expand(4000, n), orders[:4000]
    for _ in range(n.bit_length()):
        least, jump = least.minimum(least.gather(1, jump)), jump.gather(1, jump)
    cycles = (least == torch.arange(n)).sum(-1)
    assert_mean(cycles, sum(1 / k for k in range(1, n + 1)))
    assert_mean(cycles % 2, 0.5)


def test_shuffle_and_choice_take_slices():
    x = torch.arange(24.0).view(4, 6).requires_grad_()
    assert_same(tr.shuffle(x, 1, key=KEY), x[:, tr.randperm(6, key=KEY)])
    assert_same(tr.choice(x, 9, key=KEY), x[tr.randint(4, 9, key=KEY)])
    assert_same(tr.choice(x, 3, replacement=False, key=KEY), x[tr.randperm(4, key=KEY)[:3]])
    assert_same(tr.choice(x, 2, weights=torch.tensor([0.0, 0, 1, 0])), x[[2, 2]])
    keys = tr.split(KEY, 3)
    assert_same(tr.choice(x, 5, key=keys)[2], tr.choice(x, 5, key=keys[2]))
    assert (torch.autograd.grad(tr.shuffle(x).sum(), x)[0] == 1).all()
    assert_same(tr.shuffle(x.to(torch.uint16), key=KEY).float(), tr.shuffle(x, key=KEY))
    huge = torch.zeros(1).expand(2**40)
    assert tr.choice(huge, 5, replacement=False).shape == (5,)


def test_random_crop():
    image = torch.arange(2 * 5 * 6).view(2, 5, 6)
    crops = tr.random_crop(image.expand(6000, 2, 5, 6), (3, 4), key=tr.split(KEY, 6000))
    assert_even(crops[:, 0, 0, 0].tolist(), 9)
    assert (crops - crops[:, :1, :1, :1] == image[:, :3, :4]).all()
    assert len(tr.random_crop(image.expand(50, 2, 5, 6), (3, 4))[:, 0, 0, 0].unique()) == 1
    whole = tr.random_crop(image, image.shape)
    assert torch.equal(whole, image) and whole.data_ptr() != image.data_ptr()


X = torch.rand(3, 300, generator=torch.Generator().manual_seed(0)) + 0.5
OPERATORS = [
    ("categorical", (X, KEY), lambda: tr.categorical(X, key=KEY)),
    ("multinomial", (X, KEY, 2), lambda: tr.multinomial(X, 2, key=KEY)),
    ("gumbel_softmax", (X.clone().requires_grad_(), KEY), lambda: tr.gumbel_softmax(X, key=KEY)),
    ("dirichlet", (KEY, (3,), X.clone().requires_grad_()), lambda: tr.dirichlet(X, key=KEY)),
    ("randperm", (KEY, 300), lambda: tr.randperm(300, key=KEY)),
    ("shuffle", (X, KEY, 1), lambda: tr.shuffle(X, 1, key=KEY)),
    ("choice", (X, KEY, 2), lambda: tr.choice(X, 2, key=KEY)),
    ("random_crop", (X, KEY, (2, 9)), lambda: tr.random_crop(X, (2, 9), key=KEY)),
    ("drop_path", (X, KEY, 0.5), lambda: tr.drop_path(X, key=KEY)),
    ("stochastic_round", (X, KEY, torch.half), lambda: tr.stochastic_round(X, torch.half, key=KEY)),
    ("stochastic_add", (X, X, KEY), lambda: tr.stochastic_add_(X.clone(), X, key=KEY)),
]


@pytest.mark.parametrize(("name", "args", "function"), OPERATORS, ids=[o[0] for o in OPERATORS])
def test_operators(name, args, function):
    operator = getattr(torch.ops.torchrand, name).default
    assert_same(operator(*args), function())
    torch.library.opcheck(operator, args)
