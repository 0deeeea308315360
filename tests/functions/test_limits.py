"""Huge sizes are refused at once, and the searches for overlaps grow no faster than their input."""

import itertools
import random

import pytest
import torch
from helpers import KEY, python

import torchrand as tr
from torchrand._arguments import memory
from torchrand._arguments.strided import Strided, near_pairs
from torchrand._record import positions

HUGE = """
attend(wide(1, 1, 2, 16), wide(1, 1, 2**58, 16), wide(1, 1, 2**58, 16))
attend(wide(1, 1, 2, 2**58), wide(1, 1, 2, 2**58), wide(1, 1, 2, 2))
attend(wide(1, 1, 2, 16), wide(1, 1, 2**24 + 1, 16), wide(1, 1, 2**24 + 1, 16))
attend(wide(1, 1, 2**50, 16), wide(1, 1, 2, 16), wide(1, 1, 2, 16))
attend(wide(2**50, 1, 2, 16), wide(1, 1, 2, 16), wide(1, 1, 2, 16))
torch.ops.torchrand.scaled_dot_product_attention(x[None], *[wide(1, 2**58, 4)] * 2, k, None, 0.5)
tr.permute(range(10**12), 10**12, key=k)
tr.permute(wide(10**12).long(), 10, key=k)
tr.fold_in(k, range(10**30))
tr.fold_in(k, [[0] * 10**5] * 10**5)
tr.fold_in(k, [range(10**12)])
tr.key(numpy.broadcast_to(1, 10**12))
tr.per_sample(k, range(10**12))
tr.check_per_sample(print, range(10**12))
tr.split(k, 10**12)
g.split(10**8)
tr.add_noise_(x, itertools.count(), key=k)
tr.add_noise_(x, range(10**12), key=k)
tr.add_noise_(x, 1.0, key=k.expand(10**12, 2))
tr.add_noise_(x, wide(10**12), key=k.expand(10**12, 2))
tr.add_noise_(wide(10**12), 1.0, key=k)
tr.rand(10**12, generator=g)
tr.rand(range(10**12), generator=g)
tr.normal(wide(10**12), 1.0, generator=g)
tr.dropout(wide(10**12), generator=g)
tr.randperm(10**12, generator=g)
tr.shuffle(wide(10**12), generator=g)
tr.categorical(x, 10**12, generator=g)
tr.categorical(wide(10**12), generator=g)
tr.categorical(wide(2**60), 2, generator=g)
tr.categorical(wide(10**12), top_k=5, generator=g)
tr.multinomial(wide(10**12) + 0, 2, generator=g)
tr.multinomial(torch.ones(1).expand(2**60), 2, generator=g)
tr.multinomial(torch.ones(1).expand(2**60), 2, True, generator=g)
tr.filter_logits(wide(10**12), top_p=0.5)
tr.gumbel_softmax(wide(10**12), generator=g)
tr.dirichlet(torch.ones(1).expand(10**12), generator=g)
tr.random_crop(wide(10**6, 10**6), (10**6, 10**6), generator=g)
tr.TokenSampler(k, top_k=wide(1).long().expand(10**12))
"""
PROGRAM = """
import itertools, numpy, resource, signal, sys, torch, torchrand as tr
k, g, x = tr.key(0), tr.Generator(0), torch.ones(4, 4)
wide = torch.zeros(1).expand
attend = lambda *operands: tr.scaled_dot_product_attention(*operands, None, 0.5, generator=g)
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30, held + 2**30))
for line in sys.argv[1].strip().splitlines():
    print(line, flush=True)
    signal.alarm(20)
    try:
        eval(line)
    except (ValueError, RuntimeError):
        assert g.get_offset() == 0 and (x == 1).all()
    else:
        sys.exit("it was accepted")
"""


def test_huge_sizes_are_refused_under_caps_on_memory_and_time():
    result = python("-c", PROGRAM, HUGE)
    assert result.returncode == 0, (result.stdout.splitlines()[-1], result.stderr)


@pytest.mark.parametrize(
    "index", [2**64 - 1, [2**63], torch.tensor([-1]).view(torch.uint64)], ids=str
)
def test_an_index_does_not_wrap_round(index):
    with pytest.raises(ValueError, match="index"):
        tr.permute(index, 10, key=KEY)


def places(strided):
    steps = [range(0, step * size, step) for step, size in strided.axes]
    return {strided.first + sum(each) for each in itertools.product(*steps, range(strided.width))}


@pytest.mark.parametrize("seed", range(200))
def test_every_pair_that_overlaps_is_found(seed):
    chance = random.Random(seed)
    strides = [chance.choice([3, 8, 16, 64, 100]) for _ in range(3)]
    sets = [
        Strided(
            chance.randrange(300),
            [(step, chance.randint(2, 3)) for step in chance.sample(strides, chance.randrange(3))],
            chance.randint(1, 3),
        )
        for _ in range(chance.randint(2, 12))
    ]
    pairs = itertools.combinations(range(len(sets)), 2)
    expected = {frozenset(p) for p in pairs if places(sets[p[0]]) & places(sets[p[1]])}
    assert expected <= set(map(frozenset, near_pairs(sets)))


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or function(*args))
    return calls


@pytest.mark.parametrize(
    "views",
    [
        lambda: torch.zeros(7, 1000).unbind(1),
        lambda: torch.zeros(3, 1000, 5).unbind(1),
        lambda: [y for x in torch.zeros(64, 64).split(2) for y in x.split(2, 1)],
    ],
)
def test_views_that_interleave_are_not_compared_in_pairs(views, monkeypatch):
    calls, tensors = counting(monkeypatch, memory, "_partly_overlaps"), views()
    tr.add_noise_(tensors, 1.0, key=KEY)
    assert len(calls) <= len(tensors) and all(x.all() for x in tensors)


@pytest.mark.parametrize("width", [1, 2])
def test_windows_that_interleave_are_not_compared_in_pairs(width, monkeypatch):
    calls = counting(monkeypatch, positions, "_share_a_position")
    with tr.record() as draws:
        for i in range(300):
            tr.rand(50, width, key=KEY, window=tr.Window((50, 301), (0, i)))
    assert draws.overlaps() == [(i, i + 1) for i in range(299 * (width - 1))]
    assert len(calls) <= 300
