"""Inside per_sample, a sample's draws depend on no batch. ranks.py has DDP."""

import contextlib
import itertools
import pickle
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_mean, assert_same, enabled, everything, saved_bytes
from table import DRAWS, each
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("ignore:.*no draw in this block")
IDS = [7, -3, 2**40, 11]


def attend(x, **options):
    eye = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return F.scaled_dot_product_attention(x * 0, eye, eye, dropout_p=0.5, **options) != 0


# Each is a function of a positive (batch, length, width) tensor.
CALLS = {
    "dropout": lambda x: F.dropout(x),
    "in place": lambda x: F.dropout(x.clone(), inplace=True),
    "out": lambda x: tr.dropout(x, out=torch.empty_like(x)),
    "transposed": lambda x: F.dropout(x.mT).mT,
    "flattened": lambda x: F.dropout(x.flatten(0, 1)).view(x.shape),
    "channels": lambda x: F.dropout1d(x),
    "one mask along the length": lambda x: tr.dropout(x, mask_shape=(len(x), 1, x.shape[2])),
    "drop_path": lambda x: tr.drop_path(x) + 2 * tr.drop_path(x) + 4 * tr.drop_path(x),
    "a broadcast residual": lambda x: tr.dropout_add(x, x.new_ones(x.shape[-1])),
    "randn_like": torch.randn_like,
    "uniform_": lambda x: x.clone().uniform_(),
    "bernoulli": lambda x: torch.bernoulli(x / 3),
    "a parameter for each sample": lambda x: tr.normal(x[:, :1, :1], 1.0, x.shape),
    "timesteps": lambda x: x * torch.randint(1000, (len(x),), device=x.device)[:, None, None],
    "weighted timesteps": lambda x: (
        x * torch.multinomial(torch.arange(999.0, device=x.device), len(x), True)[:, None, None]
    ),
    "layer drop": lambda x: x * torch.rand([]),
    "gamma": lambda x: torch.distributions.Gamma(x, 1.0).rsample(),
    "multinomial": lambda x: x * torch.multinomial(x[:, 0, :3], 2)[:, :1, None],
    "categorical": lambda x: x * tr.categorical(x[..., :3], top_k=2)[..., None],
    "attention": attend,
    "attention's heads": lambda x: attend(x[:, None].expand(-1, 3, -1, -1))[:, 2],
    "flattened heads": lambda x: attend(x.repeat_interleave(3, 0))[2::3],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sample_ignores_its_batch_and_its_padding(name, device):
    x, call = tr.uniform(0.5, 2, (4, 5, 40), key=KEY), CALLS[name]
    layout = "adjacent" if "flattened" in name else None
    with tr.per_sample(KEY, IDS, layout=layout):
        first, second = call(x.to(device)), call(x.to(device))
    assert not torch.equal(first, second)
    for rows, length, width in ([2], 1, 40), ([3, 0], 4, 33):
        with tr.per_sample(KEY, torch.tensor(IDS)[rows], layout=layout):
            part = x[rows, :length, :width]
            assert_same(call(part), first[rows, :length, :width])
            assert_same(call(part), second[rows, :length, :width])


@each(DRAWS)
def test_every_elementwise_draw_along_another_axis(draw):
    with tr.per_sample(KEY, IDS, dim=1):
        whole = draw((9, 4, 20))
    with tr.per_sample(KEY, IDS[2:], dim=-2):
        assert_same(draw((5, 2, 13)), whole[:5, 2:, :13])
    assert whole.is_contiguous()


def test_samples_draws_and_steps_are_independent():
    def draws(key):
        with tr.per_sample(key, [0, 1], shared=True):
            return [*torch.randn(2, 300, 300), *torch.randn(2, 300, 300), *torch.randn(1, 300, 300)]

    for a, b in itertools.combinations([*draws(KEY), *draws(tr.fold_in(KEY, 0))], 2):
        assert_mean(a * b, 0, 1)


def test_a_draw_of_size_one_is_shared_if_asked():
    with tr.per_sample(KEY, IDS, shared=True):
        shared, masked = torch.rand(1, 9), tr.dropout(torch.ones(4, 99), mask_shape=(99,))
    with tr.per_sample(KEY, [0, 1], shared=True):
        assert_same(torch.rand(1, 5), shared[:, :5])
        assert_same(tr.dropout(torch.ones(2, 99), mask_shape=(99,)), masked[:2])
    assert_same(masked[0], masked[3])


def test_a_rate_of_zero_counts_as_a_draw_and_a_key_or_stock_does_not():
    def last(p):
        with tr.per_sample(KEY, IDS):
            F.dropout(torch.ones(4), p)
            if p:
                expected = tr.rand(3, key=KEY)
                with tr.stock():
                    assert_same(tr.rand(3, generator=tr.Generator().set_state(KEY)), expected)
                    torch.rand(3, generator=torch.Generator())
            return torch.rand(4)

    assert_same(last(0.0), last(0.5))


@pytest.mark.parametrize("conversion", [contextlib.nullcontext, enabled, everything])
@pytest.mark.parametrize("draw", ["rand", "randn"])
def test_a_complex_stock_draw_is_the_samples_own(draw, conversion):
    def drawn(library, ids):
        with conversion(), tr.per_sample(KEY, ids):
            return torch.view_as_real(getattr(library, draw)(len(ids), 3, dtype=torch.cfloat))

    assert_same(drawn(torch, IDS), drawn(tr, IDS))
    assert_same(drawn(torch, IDS)[1:3], drawn(torch, IDS[1:3]))


def test_large_and_empty_batches():
    with tr.per_sample(KEY, range(5000)):
        many = F.dropout(torch.ones(5000, 2, 3, 4))
    with tr.per_sample(KEY, [4999]):
        assert_same(F.dropout(torch.ones(1, 2, 3, 4)), many[-1:])
    with tr.per_sample(KEY, []):
        assert F.dropout(torch.ones(0, 3)).shape == (0, 3)


def test_torchs_generator_is_put_back_and_blocks_nest():
    state = torch.get_rng_state()
    with tr.per_sample(KEY, IDS):
        expected = torch.rand(4), torch.rand(4)
    with pytest.raises(ZeroDivisionError), tr.per_sample(KEY, IDS):
        first = torch.rand(4)
        with tr.per_sample(KEY, IDS[:1]):
            assert_same(torch.rand(1), first[:1])
        assert_same(torch.rand(4), expected[1])
        raise ZeroDivisionError
    assert_same(torch.get_rng_state(), state)


def test_a_block_goes_on_counting_and_torchs_default_generator_is_no_other_source():
    with tr.per_sample(KEY, IDS):
        expected = [torch.rand(4) for _ in range(6)]
    block, found = tr.per_sample(KEY, IDS), []
    for rand in torch.rand, tr.rand:
        with block:
            found.append(rand(4, generator=torch.default_generator))
    with block:
        found.append(torch.rand(4))
        with block:
            found.append(torch.rand(4))
        found.append(torch.rand(4))
    with pickle.loads(pickle.dumps(block)):
        found.append(torch.rand(4))
    assert_same(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_block_goes_on_counting_through_compiled_passes(backend):
    def twice(block):
        with block:
            first = torch.rand(4)
        with block:
            return torch.stack([first, torch.rand(4)])

    def begun():
        block = tr.per_sample(KEY, IDS)
        return twice(block), block

    def run(compile):
        first, block = compile(begun, fullgraph=True)()
        return torch.cat([first, twice(block), compile(twice)(block), compile(twice)(block)])

    torch.compiler.reset()
    expected = run(lambda function, **_: function)
    assert_same(run(partial(torch.compile, backend=backend)), expected)
    assert len(expected.unique(dim=0)) == 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_that_is_entered_inside_a_checkpoint(reentrant):
    def run(around):
        block, x = tr.per_sample(KEY, IDS), torch.ones(4, 50, requires_grad=True)

        def layer(x):
            with block:
                return F.dropout(x) * x

        (around(layer, x) + 3 * around(layer, x)).sum().backward()
        return torch.cat([x.grad, layer(x)])

    assert_same(run(partial(checkpoint, use_reentrant=reentrant)), run(lambda f, x: f(x)))


def test_a_list_of_ids_and_a_graph_break_in_compiled_code():
    def function(x, ids, breaks):
        with tr.per_sample(KEY, ids):
            x = F.dropout(x)
            if breaks:
                torch._dynamo.graph_break()
            return F.dropout(x)

    for breaks in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(function, backend="aot_eager", fullgraph=not breaks)
        for ids in ([0, 1], [2, 3], [5, 4]):
            assert_same(
                compiled(torch.ones(2, 30), ids, breaks), function(torch.ones(2, 30), ids, 0)
            )


def test_gradients_and_no_stored_mask():
    x = tr.randn(4, 3, 5, key=KEY, dtype=torch.float64, requires_grad=True)

    def function(x):
        with tr.per_sample(KEY, [1, 2, 3], dim=1):
            x = F.dropout(F.dropout(x * 2, inplace=True)) + tr.normal(x, x[0].abs())
        with tr.per_sample(KEY, [1, 2], layout="adjacent"):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    with tr.per_sample(KEY, IDS):
        assert saved_bytes(lambda: F.dropout(x)) == 0


X = torch.ones(4, 6)
JAGGED = torch.nested.nested_tensor([X[:1]] * 4, layout=torch.jagged)


@pytest.mark.parametrize("conversion", [contextlib.nullcontext, enabled, everything])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.dropout(X.T), r"dropout .* 4 samples.* \(6, 4\)"),
        (lambda: torch.randn(3), r"randn .* 4 samples.* \(3,\)"),
        (lambda: tr.normal(size=(4, 1, 1, 2**17 + 1)), "normal .* above 131072"),
        (lambda: torch.rand((4,) + (1,) * 8), "rand .* more than 8 dimensions"),
        (lambda: tr.rand(4, window=tr.Window((8,), (0,))), "rand .* window"),
        (lambda: torch.randperm(4), "randperm"),
        (lambda: tr.shuffle(X), "shuffle"),
        (lambda: tr.random_crop(X, 2), "random_crop"),
        (lambda: tr.draw_key(), "draw_key"),
        (lambda: torch.multinomial(X[0], 4), "multinomial .* no rows"),
        (lambda: nn.LSTM(1, 1, 2, device="meta", dropout=0.5)(X.to("meta")[:, :1]), "lstm"),
        (lambda: torch.native_dropout(X, 0.5, True), "native_dropout"),
        (lambda: F.dropout(JAGGED), "dropout .* jagged"),
        (lambda: torch.func.vmap(F.dropout, randomness="different")(X.T), "dropout .* vmap"),
    ],
)
def test_a_draw_that_is_not_the_samples_own_is_refused(call, words, conversion, monkeypatch):
    monkeypatch.setattr(nn.LSTM, "reset_parameters", lambda _: None)
    with conversion(), pytest.raises(ValueError, match=words), tr.per_sample(KEY, IDS):
        call()


def seeded_for_a_while():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        torch.rand(4)


def in_another_thread():
    thread = threading.Thread(target=torch.rand, args=(4,))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: torch.ops.aten.bernoulli(X / 2), "torch.ops.aten.bernoulli"),
        (lambda: torch.ops.aten.rand.default([4]), "torch.ops.aten.rand.default"),
        (lambda: torch.manual_seed(1), "seeded torch's generator"),
        (seeded_for_a_while, "seeded torch's generator"),
        (in_another_thread, "other threads"),
    ],
)
def test_a_draw_that_goes_round_torchrand_is_found(call, words):
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match=words), tr.per_sample(KEY, IDS):
        call()
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((tr.split(KEY), IDS), ValueError), ((KEY, 3), ValueError), ((KEY, [0.5]), TypeError)],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error, match="per_sample"):
        tr.per_sample(*arguments)


# Whole models. Each gives a module, and its summed loss on some samples padded to a length.

LENGTHS = torch.tensor([3, 7, 5, 1, 6, 7])
TOKENS = tr.randint(3, 50, (6, 10), key=KEY)
FEATURES = tr.randn(6, 10, 8, key=KEY, dtype=torch.float64)
BATCHINGS = [
    ([[0, 1, 2, 3, 4, 5]], 3),
    ([[4, 0], [5, 3, 1], [2]], 0),
    ([[3], [0, 2], [1, 4, 5]], 0),
]


def hugging_face(name, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        name, vocab_size=50, hidden_size=8, num_attention_heads=2, num_hidden_layers=4, **sizes
    )
    model = transformers.AutoModel.from_config(config)

    def loss(model, ids, seen):
        tokens = TOKENS[ids, : seen.shape[1]].to(seen.device)
        return model(tokens, attention_mask=seen.long()).last_hidden_state[seen].sin().sum()

    return model, loss, {"layout": "adjacent"} if name == "opt" else {}


def sequence_first():
    def loss(model, ids, seen):
        x = FEATURES[ids, : seen.shape[1]].to(seen.device).transpose(0, 1)
        x = model[0](x, src_key_padding_mask=~seen)
        return model[1](x, x, x, ~seen, need_weights=True)[0][seen.T].sin().sum()

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, None, False)
    return nn.ModuleList([encoder, nn.MultiheadAttention(8, 2, 0.3)]), loss, {"dim": 1}


def diffusion():
    def loss(model, ids, seen):
        x = FEATURES[ids, : seen.shape[1]].to(seen.device)
        noise, time = torch.randn_like(x), torch.randint(1000, (len(x),), device=x.device)
        noisy = x.lerp(noise, time.view(-1, 1, 1).double() / 1000)
        return (noisy + model(noisy) - noise)[seen].square().sum()

    return nn.Sequential(nn.Linear(8, 8), tr.nn.DropPath(0.3), nn.Linear(8, 8)), loss, {}


MODELS = {
    "gpt2": partial(hugging_face, "gpt2"),
    "gpt2 with eager attention": partial(hugging_face, "gpt2", attn_implementation="eager"),
    "bert": partial(hugging_face, "bert", intermediate_size=16),
    "opt": partial(hugging_face, "opt", ffn_dim=16, layerdrop=0.4, attention_dropout=0.1),
    "sequence first": sequence_first,
    "diffusion with drop_path": diffusion,
}


def gradients(model, loss, options, batching=BATCHINGS[0], key=KEY, device="cpu"):
    model.double().to(device).train().zero_grad()
    for ids in map(torch.tensor, batching[0]):
        seen = torch.arange(LENGTHS[ids].max() + batching[1]) < LENGTHS[ids, None]
        with tr.per_sample(key, ids, **options):
            total = loss(model, ids, seen.to(device))
        total.backward()
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None])


assert_equal_to_rounding = partial(assert_close, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", MODELS)
def test_the_summed_gradients_ignore_the_batching(name, device):
    built = MODELS[name]()
    expected = gradients(*built)
    for batching in BATCHINGS[1:]:
        assert_equal_to_rounding(gradients(*built, batching, device=device), expected)
    other = gradients(*built, key=tr.key(1))
    assert other.shape != expected.shape or not torch.allclose(other, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "sequence first"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpoints_enable_and_patch(name, reentrant):
    model, loss, options = MODELS[name]()
    expected = gradients(model, loss, options)

    def recomputed(*args):
        unit = torch.ones((), requires_grad=True)
        return checkpoint(lambda unit: loss(*args) * unit, unit, use_reentrant=reentrant)

    assert_equal_to_rounding(gradients(model, recomputed, options, BATCHINGS[1]), expected)
    with enabled():
        assert_equal_to_rounding(gradients(model, recomputed, options, BATCHINGS[1]), expected)
    tr.patch(model, tr.Generator(0))
    with tr.override():
        assert_equal_to_rounding(gradients(model, loss, options, BATCHINGS[1]), expected)
    assert_equal_to_rounding(gradients(model, recomputed, options, BATCHINGS[1]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "sequence first"])
def test_a_compiled_model(name):
    model, loss, options = MODELS[name]()
    expected = gradients(model, loss, options)
    torch.compiler.reset()
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    model = nn.ModuleList(map(compiled, model)) if name == "sequence first" else compiled(model)
    assert_equal_to_rounding(gradients(model, loss, options, ([[4, 0, 1], [5, 3, 2]], 0)), expected)


def layers(x):
    x = checkpoint(lambda x: F.dropout(x) * x, tr.dropout(x), use_reentrant=False)
    x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    return F.dropout(x) * torch.randn_like(x) + torch.rand([])


@pytest.mark.parametrize(("is_inside", "budget"), [(False, 1), (True, 1), (False, 0)])
def test_compiled_by_inductor(is_inside, budget, device):
    def step(x, key, ids, layers=layers):
        before = tr.rand(())
        with tr.per_sample(key, ids):
            x = layers(x)
        return x + before + 2 * tr.rand(())

    def run(function, seed, ids):
        torch.manual_seed(seed)
        x = FEATURES[ids].to(device).requires_grad_()
        y = function(x, tr.key(seed), torch.tensor(ids))
        return y, torch.autograd.grad(y.sum(), x), torch.get_rng_state()

    torch.compiler.reset()
    compiled = torch.compile(step if is_inside else layers, fullgraph=True)
    compiled = compiled if is_inside else partial(step, layers=compiled)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_close(run(compiled, 0, [0, 1]), run(step, 0, [0, 1]))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(run(compiled, 1, [5, 2]), run(step, 1, [5, 2]))
