"""torchrand.init against torch.nn.init."""

import inspect

import pytest
import torch
from helpers import KEY, assert_same

import torchrand as tr

ELEMENTWISE = [
    ("uniform_", (-1.0, 2.0)),
    ("normal_", (1.0, 2.0)),
    ("trunc_normal_", (0.0, 0.5, -1.0, 0.25)),
    ("xavier_uniform_", (2.0,)),
    ("xavier_normal_", (2.0,)),
    ("kaiming_uniform_", (5**0.5,)),
    ("kaiming_normal_", (0, "fan_out", "relu")),
]


@pytest.mark.parametrize("name", tr.init.__all__)
def test_signatures_and_sources(name):
    ours, stock = (inspect.signature(getattr(m, name)).parameters for m in (tr.init, torch.nn.init))
    assert [(p.name, p.default, p.kind) for p in stock.values()] == [
        (p.name, p.default, p.kind) for p in ours.values()
    ][:-2]
    function, args = getattr(tr.init, name), (0.5,) * (name == "sparse_")
    weight, g = torch.nn.Parameter(torch.empty(5, 8)), tr.Generator(3)
    assert function(weight, *args, generator=g) is weight and g.get_offset() == 40
    assert_same(weight, function(torch.empty(8, 5).T, *args, key=tr.key(3)))
    assert function(torch.empty(0, 3), *args).shape == (0, 3)


@pytest.mark.parametrize(("name", "args"), ELEMENTWISE)
def test_the_law_is_torchs_and_a_shard_has_the_fans_of_the_whole(name, args, device):
    function, shape = getattr(tr.init, name), (64, 32, 3, 5)
    whole = function(torch.empty(shape), *args, key=KEY)
    stock = getattr(torch.nn.init, name)(torch.empty(shape), *args)
    ranks = torch.searchsorted(stock.flatten().sort().values, whole.flatten().sort().values)
    distance = (ranks - torch.arange(whole.numel())).abs().max() / whole.numel()
    assert distance < 3.9 / whole.numel() ** 0.5  # Kolmogorov and Smirnov's, at five sigma
    shard = torch.empty(16, 8, 3, 5, device=device)
    function(shard, *args, key=KEY, window=tr.Window(shape, (16, 8, 0, 0)))
    assert_same(shard, whole[16:32, 8:16])


@pytest.mark.parametrize("shape", [(30, 20), (20, 30), (8, 4, 3)])
def test_orthogonal(shape):
    q = tr.init.orthogonal_(torch.empty(shape), 2).flatten(1)
    q = q if len(q) > q.shape[1] else q.T
    torch.testing.assert_close(q.T @ q, 4 * torch.eye(q.shape[1]))


def test_sparse(device):
    weight = tr.init.sparse_(torch.empty(45, 300, device=device), 0.1, key=KEY)
    assert ((weight == 0).sum(0) == 5).all() and (weight == 0).any(1).all()
    assert_same(weight, tr.init.sparse_(torch.empty(45, 300), 0.1, key=KEY))


def test_bad_input():
    with pytest.raises(ValueError, match=r"init\.xavier_normal_: tensor"):
        tr.init.xavier_normal_(torch.empty(3))
    with pytest.raises(ValueError, match="mode"):
        tr.init.kaiming_normal_(torch.empty(3, 3), mode="fan")
