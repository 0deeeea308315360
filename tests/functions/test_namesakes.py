"""Each function takes what its namesake in torch takes, and gives the same kind of tensor."""

import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_same

import torchrand as tr


def inputs():
    """Tensors of values in (0, 1) in the layouts that models make, with and without a gradient."""
    x = tr.uniform(0.1, 0.9, (2, 3, 4, 5), key=KEY)
    last = x.contiguous(memory_format=torch.channels_last)
    yield from (x, x.double(), x.bfloat16(), last, x.transpose(1, 3), x[:, :, ::2], x[:, :0])
    yield from (x[:1].expand(x.shape), x.clone().requires_grad_(), last.clone().requires_grad_())


def call(*args, **keywords):
    return args, keywords


FACTORY = [
    {},
    {"dtype": torch.float64, "device": "cpu", "layout": torch.strided, "pin_memory": False},
    {"dtype": float, "requires_grad": True},
    {"dtype": None, "device": None, "layout": None, "pin_memory": None, "generator": None},
    {"device": torch.device("meta")},
    {"generator": torch.Generator()},
]
LIKE = [*FACTORY, {"memory_format": torch.contiguous_format}, {"memory_format": None}]


def factory(*args, dtype=torch.float32, shape=(2, 3), **named):
    yield from (call(*args, **named, **keywords) for keywords in FACTORY)
    yield call(*args, **named, out=torch.empty(0, dtype=dtype))
    yield call(*args, **named, out=torch.empty(shape[::-1], dtype=torch.float64).t())
    yield call(*args, **named, out=torch.empty(shape, dtype=dtype), dtype=dtype, device="cpu")


def like(*args, **named):
    yield from (call(x, *args, **named, **keywords) for x in inputs() for keywords in LIKE)
    yield call(input=torch.ones(3), **named) if not args else call(torch.ones(3), *args)


def standard():
    for spelling in [call(2, 3), call((2, 3)), call([2, 3]), call(size=torch.Size([2, 3]))]:
        yield from factory(*spelling[0], **spelling[1])
    yield from (call(()), call(0, 3))


def randint():
    for args, named in [call(9, (2, 3)), call(1, 9, (2, 3)), call(low=1, high=9, size=(2, 3))]:
        yield from factory(*args, dtype=torch.int64, **named)
    yield from (call(2, (3,), dtype=dtype) for dtype in (int, bool, torch.uint8))


def randperm():
    yield from factory(5, dtype=torch.int64, shape=(5,))
    yield from (call(n=300, dtype=int), call(0))


def normal():
    yield from factory(0.0, 1.0, (2, 3))
    yield from factory(mean=0, std=1, size=(2, 3))
    for x in inputs():
        yield from (call(x, x), call(x, 1.0), call(0.0, x), call(x), call(mean=x, std=x))
        if x.numel():  # or torch itself fails
            yield call(x, x[..., :1])
            yield call(x.detach(), x.detach(), out=torch.empty(0, dtype=x.dtype))
            yield call(x.detach(), 1.0, out=torch.empty_like(x.detach()))


def bernoulli():
    for x in inputs():
        yield from (call(x), call(input=x), call(x, 0.3), call(x, p=0.3))
        yield call(x.detach(), out=torch.empty(x.shape, dtype=torch.int64))
        yield call(x.detach(), out=torch.empty(0, dtype=x.dtype))


def multinomial():
    for x in [x[0, 0] for x in inputs() if x.numel()]:
        yield from (call(x, 1), call(x[0], 2), call(input=x, num_samples=7, replacement=True))
        yield call(x.detach(), 2, out=torch.empty(0, dtype=torch.int64))
        yield call(x.detach(), 2, True, out=torch.empty(len(x), 2, dtype=torch.int64))


def gumbel_softmax():
    tau = torch.tensor(0.5, requires_grad=True)
    for x in inputs():
        for hard in (False, True) if x.numel() else (False,):
            yield from (call(x, hard=hard, dim=dim) for dim in (0, 1, -1))
        yield from (call(x, 0.5, False, 1e-10, 2), call(logits=x, tau=tau))
        yield call(x, x.detach()[..., :1])
    yield call(torch.tensor(1.0))


def dropout():
    for x in inputs():
        yield from (call(x), call(input=x, p=0.25, training=True), call(x, 0.25, False))
        yield from (call(x, 0, True), call(x, 1, True), call(x.clone(), 0.25, True, True))


def dropout_of(rank):
    for (first, *rest), named in (c for c in dropout() if c[0]):
        yield call(first.flatten(2) if rank == 3 else first[None], *rest, **named)


def attention():
    for x in inputs():
        yield from (call(x, x, x, None, 0.25), call(x, x, x, dropout_p=0.25, is_causal=True))
        yield call(x, x, x, attn_mask=x[..., :1] > 0, dropout_p=0.5, scale=2.0, enable_gqa=True)


def method(*spellings):
    for x in [x for x in inputs() if 0 not in x.stride() and not x.requires_grad]:
        for args, named in spellings:
            yield call(x, *args, **named)
            yield call(x, *args, **named, generator=torch.Generator())


def of_tensors(*names):
    for x in [x for x in inputs() if x.dtype is not torch.bfloat16]:
        args = [(x * 10).round(), x][: len(names)]
        yield from (call(*args), call(**dict(zip(names, args, strict=True))))


Tensor = torch.Tensor
# For each of torchrand's functions, where its namesake is, and the calls that both must take.
NAMESAKES = {
    "rand": (torch, standard),
    "randn": (torch, standard),
    "rand_like": (torch, like),
    "randn_like": (torch, like),
    "randint": (torch, randint),
    "randint_like": (torch, lambda: [*like(9), *like(1, 9), *like(low=1, high=9)]),
    "randperm": (torch, randperm),
    "normal": (torch, normal),
    "bernoulli": (torch, bernoulli),
    "poisson": (torch, partial(of_tensors, "input")),
    "binomial": (torch, partial(of_tensors, "count", "prob")),
    "multinomial": (torch, multinomial),
    "gumbel_softmax": (F, gumbel_softmax),
    "scaled_dot_product_attention": (F, attention),
    "dropout": (F, dropout),
    "alpha_dropout": (F, dropout),
    "feature_alpha_dropout": (F, dropout),
    "dropout1d": (F, partial(dropout_of, 3)),
    "dropout2d": (F, dropout),
    "dropout3d": (F, partial(dropout_of, 5)),
    "uniform_": (Tensor, partial(method, call(), call(-1, 2), call(**{"from": -1, "to": 2}))),
    "normal_": (Tensor, partial(method, call(), call(mean=1, std=2))),
    "log_normal_": (Tensor, partial(method, call(), call(mean=1, std=2))),
    "cauchy_": (Tensor, partial(method, call(), call(median=1, sigma=2))),
    "exponential_": (Tensor, partial(method, call(), call(2), call(lambd=2))),
    "geometric_": (Tensor, partial(method, call(0.5), call(p=0.5))),
    "bernoulli_": (Tensor, partial(method, call(), call(p=0.25), call(p=torch.tensor(0.5)))),
}
# torch's functions of these names draw nothing, or are not functions of tensors.
UNRELATED = {"split", "Generator", "init", "nn", "__version__", "data", "optim", "permute"}


def kind_of(result, args, keywords):
    """All that a caller can tell but the values. A stride means nothing where the size is 1."""
    strides = [s for s, n in zip(result.stride(), result.shape, strict=True) if n > 1]
    given = [result is value for value in (*args, *keywords.values())]
    return {
        "shape": result.shape,
        "dtype": result.dtype,
        "device": result.device,
        "strides": strides if result.numel() else None,
        "requires_grad": result.requires_grad,
        "is one of the arguments": given if result.numel() else None,
    }


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("name", NAMESAKES)
def test_it_takes_and_gives_what_torchs_does(name, watched):
    module, calls = NAMESAKES[name]
    for stock, ours in zip(calls(), calls(), strict=True):
        expected = kind_of(getattr(module, name)(*stock[0], **stock[1]), *stock)
        with torch.autograd.forward_ad.dual_level() if watched else torch.enable_grad():
            actual = kind_of(getattr(tr, name)(*ours[0], **ours[1]), *ours)
        assert actual == expected, [getattr(x, "shape", x) for x in (*ours[0], *ours[1].items())]


def test_no_namesake_is_left_out():
    shared = {name for name in tr.__all__ if any(hasattr(m, name) for m in (torch, F, Tensor))}
    assert shared - UNRELATED == set(NAMESAKES)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        *[(getattr(tr.init, name), getattr(torch.nn.init, name)) for name in tr.init.__all__],
        *[(getattr(tr, n), f) for n in NAMESAKES if inspect.isfunction(f := getattr(F, n, None))],
        *[(getattr(tr.nn, n), getattr(torch.nn, n)) for n in tr.nn.__all__ if hasattr(torch.nn, n)],
    ],
    ids=lambda function: function.__name__,
)
def test_a_python_namesake_has_the_same_parameters_and_defaults(ours, stock):
    ours, stock = (list(inspect.signature(f).parameters.values()) for f in (ours, stock))
    described = [
        [(p.name, p.kind, p.default) for p in each[: len(stock)]] for each in (ours, stock)
    ]
    assert described[0] == described[1]


def test_other_spellings_give_the_same_values():
    p, x = tr.rand(3, 4, key=KEY), torch.empty(3, 4)
    for spelled, plain in [
        (partial(tr.bernoulli, input=p), partial(tr.bernoulli, p)),
        (partial(tr.bernoulli, p=p), partial(tr.bernoulli, p)),
        (partial(tr.bernoulli, p, 0.3), partial(tr.bernoulli, 0.3, p.shape)),
        (partial(tr.poisson, input=p), partial(tr.poisson, rate=p)),
        (partial(tr.exponential_, x, lambd=3), partial(tr.exponential, 3, x.shape)),
        (partial(tr.uniform_, x, to=3), partial(tr.uniform, 0, 3, x.shape)),
        (partial(tr.gamma, p, out=torch.empty(0)), partial(tr.gamma, p)),
        (partial(tr.laplace, out=x), partial(tr.laplace, size=x.shape)),
        (partial(tr.randperm, 300, out=torch.empty(300)), partial(tr.randperm, 300, dtype=x.dtype)),
        (partial(tr.multinomial, p, 2, out=torch.empty(0).long()), partial(tr.multinomial, p, 2)),
        (partial(tr.gumbel_softmax, p, torch.tensor(0.75)), partial(tr.gumbel_softmax, p, 0.75)),
        (partial(tr.dirichlet, p, dtype=float), partial(tr.dirichlet, p, dtype=torch.float64)),
    ]:
        assert_same(spelled(key=KEY), plain(key=KEY))


@pytest.mark.parametrize("shape", [(), (3, 1), (4,)])
def test_a_learnable_tau(shape):
    logits = tr.randn(3, 4, dtype=torch.float64, key=tr.key(1)).requires_grad_()
    tau = tr.uniform(0.5, 2, shape, dtype=torch.float64, key=tr.key(2)).requires_grad_()
    expected = ((logits + tr.gumbel(size=(3, 4), dtype=torch.float64, key=KEY)) / tau).softmax(-1)
    torch.testing.assert_close(tr.gumbel_softmax(logits, tau, key=KEY), expected)
    assert torch.autograd.gradcheck(partial(tr.gumbel_softmax, key=KEY), (logits, tau))
    masked = logits.detach().index_fill(1, torch.tensor([2]), -torch.inf)
    assert torch.autograd.grad(tr.gumbel_softmax(masked, tau)[0, 0], tau)[0].isfinite().all()
    with pytest.raises(ValueError, match="tau must"):
        tr.gumbel_softmax(logits, -tau)
