"""The draws whose digests tests/fixtures/digests.json holds."""

import hashlib
import json
from functools import partial

import torch
from distribution_table import FILLS, FLOATING
from helpers import ROOT
from table import DRAWS, EVERYTHING, attend

import torchrand as tr
from torchrand import _known_answers
from torchrand._arguments.dtypes import COMPLEX, FLOAT8, INTEGER
from torchrand._functions.permutations import _permutation

FIXTURES = ROOT / "tests/fixtures"
KEY = tr.key(0x0123456789ABCDEF, 2**34 - 1003)


def ramp(shape, dtype, device):
    """Positive inputs that every dtype holds exactly."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 37 % 61 + 1) / 16).view(shape).to(device, dtype)


def cases():
    """Each case's name, and its function of the device."""
    for draw in DRAWS:
        for dtype in draw.dtypes:  # long enough to meet rare words
            yield f"{draw.name} {dtype}", partial(draw, (200_000,), dtype, key=KEY)
    for fill in FILLS:
        for params in fill.params[1:]:
            for dtype in {fill.dtypes[0], torch.float64} & set(fill.dtypes):
                yield (
                    f"{fill.name}{params} {dtype}",
                    lambda device, f=fill, p=params, d=dtype: f.function(
                        *p, 20_000, dtype=d, device=device, key=KEY
                    ),
                )

    def on_ramp(function, dtype, shape=(40, 300)):
        return lambda device: function(ramp(shape, dtype, device), key=KEY)

    others = {name: f for name, f in EVERYTHING.items() if name not in {d.name for d in DRAWS}}
    others |= {
        "categorical of one": tr.categorical,
        "multinomial with replacement": partial(tr.multinomial, num_samples=9, replacement=True),
        "multinomial without": partial(tr.multinomial, num_samples=9),
        "soft gumbel_softmax": partial(tr.gumbel_softmax, tau=0.7),
        "short shuffle": tr.shuffle,
        "randint_like": partial(tr.randint_like, high=100),
        "rand_like": tr.rand_like,
        "sparse_": partial(tr.init.sparse_, sparsity=0.3),
        **{
            name: getattr(tr.init, name)
            for name in tr.init.__all__
            if name not in ("orthogonal_", "sparse_", "uniform_", "normal_", "trunc_normal_")
        },
        **{f"round to {d}": partial(rounded, dtype=d) for d in [*FLOATING[2:], *FLOAT8]},
        **{
            name: partial(getattr(tr, name), training=True)
            for name in ("dropout2d", "dropout3d", "feature_alpha_dropout")
        },
    }
    for name, function in others.items():
        for dtype in FLOATING:
            yield f"{name} of {dtype}", on_ramp(function, dtype)
    for name in ("dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout"):
        shape = (40, 30, 3, 2, 2)[: {"dropout1d": 3, "dropout2d": 4}.get(name, 5)]
        function = partial(getattr(tr, name), training=True)
        yield f"{name} of channels", on_ramp(function, torch.float32, shape)
    for name in ("categorical of one", "multinomial with replacement", "multinomial without"):
        yield f"{name}, long rows", on_ramp(others[name], torch.float32, (200, 2500))
    one = partial(tr.multinomial, num_samples=1)
    yield "multinomial of one, long rows", on_ramp(one, torch.float32, (200, 2500))
    for replacement in (True, False):
        yield (
            f"weighted choice, {replacement=}",
            on_ramp(partial(weighted, replacement=replacement), torch.float32, (300,)),
        )
    for dtype in (*INTEGER, *FLOATING, torch.bool):
        high = 2 if dtype is torch.bool else 101
        yield (
            f"small randint {dtype}",
            lambda device, d=dtype, h=high: tr.randint(h, (999,), dtype=d, device=device, key=KEY),
        )
    yield "long randperm", lambda device: tr.randperm(1_000_003, device=device, key=KEY)
    for n in (2**27 + 5, 2**29 + 5, 2**40 + 5):  # of which choice takes the first few
        yield (
            f"a permutation of {n}",
            lambda device, n=n: _permutation(KEY, n, 500, torch.int64, torch.device(device)),
        )
    yield (
        "many crops",
        lambda device: tr.random_crop(
            ramp((200, 9, 13), torch.float32, device), (3, 4), key=tr.split(KEY, 200)
        ),
    )
    for dtype in FLOATING:
        for name, settings in FILTERS.items():
            yield f"{name} of {dtype}", on_ramp(partial(filtered, **settings), dtype, (20, 5000))
        yield f"per_sample of {dtype}", on_ramp(of_samples, dtype, (6, 5, 40))
        yield f"Brownian motion of {dtype}", partial(increments, dtype)
    for name in (
        "filters on short rows",
        "filters on long rows",
        "noise on a list",
        "bfloat16 AdamW",
        "moving average",
    ):
        yield name, partial(_known_answers.ANSWERS[name][1], key=KEY)
    for dtype in FLOATING:
        for rounding in "nearest", "stochastic":
            noise = partial(with_noise, rounding=rounding)
            yield f"add_noise_ of {dtype}, {rounding}", on_ramp(noise, dtype)
    for dtype in COMPLEX:
        for function in (tr.rand, tr.randn):
            draw = partial(function, 20_000, dtype=dtype, key=KEY)
            yield f"{function.__name__} {dtype}", lambda device, draw=draw: draw(device=device)
        for function in (tr.uniform_, tr.normal_):
            yield f"{function.__name__} {dtype}", partial(filled, function, dtype)
    for n in (200, 10**10):
        index = torch.arange(-200, 200)
        yield f"permute in {n}", lambda device, n=n, i=index: tr.permute(i.to(device), n, key=KEY)
    yield "stochastic SGD", stochastic_steps
    yield "split", lambda device: tr.split(KEY.to(device), 100)
    yield "fold_in", lambda device: tr.fold_in(KEY, torch.arange(-50, 50, device=device))
    yield "draw_key", lambda device: tr.draw_key(tr.Generator(1, device=device))


FILTERS = {
    "top-k": {"top_k": 100},
    "top-p": {"top_p": 0.8, "temperature": 0.7},
    "min-p": {"min_p": 0.3},
    "all filters": {"top_k": 900, "top_p": 0.9, "min_p": 0.1, "temperature": 0.3},
}


def filtered(x, key, **settings):
    logits = tr.gaussian_noise(x, 1.0, key=key)
    sampler, tokens = tr.TokenSampler(tr.split(key, len(x)), **settings), x[:, :2].long()
    chosen = [sampler(tokens[:, :length], logits) for length in (1, 2)]
    return torch.cat([tr.filter_logits(logits, **settings), *chosen])


def of_samples(x, key):
    with tr.per_sample(key, [3, -1, 2**40], layout="adjacent", shared=True):
        ranks = [tr.rand((3,) * rank, dtype=x.dtype, device=x.device) for rank in range(9)]
        draws = tr.dropout(x), tr.dropout1d(x), tr.randn_like(x[:1]), tr.categorical(x).to(x)
        attended = attend(x) != 0
    return torch.cat([each.flatten() for each in (*ranks, *draws, attended)])


def increments(dtype, device):
    keys = tr.split(KEY, 3)
    motion = tr.BrownianMotion(-0.3, 14.6, (3, 500), key=keys, dtype=dtype, device=device)
    return torch.cat([motion(14.6), motion(0.1, 7.3), motion(2.0, 2.00001), motion(9.0, 1.0)])


def stochastic_steps(device):
    weights = [ramp((size,), torch.bfloat16, device) for size in (9000, 77)]
    optimiser = torch.optim.SGD(weights, 1e-3, momentum=0.9, weight_decay=0.1, foreach=False)
    tr.optim.stochastic(optimiser, seed=7)
    for key in tr.split(KEY, 3):
        for weight in weights:
            weight.grad = tr.randn_like(weight, key=key)
        optimiser.step()
    return torch.cat(weights)


def with_noise(x, key, rounding):
    tr.add_noise_(x.chunk(3), [0.5, -0.01, 3], key=tr.split(key, 3), rounding=rounding)
    return x


def filled(function, dtype, device):
    return function(torch.empty(40, 500, dtype=dtype, device=device), -1.0, 3.0, key=KEY)


def weighted(x, replacement, key):
    index = torch.arange(len(x), device=x.device)
    return tr.choice(index, 200, weights=x, replacement=replacement, key=key)


def rounded(x, dtype, key):
    return tr.stochastic_round(
        x.to(torch.promote_types(x.dtype, torch.float32)) * (1 + 2.0**-12), dtype, key=key
    )


def digest(tensor):
    stored = tensor.detach().cpu().contiguous().view(torch.uint8)
    return hashlib.sha256(bytes(stored.flatten().tolist())).hexdigest()[:16]


def golden():
    return json.loads((FIXTURES / "digests.json").read_text())
