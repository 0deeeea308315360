"""Stock calls and models that know nothing of torchrand, for the tests of converting them."""

from functools import partial

import torch
import torch.nn.functional as F
from helpers import assert_same
from torch import distributions as D
from torch import nn

import torchrand as tr

X = tr.uniform(0.1, 0.9, (3, 4, 5), key=tr.key(0))


def new(dtype=torch.float32):
    return torch.empty(3, 4, 5, dtype=dtype)


# The stock call, and the torchrand call that it must equal.
DROPOUTS = [
    (lambda: F.dropout(X, 0.3), partial(tr.dropout, X, 0.3)),
    (lambda: nn.Dropout(0.3, inplace=True)(X.clone()), partial(tr.dropout, X, 0.3)),
    (lambda: nn.Dropout1d()(X), partial(tr.dropout1d, X)),
    (lambda: nn.Dropout2d()(X[None]), partial(tr.dropout2d, X[None])),
    (lambda: nn.Dropout3d()(X[None, None]), partial(tr.dropout3d, X[None, None])),
    (lambda: nn.AlphaDropout()(X), partial(tr.alpha_dropout, X, 0.5, True)),
    (lambda: nn.FeatureAlphaDropout()(X), partial(tr.feature_alpha_dropout, X, 0.5, True)),
    (lambda: torch.dropout(X, 0.3, train=True), partial(tr.dropout, X, 0.3)),
    (lambda: torch.feature_dropout_(X.clone(), 0.5, True), partial(tr.dropout1d, X)),
    (
        lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=0.3),
        partial(tr.scaled_dot_product_attention, X, X, X, None, 0.3),
    ),
]
OTHER_DRAWS = [
    (lambda: torch.rand(3, 4), partial(tr.rand, 3, 4)),
    (
        lambda: torch.randn((3, 4), dtype=torch.float64),
        partial(tr.randn, 3, 4, dtype=torch.float64),
    ),
    (lambda: torch.rand_like(X), partial(tr.rand_like, X)),
    (lambda: torch.randn_like(X), partial(tr.randn_like, X)),
    (lambda: torch.randint(3, 9, (7,)), partial(tr.randint, 3, 9, (7,))),
    (lambda: torch.randint_like(X, 9), partial(tr.randint_like, X, 9)),
    (lambda: torch.randperm(9, out=torch.empty(0).long()), partial(tr.randperm, 9)),
    (lambda: torch.normal(X, 2.0), partial(tr.normal, X, 2.0)),
    (lambda: torch.normal(1.0, 2.0, (5,)), partial(tr.normal, 1.0, 2.0, (5,))),
    (lambda: torch.bernoulli(X), partial(tr.bernoulli, X)),
    (lambda: X.bernoulli(), partial(tr.bernoulli, X)),
    (lambda: torch.poisson(X), partial(tr.poisson, X)),
    (lambda: torch.binomial(X * 0 + 9, X), partial(tr.binomial, 9, X)),
    (lambda: X[0].multinomial(2), partial(tr.multinomial, X[0], 2)),
    (lambda: new().uniform_(-1, 2), partial(tr.uniform, -1, 2, X.shape)),
    (lambda: new().uniform_(to=2), partial(tr.uniform, 0, 2, X.shape)),
    (lambda: new().normal_(std=2), partial(tr.normal, 0, 2, X.shape)),
    (lambda: new().log_normal_(), partial(tr.log_normal, size=X.shape)),
    (lambda: new().cauchy_(1, 2), partial(tr.cauchy, 1, 2, X.shape)),
    (lambda: new().exponential_(lambd=2), partial(tr.exponential, 2, X.shape)),
    (lambda: new().geometric_(0.2), partial(tr.geometric, 0.2, X.shape)),
    (lambda: new().bernoulli_(0.2), partial(tr.bernoulli, 0.2, X.shape)),
    (lambda: new().bernoulli_(X), partial(tr.bernoulli, X)),
    (lambda: new(torch.int64).random_(), partial(tr.randint, 2**63, X.shape)),
    (lambda: new(torch.int64).random_(-2, 5), partial(tr.randint, -2, 5, X.shape)),
    (
        lambda: F.gumbel_softmax(X, hard=True, dim=0),
        partial(tr.gumbel_softmax, X, hard=True, dim=0),
    ),
    (lambda: nn.RReLU()(-torch.ones(9)).neg(), partial(tr.uniform, 1 / 8, 1 / 3, 9)),
    (lambda: nn.init.uniform_(new(), -1, 1), partial(tr.init.uniform_, new(), -1, 1)),
    (lambda: nn.init.xavier_normal_(new()), partial(tr.init.xavier_normal_, new())),
    (
        lambda: nn.Linear(5, 4, False).weight,
        partial(tr.init.kaiming_uniform_, X[0].clone(), 5**0.5),
    ),
    (lambda: D.Normal(X, 1.0).sample(), partial(tr.normal, X, 1.0)),
    (lambda: D.Gamma(X, 1.0).rsample(), partial(tr.gamma, X)),
    (lambda: D.Dirichlet(X).rsample(), partial(tr.dirichlet, X)),
]
CALLS = [*OTHER_DRAWS, *DROPOUTS]


class Noisy(nn.Module):
    """Modules, a functional call, hand-written masks, and a method that is checkpointed."""

    def __init__(self, region=None):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.attend = nn.MultiheadAttention(8, 2, dropout=0.2)
        self.region = region

    def masks(self, x):
        x = F.dropout(x, 0.2, self.training) * (torch.rand(x.shape[-1]) < 0.9)
        return x * x.new_empty(x.shape).bernoulli_(0.9)

    def forward(self, x, scale=1.0):
        region = self.region or (lambda function, x: function(x))
        x = region(self.masks, region(self.encoder, x))
        return self.attend(x, x, x)[0] * scale


SEQUENCES = tr.randn(3, 5, 8, key=tr.key(1))


def seeded(function):
    torch.manual_seed(5)
    return function()


class Recompute(torch.autograd.Function):
    """A checkpoint of the kind that many libraries have, which restores torch's generator."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.state = function, x, torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            return None, *torch.autograd.grad(ctx.function(x), x, grad)


def assert_stocks(context, calls):
    """Inside the context, each call gives stock's result and leaves stock's state."""

    def run():
        return [(seeded(call), torch.get_rng_state()) for call in calls]

    expected = run()
    with context():
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)


def assert_as_override(converted, function):
    with tr.override():
        expected = seeded(function), torch.get_rng_state()
    with converted():
        assert_same(seeded(function), expected[0])
    assert_same(torch.get_rng_state(), expected[1])


def assert_served(context, calls):
    """Inside the context, each stock call and its twin give the twin's values and state."""
    expected = [(seeded(ours), torch.get_rng_state()) for _, ours in calls]
    with context():
        for (stock, ours), (values, state) in zip(calls, expected, strict=True):
            for call in (stock, ours):
                assert_same(seeded(call), values)
                assert_same(torch.get_rng_state(), state)
