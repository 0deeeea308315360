"""Converting a program changes its draws and nothing else, and each way changes them alike.

Each call runs under stock, each kind of `enable`, `override` and `record`. All must give the same
shapes, dtypes, strides, subclasses, gradients' presence, warnings and errors.
"""

import contextlib
import copy
import itertools
import warnings
from functools import partial

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from helpers import assert_same, enabled, everything
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import torchrand as tr
from torchrand._kernels import cuda

pytestmark = pytest.mark.xdist_group("as_stock")


def describe(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided or value.is_nested:
        return type(value), value.layout, value.dtype, value.requires_grad
    # The stride of an axis of length 1 has no effect, and nor has any stride of an empty tensor.
    strides = [
        s for s, n in zip(value.stride(), value.shape, strict=True) if n > 1 and value.numel()
    ]
    return type(value), value.shape, value.dtype, value.device, strides, value.requires_grad


def observe(call):
    """What a program could notice, the results, torch's generator, and whether stock drew."""
    torch.manual_seed(0)
    torch.set_warn_always(True)
    tr._arguments.warning.warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            results = tree_leaves(call())
            outcome = [describe(result) for result in results]
        except Exception as error:
            results, outcome = [], (type(error), str(error).partition("\n")[0])
        finally:
            torch.set_warn_always(False)
    said = [(w.category, str(w.message).partition(" (Triggered")[0]) for w in caught]
    stocks = [each for each in said if not each[1].startswith("torchrand leaves")]
    return (outcome, stocks), results, torch.get_rng_state(), stocks != said


def assert_as_stock(calls):
    """Returns how many of the calls both conversions served."""
    runs = []
    for context in (contextlib.nullcontext, everything, tr.override, enabled, tr.record):
        with context():
            runs.append([observe(call) for call in calls])
    served = 0
    for i, (stock, enable, override, plain, recorded) in enumerate(zip(*runs, strict=True)):
        if stock[0][0][:1] == (NotImplementedError,):  # torchrand may have what stock lacks
            continue
        assert enable[0] == stock[0], f"call {i}, under enable(drop_in=False)"
        assert override[0] == stock[0], f"call {i}, under override"
        assert plain[0] == stock[0] and not plain[3], f"call {i}, under enable"
        assert recorded[0] == stock[0] and torch.equal(recorded[2], stock[2]), f"call {i}, recorded"
        if stock[1] and not override[3]:
            served += 1
            assert not enable[3], f"only enable left call {i} to stock"
            assert torch.equal(enable[2], override[2]), f"call {i} moved the generator differently"
            for a, b in zip(enable[1], override[1], strict=True):
                if isinstance(a, torch.Tensor) and a.is_cpu and not a.is_nested:
                    assert_same(*[x.detach().to_dense().as_subclass(torch.Tensor) for x in (a, b)])
    return served


OPINFOS = """
    cauchy exponential geometric log_normal uniform normal normal.in_place normal.number_mean randn
    randn_like rand_like randint randint_like multinomial bernoulli nn.functional.dropout
    nn.functional.dropout2d nn.functional.dropout3d nn.functional.alpha_dropout
    nn.functional.feature_alpha_dropout.with_train nn.functional.feature_alpha_dropout.without_train
    nn.functional.rrelu nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
    nn.functional.scaled_dot_product_attention nn.functional.multi_head_attention_forward
"""


@pytest.mark.parametrize("name", OPINFOS.split())
def test_pytorchs_own_samples_and_errors(name):
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # which importing these would end
        from torch.testing._internal.common_methods_invocations import op_db
    (info,) = [op for op in op_db if f"{op.name}.{op.variant_test_name}".rstrip(".") == name]

    def run(function, sample):
        input, args, kwargs = copy.deepcopy((sample.input, sample.args, sample.kwargs))
        return function(input, *args, **kwargs)

    samples = [e.sample_input for e in info.error_inputs("cpu")] if info.error_inputs_func else []
    for dtype in torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool:
        if info.supports_dtype(dtype, "cpu"):
            for grad in {False, dtype is torch.float32 and info.supports_autograd}:
                own = list(info.sample_inputs("cpu", dtype, requires_grad=grad))
                own = own if dtype is torch.float32 else own[:12]  # the same shapes and options
                samples += own + [sample.noncontiguous() for sample in own[:6] if not grad]
    variants = [f for f in (info.op, info.inplace_variant) if f is not None]
    calls = [partial(run, function, sample) for function in variants for sample in samples]
    assert assert_as_stock(calls) > 0


class Marked(torch.Tensor):
    """A subclass that torch's functions pass on to their results."""


def base(*shape):
    return torch.linspace(0.1, 0.9, torch.Size(shape).numel()).view(shape)


def inference():
    with torch.inference_mode():
        return base(3, 4)


INPUTS = {
    "plain": lambda: base(2, 3, 4),
    "scalar": base,
    "vector": lambda: base(5),
    "matrix": lambda: base(3, 4),
    "empty": lambda: base(2, 0, 4),
    "five axes": lambda: base(2, 2, 3, 3, 3),
    "transposed": lambda: base(2, 4, 3).mT,
    "channels last": lambda: base(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
    "gaps": lambda: base(3, 8)[:, ::2],
    "expanded": lambda: base(1, 4).expand(3, 4),
    "float64": lambda: base(3, 4).double(),
    "integer": lambda: torch.ones(3, 4, dtype=torch.int64),
    "bool": lambda: torch.ones(3, 4, dtype=torch.bool),
    "complex": lambda: base(3, 4).cfloat(),
    "sparse": lambda: base(3, 4).to_sparse(),
    "meta": lambda: base(3, 4).to("meta"),
    "subclass": lambda: base(3, 4).as_subclass(Marked),
    "parameter": lambda: nn.Parameter(base(3, 4)),
    "in a graph": lambda: base(3, 4).requires_grad_() * 1,
    "chunk in a graph": lambda: (base(3, 4).requires_grad_() * 1).chunk(2)[0],
    "inference": inference,
}
ON_A_TENSOR = {
    "uniform_": lambda x: x.uniform_(-1, 2),
    "normal_": lambda x: x.normal_(1, 2),
    "log_normal_": lambda x: x.log_normal_(),
    "cauchy_": lambda x: x.cauchy_(),
    "exponential_": lambda x: x.exponential_(),
    "geometric_": lambda x: x.geometric_(0.3),
    "random_": lambda x: x.random_(),
    "random_ to": lambda x: x.random_(2),
    "random_ from": lambda x: x.random_(0, None),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "bernoulli_ of a tensor": lambda x: torch.empty(x.shape, device=x.device).bernoulli_(x),
    "bernoulli": torch.bernoulli,
    "bernoulli of a number": lambda x: torch.bernoulli(x, 0.3),
    "rand_like": torch.rand_like,
    "randn_like": partial(torch.randn_like, dtype=torch.float64, requires_grad=True),
    "randint_like": lambda x: torch.randint_like(x, 2),
    "normal of a mean": lambda x: torch.normal(x, 2.0),
    "normal of a deviation": lambda x: torch.normal(2.0, x),
    "normal of both": lambda x: torch.normal(x, x),
    "poisson": torch.poisson,
    "binomial": lambda x: torch.binomial(torch.ones_like(x), x),
    "gamma": torch._standard_gamma,
    "multinomial": lambda x: torch.multinomial(x, 2),
    "gumbel_softmax": partial(F.gumbel_softmax, dim=0),
    "kaiming_uniform_": nn.init.kaiming_uniform_,
    "init.normal_": nn.init.normal_,
    "torch.dropout": lambda x: torch.dropout(x, 0.5, True),
    "feature_dropout": lambda x: torch.feature_dropout(x, 0.5, True),
}
for _layer in (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU),
):
    ON_A_TENSOR[_layer.__name__] = _layer()
    ON_A_TENSOR[f"{_layer.__name__} in place"] = _layer(inplace=True)
    ON_A_TENSOR[f"{_layer.__name__} in eval"] = _layer().eval()
ON_A_TENSOR["Dropout at 0"], ON_A_TENSOR["Dropout at 1"] = nn.Dropout(0.0), nn.Dropout(1.0)


@pytest.mark.parametrize("name", ON_A_TENSOR)
def test_every_kind_of_tensor(name):
    function = ON_A_TENSOR[name]
    assert assert_as_stock([lambda make=make: function(make()) for make in INPUTS.values()]) > 0


@pytest.mark.parametrize("name", ON_A_TENSOR)
def test_tangents(name):
    def call():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(base(3, 4), torch.ones(3, 4))
            return list(forward_ad.unpack_dual(ON_A_TENSOR[name](dual)))

    with forward_ad.dual_level():  # the first use loads more of torch, with warnings
        forward_ad.make_dual(base(), base())
    assert_as_stock([call])


def attend(query=None, key=None, value=None, **options):
    q = base(2, 4, 3, 8)
    given = [q if x is None else x for x in (query, key, value)]
    return F.scaled_dot_product_attention(*given, **{"dropout_p": 0.5, **options})


def autocast(function):
    with torch.autocast("cpu"):
        return function()


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, **options)


PADDING = torch.tensor([[False, False, True], [False, False, False]])
SPELLINGS = """
torch.normal(torch.tensor(1.0, dtype=torch.float64), 1.0, size=(3,))
torch.normal(base(3), 1.0, size=(3,))
torch.normal(1.0, 2.0)
torch.normal(1.0, -2.0, (3,))
torch.normal(base(3), -base(3))
torch.normal(base(3).half(), base(3))
torch.normal(base(3, 1), base(4))
torch.normal(base(3), base(4))
torch.normal(base(3), 1.0, dtype=torch.float64)
torch.normal(base(3), base(3), out=torch.empty(7))
torch.normal(base(3), base(3), out=torch.empty(0))
torch.normal(base(3), 1.0, out=torch.empty(3))
torch.normal(base(3).requires_grad_(), 1.0, out=torch.empty(3))
torch.normal(0.0, 1.0, (3,), out=torch.empty(3))
torch.normal(mean=base(3), std=base(3))
torch.randperm(5, requires_grad=False)
torch.randperm(5, dtype=torch.float32, requires_grad=True)
torch.randperm(0)
torch.randperm(-1)
torch.randperm(n=5, out=torch.empty(2))
torch.randperm(5, out=torch.empty(10, dtype=torch.int64)[::2])
torch.randperm(5000, dtype=torch.float16)
torch.randperm(5, device="meta")
torch.rand(2, 3, device="meta")
torch.rand(())
torch.rand(0)
torch.rand(size=[2], layout=torch.strided, pin_memory=False)
torch.rand(-1)
torch.rand(3, dtype=torch.int64)
torch.rand(3, out=torch.empty(7))
torch.rand(3, out=torch.empty(3, requires_grad=True))
torch.rand(torch.tensor([2, 3]))
torch.randn(3, generator=None)
torch.randn(3, dtype=torch.cfloat)
torch.randn(0, dtype=torch.cfloat)
torch.randint(5, 5, (3,))
torch.randint(5, 3)
torch.randint(low=1, high=5, size=(3,), dtype=torch.uint8)
torch.randint(300, (3,), dtype=torch.uint8)
torch.randint(2**30, (3,), dtype=torch.float32)
torch.randint_like(base(3), torch.tensor(5))
torch.rand_like(base(2, 3, 4, 4), memory_format=torch.channels_last)
base(3).uniform_(2, 1)
base(3).uniform_(1, 1)
base(3).uniform_(base(3), 1)
base(3).uniform_(torch.tensor(0.5), 1)
base(3).normal_(torch.tensor(0.5, requires_grad=True))
base(3).normal_(0, 0)
base(3).normal_(float("nan"))
base(3).log_normal_(0, 0)
base(3).cauchy_(0, 0)
base(3).exponential_(0)
base(3).exponential_(float("inf"))
base(3).geometric_(1)
base(3).bernoulli_(2)
base(3).bernoulli_(base(4))
base(3).random_(3, 2)
base(3).random_(1, 2, 3)
base(3).random_(0.5)
torch.bernoulli(base(3) + 1)
torch.bernoulli(base(3), out=torch.empty(0, dtype=torch.bool))
torch.poisson(-base(3))
torch.poisson(3.0)
torch.binomial(base(3) * 9, base(3))
torch.binomial(torch.ones(3).double(), base(3))
torch.multinomial(base(3), 0)
torch.multinomial(base(3), 4)
torch.multinomial(torch.zeros(3), 1)
torch.multinomial(torch.tensor([1.0, 0, 1, 0]), 3)
torch.multinomial(base(3), 9, True, out=torch.empty(0, dtype=torch.int64))
torch.multinomial(base(3), 2, out=torch.empty(2))
F.gumbel_softmax(base(3), tau=0)
F.gumbel_softmax(base(3), eps=1e-5)
F.gumbel_softmax(base(2, 3, 4), hard=True, dim=1)
F.gumbel_softmax(base(3).bfloat16())
F.dropout(base(3), 2.0)
F.dropout(base(3), 2.0, False)
F.dropout(torch.ones(3, dtype=torch.int64), 0.0)
torch.dropout(base(3), -1.0, False)
torch.native_dropout(base(3), 0.5, False)
torch.native_dropout(base(3, 4).T, 0.5, True)
F.rrelu(base(3), 0.5, 0.1, True)
F.dropout(torch.nested.nested_tensor([base(2, 3), base(1, 3)], layout=torch.jagged))
F.dropout(torch.nested.nested_tensor([base(2, 3), base(1, 3)]))
nn.FractionalMaxPool2d(2, output_size=2)(base(2, 4, 4))
nn.FractionalMaxPool2d(2, output_size=2)(base(4, 4))
nn.LSTM(4, 4, 2, dropout=0.5)(base(3, 2, 4))
nn.GRU(4, 4, 2)(base(3, 2, 4))
nn.Linear(0, 3).weight, nn.Linear(3, 3).weight
nn.Conv2d(3, 4, 2).weight, nn.Embedding(5, 3).weight
nn.init.trunc_normal_(base(3, 4)), nn.init.orthogonal_(base(3, 4)), nn.init.sparse_(base(3, 4), 0.5)
nn.MultiheadAttention(8, 2, 0.5)(*[base(3, 2, 8)] * 3)
nn.MultiheadAttention(8, 2, 0.5)(*[base(3, 2, 8)] * 3, need_weights=False)
encoder()(base(2, 3, 8), src_key_padding_mask=PADDING)
nn.TransformerDecoderLayer(8, 2, 16)(base(3, 2, 8), base(4, 2, 8))
attend()
attend(attn_mask=torch.ones(3, 3, dtype=torch.int64))
attend(attn_mask=torch.ones(3, 3, dtype=torch.float64))
attend(attn_mask=torch.ones(3, 3, dtype=torch.bool))
attend(attn_mask=torch.ones(3, 3), is_causal=True)
attend(attn_mask=torch.ones(5, 2, 4, 3, 3))
attend(key=base(2, 4, 3, 8).double())
attend(key=base(2, 4, 3, 7))
attend(value=base(2, 4, 5, 8))
attend(key=base(2, 3, 3, 8), value=base(2, 3, 3, 8), enable_gqa=True)
attend(key=base(2, 2, 3, 8), value=base(2, 2, 3, 8), enable_gqa=True)
attend(base(8), base(8), base(8))
attend(base(2, 4, 0, 8))
attend(base(2, 3, 4, 8).transpose(1, 2))
attend(dropout_p=2.0)
attend(dropout_p=1.0)
attend(dropout_p=0.0)
attend(*[base(2, 3, 8).bfloat16()] * 3)
autocast(attend)
autocast(lambda: attend(key=base(2, 4, 3, 8).bfloat16(), attn_mask=base(3, 3)))
autocast(lambda: F.dropout(base(3)))
D.Dirichlet(base(2, 3).requires_grad_()).rsample((4,))
D.Beta(base(3).requires_grad_(), 2.0).rsample()
D.StudentT(base(3).requires_grad_()).rsample()
D.Categorical(base(2, 3)).sample((4,))
D.Binomial(9, base(3)).sample(), D.Geometric(base(3)).sample(), D.VonMises(base(3), 1.0).sample()
"""


@pytest.mark.parametrize("call", SPELLINGS.strip().splitlines())
def test_spellings_and_mistakes(call):
    assert_as_stock([lambda: eval(call)])


@pytest.mark.parametrize("name", ON_A_TENSOR)
def test_autocast(name):
    function, inputs = ON_A_TENSOR[name], [base(2, 3, 4), base(2, 3, 4).bfloat16()]
    assert_as_stock([partial(autocast, lambda x=x: function(x.clone())) for x in inputs])


@contextlib.contextmanager
def autocast_without_a_gpu(is_enabled):
    """torch.autocast would turn itself off."""
    torch.set_autocast_enabled("cuda", is_enabled)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("converted", [everything, tr.override])
def test_gumbel_softmax_under_a_gpus_autocast_has_stocks_dtype(converted, monkeypatch):
    """Fake tensors pass through the real autocast for CUDA, which widens stock's softmax."""
    monkeypatch.setattr(cuda, "problem", None)
    monkeypatch.setattr(cuda, "gpu_problems", dict)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(3, 4, dtype=torch.float16, device="cuda:0")
        for is_cast, dtype in (False, torch.float16), (True, torch.float32):
            with autocast_without_a_gpu(is_cast):
                assert torch.softmax(x, -1).dtype is dtype
                with converted(), warnings.catch_warnings():
                    warnings.filterwarnings("error", "torchrand leaves")
                    assert F.gumbel_softmax(x).dtype is dtype


@pytest.mark.cuda
def test_autocast_on_a_gpu():
    def call(function):
        with torch.autocast("cuda"):
            return function(base(3, 4).half().cuda())

    assert_as_stock([partial(call, function) for function in ON_A_TENSOR.values()])


def test_what_vmap_accepts_is_as_the_docs_list():
    """It accepts all that stock does, and refuses with a RuntimeError too."""

    def accepted():
        found = set()
        for case in itertools.product(ON_A_TENSOR, ["error", "same", "different"], [False, True]):
            name, randomness, is_batched = case
            call = lambda x: ON_A_TENSOR[name](x if is_batched else base(3, 4))  # noqa: B023, E731
            with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.func.vmap(call, randomness=randomness)(base(2, 3, 4))
                found.add(case)
        return found

    stock = accepted()
    with everything():
        ours = accepted()
    assert stock < ours
    assert {case[1:] for case in ours - stock} == {("same", True), ("different", False)}


def test_a_range_wider_than_the_dtypes_is_accepted_as_the_docs_list():
    with pytest.raises(RuntimeError):
        torch.empty(99).uniform_(-3e38, 3e38)
    with everything():
        x = torch.empty(99).uniform_(-3e38, 3e38)
    assert x.isfinite().all() and x.min() < -2e38 and x.max() > 2e38
