"""tr.override and tr.patch, on stock calls and on models that know nothing of torchrand."""

import contextlib
import copy
import inspect
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_alike,
    assert_mean,
    assert_same,
    each_conversion,
    each_dropout_conversion,
    enabled,
    python,
    saved_bytes,
    stock_draws,
    with_gradient,
)
from stock_programs import CALLS, SEQUENCES, Noisy, Recompute, X, new, seeded
from table import EVERYTHING, positive
from torch import distributions as D
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchrand as tr


@pytest.fixture(autouse=True)
def strict():
    """Any draw that is left to stock fails a test that does not expect it."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchrand")
        yield


@pytest.mark.parametrize(("stock", "ours"), CALLS)
def test_stock_calls_are_served(stock, ours):
    state = torch.get_rng_state()
    with tr.override(tr.Generator(4)):
        assert_same(stock(), ours(key=tr.key(4)))
    assert_same(torch.get_rng_state(), state)
    with tr.override():
        actual = stock()
    torch.set_rng_state(state)
    assert_same(actual, ours())


def test_calls_that_draw_inside_other_calls():
    def run():
        nn.init.trunc_normal_(new()), nn.init.orthogonal_(new()), nn.init.sparse_(X[0].clone(), 0.5)
        (
            D.Beta(X, X).rsample(),
            D.Categorical(X).sample(),
            D.StudentT(X).sample(),
            D.Laplace(X, X).sample(),
        )
        (
            nn.FractionalMaxPool2d(2, output_size=2)(X),
            nn.FractionalMaxPool3d(1, 2, return_indices=True)(X[None]),
        )

    assert stock_draws(run)
    with tr.override(tr.Generator(0)):
        assert stock_draws(run) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.LSTM(5, 5, 2, dropout=0.5)(X),
        lambda: nn.GRU(5, 5, 2, dropout=0.5)(nn.utils.rnn.pack_sequence([X[0]])),
    ],
)
def test_a_draw_that_is_left_to_stock_is_warned_of_once(call):
    with tr.override():
        with pytest.warns(UserWarning, match="leaves the draws of"):
            call()
        call()


def test_it_is_warned_of_at_each_place():
    weights = torch.tensor([1.0, 0, 1, 0])
    with tr.override(), pytest.warns(UserWarning, match="leaves the draws of") as caught:
        for _ in range(2):
            torch.multinomial(weights, 3)
            torch.multinomial(weights, 3)
            F.gumbel_softmax(X, tau=0)
    assert [w.filename for w in caught] == [__file__] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.rand(12, 3),
        lambda: torch.rand(()),
        lambda: F.dropout(X),
        lambda: X[:, 0].multinomial(1),
        lambda: torch.randperm(4),
        lambda: D.Beta(X, X).rsample(),
        lambda: tr.rand(12, 3),
        lambda: tr.randperm(4),
        tr.draw_key,
    ],
)
def test_a_list_of_generators_must_fit_the_draw(call):
    state = torch.get_rng_state()
    with tr.override(tr.Generator(0).split(4)), pytest.raises(ValueError, match="generator"):
        call()
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", EVERYTHING)
def test_torchrands_own_functions_follow_the_generator(name):
    x, state, twin = positive(), torch.get_rng_state(), tr.Generator(4)
    with tr.override(g := tr.Generator(4)):
        assert_same(EVERYTHING[name](x), EVERYTHING[name](x, generator=twin))
    assert g.get_offset() == twin.get_offset() > 0
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("ours", [partial(tr.randn, 3), partial(tr.randperm, 9), tr.draw_key])
def test_the_innermost_block_decides_and_a_named_source_outranks_it(ours):
    expected, of_four = seeded(ours), ours(generator=tr.Generator(4))
    with tr.override(outer := tr.Generator(0)):
        for block in tr.override, tr.stock:
            with block():
                assert_same(seeded(ours), expected)
        with tr.override(tr.Generator(4)):
            assert_same(ours(), of_four)
        assert_same(ours(generator=tr.Generator(4)), of_four)
    assert outer.get_offset() == 0


@pytest.mark.parametrize("name", tr.nn.__all__)
def test_torchrands_own_layers_follow_a_patchs_generator(name):
    layer, x = getattr(tr.nn, name)(0.25), X[None, None] if name == "Dropout3d" else X[None]
    x = X if name == "Dropout1d" else x
    twin = getattr(tr.nn, name)(0.25, generator=tr.Generator(4))
    tr.patch(layer, tr.Generator(4))
    for run in (
        layer,
        partial(tr.checkpoint, layer),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    ):
        assert_alike(with_gradient(run, x), with_gradient(twin, x))


@each_dropout_conversion
@pytest.mark.skipif(tr.info()["cuda"] == "ready", reason="this build has the kernels")
def test_a_device_without_kernels_keeps_stocks_draws(converted):
    with torch._subclasses.FakeTensorMode(), converted(), pytest.warns(UserWarning) as caught:
        x = torch.empty(3, 4, device="cuda")
        for result in x.normal_(), F.dropout(x), torch.rand(3, 4, device="cuda"):
            assert result.shape == x.shape and result.is_cuda
    assert ["no kernels" in str(w.message) for w in caught] == [True]


@each_conversion
def test_a_betas_samples_have_a_density(converted):
    beta = D.Beta(0.2, 0.2)
    with converted():
        assert beta.log_prob(beta.sample((100_000,))).isfinite().all()


@each_conversion
def test_distributions_get_our_gradients(converted):
    a = torch.full((100_000,), 66000.0, requires_grad=True)
    small = torch.full((1000, 2), 1e-3, requires_grad=True)
    with converted():
        draws = D.Beta(a, 1.25).rsample(), seeded(D.Dirichlet(small).rsample)[:, 0]
        gammas = seeded(D.Gamma(small, 1.0).rsample)
    (gradient,) = torch.autograd.grad(draws[0].sum(), a)
    assert gradient.isfinite().all()
    assert_mean(gradient, 1.25 / 66001.25**2)  # the derivative of the mean, a / (a + b)
    for stock, ours in [
        (draws[1], seeded(partial(tr.dirichlet, small))[:, 0]),
        (gammas, seeded(partial(tr.gamma, small))),
    ]:
        assert_same(*[torch.autograd.grad(y.sum(), small)[0] for y in (stock, ours)])


def test_a_dirichlet_takes_the_generator_in_compiled_code_too():
    def draw(x):
        with tr.override(g):
            return D.Dirichlet(x, validate_args=False).rsample()

    g, expected = tr.Generator(4), with_gradient(partial(tr.dirichlet, key=tr.key(4)), X)
    assert_alike(with_gradient(torch.compile(draw, fullgraph=True, backend="eager"), X), expected)


@pytest.mark.parametrize("how", [enabled, tr.override, "patch"])
def test_the_encoders_fast_path_is_kept(how):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])

    @torch.no_grad()
    def run():
        nested = torch.nested.nested_tensor([SEQUENCES[0], SEQUENCES[1, :2]])
        attended = model.layers[0].self_attn(nested, nested, nested, need_weights=False)[0]
        padded = [x.to_padded_tensor(0) for x in (model(nested), attended)]
        return torch.cat([model(SEQUENCES, src_key_padding_mask=padding), *padded])

    expected = run()
    assert not expected[:3][padding].any()
    if how == "patch":
        tr.patch(model)
    with contextlib.nullcontext() if how == "patch" else how():
        assert_same(run(), expected)


def test_bad_calls_get_stocks_error():
    with tr.override(), pytest.raises(ValueError, match="dropout probability"):
        F.dropout(X, 2.0)
    with pytest.raises(TypeError, match="generator"):
        tr.override(1)
    with pytest.raises(TypeError, match="model"):
        tr.patch(torch.sin)


MASK = torch.tensor([[True, False, True, True]] * 3 + [[False] * 4])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": MASK},
        {"attn_mask": X[0, :, :4]},
        {"enable_gqa": True},
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_attention(options, autocast):
    q, k, v = torch.randn(2, 4, 4, 8), *torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 4, 8)
    eye = torch.eye(4).expand(*v.shape[:2], 4, 4)
    weights = F.scaled_dot_product_attention(q, k, eye, **options)
    expected = tr.dropout(weights, 0.3, key=tr.key(4)) @ v.repeat_interleave(4 // v.shape[1], 1)
    with tr.override(tr.Generator(4)), torch.autocast("cpu", enabled=autocast):
        actual = F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, **options)
    torch.testing.assert_close(actual, expected.bfloat16() if autocast else expected)


def test_attention_off_the_cpu_is_served_only_on_request():
    q, g = torch.empty(2, 2, 4, 8, device="meta"), tr.Generator(0)
    with tr.override(g), pytest.warns(UserWarning, match="attention=True"):
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
    with tr.override(g, attention=True):
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
    assert g.get_offset() == 2 * 2 * 4 * 4


@pytest.mark.parametrize("in_place", [False, True])
def test_torchs_own_transformer_compiles_with_padding(in_place):
    """Compiled in place, its frames are skipped, and Dynamo meets the mode's on their own."""
    layer, x = nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 3, 8)

    def run(model):
        with tr.override(tr.Generator(0)):
            return model(x, src_key_padding_mask=torch.arange(15).view(3, 5) % 4 == 3)

    expected, options = run(layer), {"backend": "eager", "fullgraph": not in_place}
    torch.compiler.reset()
    compiled = layer.compile(**options) or layer if in_place else torch.compile(layer, **options)
    torch.testing.assert_close(run(compiled), expected)


def seeded_run(model):
    torch.manual_seed(5)
    return with_gradient(model, SEQUENCES)


def test_a_patched_model_has_no_stock_draw_until_it_is_undone():
    model = Noisy()
    before, stock_bytes, signature = (
        seeded_run(model),
        saved_bytes(lambda: model(SEQUENCES)),
        inspect.signature(model.forward),
    )
    handle = tr.patch(model, tr.Generator(0))
    assert (
        stock_draws(lambda: seeded_run(model))
        == stock_draws(lambda: model.encoder.layers[0].forward(SEQUENCES))
        == []
    )
    assert saved_bytes(lambda: model(SEQUENCES)) < stock_bytes
    assert inspect.signature(model.forward) == signature
    assert stock_draws(lambda: torch.rand(3)), "the patch reached outside the model"
    second = tr.patch(model)
    with pytest.raises(RuntimeError, match="undo that first"):
        handle.undo()
    second.undo(), handle.undo(), handle.undo()
    assert_alike(seeded_run(model), before)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_patch_is_undone_beneath_another_librarys_wrapper():
    model = Noisy()
    before, handle = seeded_run(model), tr.patch(model, tr.Generator(0))
    model.forward = partial(model.forward, scale=1.0)
    handle.undo()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(each.forward, partial)
        assert_alike(seeded_run(each), before)


def test_the_composable_checkpoint_is_served_whenever_it_was_imported():
    program = """if True:
        import torch, torchrand as tr
        from torch.distributed._composable import checkpoint
        class Layer(torch.nn.Module):
            def forward(self, x):
                return torch.nn.functional.dropout(x) * x
        x = torch.ones(1000, requires_grad=True)
        with tr.override():
            y = checkpoint(Layer())(x)
        y.sum().backward()
        assert torch.equal(x.grad, 2 * y)
    """
    result = python("-c", program)
    assert result.returncode == 0, result.stderr


def test_another_librarys_checkpoint_around_a_patched_module():
    model = nn.Dropout()
    tr.patch(model)
    x = torch.ones(1000, requires_grad=True)
    y = Recompute.apply(model, x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


def test_evaluation_and_failure_leave_no_trace():
    model = Noisy().eval().encoder
    expected = model(SEQUENCES)
    tr.patch(model)
    torch.testing.assert_close(model(SEQUENCES), expected)
    with pytest.raises((AssertionError, RuntimeError)):
        model(SEQUENCES[..., :3])
    assert stock_draws(lambda: torch.rand(3))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["patch", "override"])
@pytest.mark.parametrize("own", [False, True], ids=["default", "generator"])
def test_recomputation_is_served(reentrant, how, own):
    def run(region):
        torch.manual_seed(0)
        model, generator = Noisy(region), tr.Generator(1) if own else None
        if how == "patch":
            tr.patch(model, generator)
            return seeded_run(model)

        def forward(x):
            with tr.override(generator):
                return model(x)

        return seeded_run(forward)

    assert_alike(
        run(partial(tr.checkpoint if own else checkpoint, use_reentrant=reentrant)), run(None)
    )


def test_a_patched_model_pickles_copies_and_loads_its_old_weights():
    model = Noisy()
    torch.save(model.state_dict(), old := io.BytesIO())
    tr.patch(model, g := tr.Generator(0))
    model.load_state_dict(torch.load(io.BytesIO(old.getvalue())))
    stored, twin = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    expected = seeded_run(model)
    assert_alike(seeded_run(stored), expected)
    nn.init.zeros_(model.attend.out_proj.weight)
    g.manual_seed(0)
    assert_alike(seeded_run(twin), expected)


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True], ids=["default", "generator"])
def test_a_patched_model_compiles(own):
    model, g = (
        Noisy(partial(tr.checkpoint if own else checkpoint, use_reentrant=False)),
        tr.Generator(0),
    )
    tr.patch(model, g if own else None)
    expected = seeded_run(model)
    g.manual_seed(0)
    torch.testing.assert_close(seeded_run(torch.compile(model, fullgraph=True)), expected)


def test_override_inside_and_around_compiled_code():
    def stock(x):
        return F.dropout(x) * torch.rand_like(x)

    def inside(x):
        with tr.override():
            return stock(x)

    expected = seeded_run(inside)
    assert_alike(seeded_run(torch.compile(inside, fullgraph=True)), expected)
    with tr.override():
        assert_alike(seeded_run(torch.compile(stock, fullgraph=True)), expected)


@pytest.mark.parametrize("own", [False, True], ids=["default", "generator"])
def test_override_around_compiled_code_that_checkpoints(own):
    def stock(x):
        region = tr.checkpoint if own else checkpoint
        return region(lambda x: F.dropout(x).sin(), x, use_reentrant=False)

    runs = []
    for function in (stock, torch.compile(stock, fullgraph=True, backend="aot_eager")):
        with tr.override(tr.Generator(0) if own else None):
            runs.append(seeded_run(function))
        assert not torch.overrides.has_torch_function((X,)), "the mode outlived its block"
    assert_alike(*runs)


def test_a_subclass_is_kept_in_compiled_code_too():
    class Marked(torch.Tensor):
        pass

    x, g = X.as_subclass(Marked), tr.Generator(4)
    for function in (F.dropout, torch.compile(lambda x: F.dropout(x), backend="eager")):
        with tr.override(g.manual_seed(4)):
            result = function(x)
        assert type(result) is Marked
        assert_same(result, tr.dropout(X, key=tr.key(4)))


def test_a_patched_model_exports():
    model = Noisy()
    tr.patch(model)
    exported = torch.export.export(model, (SEQUENCES,)).module()
    torch.testing.assert_close(seeded_run(exported), seeded_run(model))


def test_stocks_gradients_and_vmap_are_kept():
    p = X.clone().requires_grad_()
    with tr.override():
        for y in (torch.normal(p, 1.0), torch.bernoulli(p), torch.poisson(p)):
            assert not torch.autograd.grad(y.sum(), p)[0].any()
        rows = torch.func.vmap(lambda _: torch.bernoulli(X), randomness="different")(X)
    assert not torch.equal(rows[0], rows[1])
