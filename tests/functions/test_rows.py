"""The CPU's choices, permutations, crops and softmax, against the same made of torch's operators.

Those are what a GPU runs, and what autograd and tracers follow.
"""

import random

import pytest
import torch
from distribution_table import FLOATING
from helpers import KEY, assert_same, threads

import torchrand as tr
from torchrand._functions import gpu_rows
from torchrand._functions.softmax import softmax

SHAPES = [(1,), (7,), (300, 5), (4, 3, 129), (3, 1025), (5000, 16), (70, 9, 600), (2, 70_001)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def layouts(x):
    yield from (x, x.transpose(0, -1).contiguous().transpose(0, -1))
    yield x.repeat_interleave(2, -1)[..., ::2]


def keys_for(rows):
    for batch in range(len(rows) + 1):
        yield tr.key(torch.arange(torch.Size(rows[:batch]).numel()).view(rows[:batch]), 3)


def composed(input, key, samples, mode, temperature=1.0):
    out = torch.empty(*input.shape[:-1], samples, dtype=torch.int64)
    gpu_rows.choose(out, input, key, torch.as_tensor(temperature, dtype=torch.float64), mode)
    return out


@each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_choices(shape, dtype, monkeypatch):
    monkeypatch.setattr(gpu_rows, "_PIECE", 2**17)  # so that the larger shapes take several
    weights = tr.uniform(0.01, 9, shape, dtype=dtype, key=KEY)
    temperatures = tr.randint(3, (*shape[:-1], 1), key=KEY) * 0.75
    for key, x in zip([*keys_for(shape[:-1]), KEY, KEY], layouts(weights), strict=False):
        for samples in {1, min(4, shape[-1]), min(50, shape[-1])}:
            for actual, mode, temperature in [
                (tr.multinomial(x, samples, key=key), gpu_rows.WITHOUT_REPLACEMENT, 1),
                (tr.multinomial(x, samples, True, key=key), gpu_rows.WEIGHTS, 1),
                (tr.categorical(x, samples, temperature=0.3, key=key), gpu_rows.LOGITS, 0.3),
                (
                    tr.categorical(x, samples, temperature=temperatures, key=key),
                    gpu_rows.LOGITS,
                    temperatures,
                ),
            ]:
                assert_same(actual, composed(x, key, samples, mode, temperature))


@pytest.mark.parametrize("dtype", [*FLOATING, torch.int32, torch.int64])
def test_the_entry_and_python_refuse_the_same_rows(dtype):
    limits, pick = (
        (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype),
        random.Random(0),
    )
    values = [0, 0, 1, 1, 1, 1, -1, limits.max, limits.min]
    if dtype.is_floating_point:
        values += [-0.0, limits.tiny / 2, -limits.tiny / 2, torch.inf, -torch.inf, torch.nan]

    def outcome(call):
        try:
            return call().tolist()
        except (TypeError, ValueError) as error:
            return str(error)

    for _ in range(150):
        row = torch.tensor(pick.choices(values, k=3), dtype=dtype)
        for call in [
            lambda row=row: tr.categorical(row, key=KEY),
            lambda row=row: tr.choice(row, 2, weights=row, replacement=False, key=KEY).nan_to_num(),
            lambda row=row: tr.choice(row, 2, weights=row, key=KEY).nan_to_num(),
        ]:
            direct = outcome(call)
            with torch.device("cpu"):  # under a mode, Python checks first
                assert outcome(call) == direct


@pytest.mark.parametrize("n", [1, 2, 3, 128, 129, 255, 256, 257, 5000])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.float32])
def test_permutations(n, dtype):
    for key in keys_for((40, 3)):
        expected = torch.empty(*key.shape[:-1], n, dtype=dtype)
        gpu_rows.permute(expected, key, n)
        assert_same(tr.randperm(n, dtype=dtype, key=key), expected)


@each_shape
@pytest.mark.parametrize("dtype", FLOATING)
def test_softmax(shape, dtype):
    scores = tr.normal(0, 30, shape, dtype=torch.float64, key=KEY)
    scores.view(-1)[3::7] = -torch.inf
    scores.view(-1)[5::9001] = torch.nan
    expected = torch.empty(shape, dtype=dtype)
    gpu_rows.softmax(expected, scores, 0.7)
    for x in layouts(scores):
        assert_same(softmax(x, 0.7, dtype, False), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [1, 3])
def test_slices_and_crops_are_those_that_autograd_follows(dtype, count):
    pick = random.Random(0)
    for _ in range(120):
        shape = [pick.choice([1, 2, 5, 40, 300][: 5 - i]) for i in range(pick.randint(1, 4))]
        pick.shuffle(shape)
        x = pick.choice(list(layouts(tr.randn(shape, dtype=dtype))))
        key, dim = pick.choice(list(keys_for(shape[:-1]))), pick.randrange(-len(shape), len(shape))
        crop = [pick.randint(0, n) for n in shape[pick.randint(key.dim() - 1, len(shape)) :]]
        for function, args, options in [
            (tr.shuffle, (dim,), {}),
            (tr.choice, (9,), {"dim": dim}),
            (tr.choice, (shape[dim] // 2,), {"dim": dim, "replacement": False}),
            (tr.random_crop, (crop,), {}),
        ]:
            expected = function(x.detach().requires_grad_(), *args, **options, key=key)
            with threads(count):
                assert_same(function(x, *args, **options, key=key), expected)
