"""Under tr.enable, torch.compile gives eager's draws."""

import os
import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_alike,
    assert_same,
    each_conversion,
    each_enable,
    enabled,
    everything,
    python,
    saved_bytes,
    with_gradient,
)
from stock_programs import CALLS, DROPOUTS, SEQUENCES, Noisy, X, seeded
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torchrand as tr

pytestmark = [pytest.mark.filterwarnings("error:torchrand"), pytest.mark.compiles]
whole = partial(torch.compile, fullgraph=True)


def two_steps(function, *inputs):
    torch.manual_seed(1)
    return [with_gradient(function, x) for x in inputs], torch.get_rng_state()


def assert_as_eager(converted, function, *inputs, wrap=whole):
    with converted():
        actual, expected = two_steps(wrap(function), *inputs), two_steps(function, *inputs)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("converted", "calls"), [(enabled, DROPOUTS), (everything, CALLS)])
def test_every_call_that_is_converted(converted, calls):
    def program():
        return [stock() for stock, _ in calls]

    with converted():
        actual = seeded(torch.compile(program, backend="aot_eager_decomp_partition"))
        torch.testing.assert_close(actual, seeded(program))


def dropouts(x):
    """Inductor leaves the two other draws to stock's kernels, so they are eager's too."""
    y = F.dropout(x).sin() + F.dropout1d(x * 2) * torch.poisson(x.detach() * 9)
    return F.alpha_dropout(y + torch.randperm(5), training=True) + F.dropout(x)


def mixed(x):
    y = F.dropout(x).sin() + F.dropout(x * 2) * torch.rand_like(x.mT).mT + torch.randn(x.shape[-1])
    y = F.dropout1d(y) + torch.empty_like(x).uniform_() + torch.randint(9, x.shape)
    y = y + F.gumbel_softmax(x) + torch.multinomial(x[0], 1) + torch.bernoulli(x)
    return F.rrelu(y - 5, training=True)[torch.randperm(x.shape[0])]


@pytest.mark.parametrize(("converted", "function"), [(enabled, dropouts), (everything, mixed)])
def test_under_inductor_with_dynamic_shapes(converted, function):
    assert_as_eager(converted, function, X, X[1:], wrap=partial(whole, dynamic=True))


@each_enable
@pytest.mark.parametrize("region", [None, partial(checkpoint, use_reentrant=False)])
def test_a_model(converted, region):
    wrap = partial(whole, backend="aot_eager")
    assert_as_eager(converted, Noisy(region), SEQUENCES, SEQUENCES, wrap=wrap)


def test_without_grad():
    with everything(), torch.inference_mode():
        compiled = whole(mixed, backend="aot_eager_decomp_partition")
        torch.testing.assert_close(seeded(partial(compiled, X)), seeded(partial(mixed, X)))


# Inductor has code of its own for stock's rand, which would not give eager's values.
OTHER_DRAWS = {
    "stock's": (enabled, lambda x: torch.poisson(x.detach().abs())),
    "torchrand's": (enabled, lambda x: tr.rand(x.shape).round()),
    "converted": (everything, lambda x: torch.rand(x.shape).round()),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHRAND_TEST_GRAPHS", 3))))
@pytest.mark.parametrize("other", OTHER_DRAWS)
def test_random_graphs(other, seed):
    """Twin draws, unused draws and late uses tempt the compiler to merge, drop and reorder."""
    chance, (converted, other_draw) = random.Random(seed), OTHER_DRAWS[other]
    kinds = [
        lambda a, b: F.dropout(a),
        lambda a, b: a * other_draw(a),
        lambda a, b: a * 2 - F.dropout(b.detach() * 2, inplace=True),
        lambda a, b: checkpoint(lambda x: F.dropout(x) * x, a, use_reentrant=False),
        lambda a, b: tr.dropout_add(a, b),
        lambda a, b: a - b,
    ]
    steps = [(chance.choice(kinds), chance.randrange(i), chance.randrange(i)) for i in range(1, 11)]
    kept = chance.sample(range(1, 11), 4)
    if other == "stock's":  # of which the compiler drops any that is unused, with or without us
        kept += [i for i, (kind, _, _) in enumerate(steps, 1) if kind is kinds[1]]

    def graph(x):
        values = [x]
        for kind, i, j in steps:
            values.append(kind(values[i], values[j]))
        return torch.stack([x, *[values[i] for i in kept]])

    # With a budget below 1, stock's backward draws its poisson afresh.
    budget = 1 if other == "stock's" else (1, 0.3, 0, 0.3)[seed % 4]
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_as_eager(converted, graph, X, X)


def test_compiled_dropout_keeps_no_mask():
    x = torch.ones(10_000, requires_grad=True)
    with enabled():
        compiled = whole(lambda x: F.dropout(x), backend="aot_eager")
        assert saved_bytes(partial(compiled, x)) <= 16


@pytest.mark.slow
def test_switching_reaches_compiled_code_and_the_caches_on_disk():
    program = """if True:
        import threading, torch, torchrand as tr
        compiled = torch.compile(lambda x: torch.nn.functional.dropout(x))
        def is_served():
            draws = []
            for function in compiled, tr.dropout:
                torch.manual_seed(0)
                draws.append(function(torch.ones(99)))
            print(torch.equal(*draws))
        is_served()
        tr.enable()
        thread = threading.Thread(target=is_served)
        thread.start(), thread.join()
        tr.disable()
        is_served()
    """
    result = python("-c", program)
    assert result.stdout.split() == ["False", "True", "False"], result.stderr


@pytest.mark.parametrize("strict", [False, True])
@each_enable
def test_an_exported_program_keeps_atens_operators(converted, strict):
    model = Noisy()
    with converted():
        program = torch.export.export(model, (SEQUENCES,), strict=strict)
        for each in (program, program.run_decompositions()):
            assert "torchrand" not in each.graph_module.code
        assert_alike(
            *[seeded(partial(with_gradient, m, SEQUENCES)) for m in (program.module(), model)]
        )


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, draw):
        ctx.draw = draw
        return F.dropout(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.draw(grad.shape), None


@pytest.mark.parametrize("draw", [torch.rand, tr.rand])
@pytest.mark.parametrize("budget", [1, 0])
def test_a_draw_in_backward_is_made_there(draw, budget):
    def run(function):
        y = function(x := X.clone().requires_grad_())
        return [(torch.rand(3), torch.autograd.grad(y.sum(), x, retain_graph=True)) for _ in "ab"]

    def function(x):
        return NoisyGradient.apply(x, draw)

    settings = {"activation_memory_budget": budget, "donated_buffer": False}
    with everything(), torch._functorch.config.patch(**settings):
        compiled = whole(function, backend="aot_eager_decomp_partition")
        torch.testing.assert_close(seeded(partial(run, compiled)), seeded(partial(run, function)))


def test_sizes_that_depend_on_the_data():
    def function(x):
        some = x[x > 0.5]
        n = some.shape[0]
        drawn = torch.rand_like(some), some.clone().normal_(), torch.bernoulli(some)
        return (
            *drawn,
            F.dropout(some),
            torch.randperm(n),
            torch.randint(n + 1, (n,)),
            torch.randn(n),
        )

    with everything():
        compiled = whole(function, backend="aot_eager")
        torch.testing.assert_close(seeded(partial(compiled, X)), seeded(partial(function, X)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_more_picks_than_weights(dtype, device):
    """Beam search does this. Here, as on a GPU, the row cannot be seen and left to stock."""
    weights = torch.rand(3, 1000, dtype=dtype)
    weights[0, 2:] = 0
    with everything():
        compiled = whole(lambda x: torch.multinomial(x, 5), backend="aot_eager")
        picks = seeded(partial(compiled, weights.to(device))).cpu()
    assert sorted(picks[0, :2].tolist()) == [0, 1] and len(picks[0].unique()) == 5
    weights[0] = 1
    assert_same(picks[1:], seeded(partial(tr.multinomial, weights, 5))[1:])


@each_enable
def test_a_jagged_tensors_dropout_is_stocks(converted):
    """The compiler hides it until the graph runs."""

    def run():
        torch.compiler.reset()
        y = seeded(partial(whole(torch.nn.Dropout(), backend="aot_eager"), x)).values()
        return y, torch.autograd.grad(y.sum(), x)[0].values()

    x = torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged, requires_grad=True)
    expected = run()
    with converted():
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_draw_at_a_graph_break_is_not_traced():
    def function(x):
        drawn = torch.randn(5, generator=g) + torch.randperm(5, generator=g)
        return torch.nn.init.trunc_normal_(x.clone()) + drawn

    g, runs = torch.Generator(), []
    with everything():
        for each in function, torch.compile(function, backend="aot_eager"):
            g.manual_seed(1)
            runs.append(seeded(partial(each, X)))
    assert_same(*runs)


@pytest.mark.parametrize(
    ("converted", "other"), [(enabled, F.dropout), (everything, torch.rand_like)]
)
def test_vmap_in_compiled_code(converted, other):
    mapped = torch.func.vmap(lambda x: F.dropout(x) + other(x), randomness="different")
    with converted():
        assert_same(seeded(partial(whole(mapped), X)), seeded(partial(mapped, X)))


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, **options)


ON_SOME_ROWS = {
    "multinomial": lambda x: x.gather(1, torch.multinomial(x, 2)),
    "gumbel_softmax": partial(F.gumbel_softmax, hard=True, dim=0),
    "attention over them": lambda x: attend(x[None, None], is_causal=True),
    "attention within each": lambda x: attend(x.view(-1, 1, 5, 1)),
    "dropout1d": F.dropout1d,
}


@each_conversion
def test_stock_calls_on_rows_that_a_mask_picks(converted):
    def function(x):
        return sum(call(x[0][x[0, :, 0] > 0.3]).square().sum() for call in ON_SOME_ROWS.values())

    with converted():
        compiled = whole(function, backend="aot_eager")
        torch.testing.assert_close(two_steps(compiled, X), two_steps(function, X))


def test_a_graph_takes_its_keys_in_one_call():
    def function(x):
        return F.dropout(F.dropout(x).sin() + tr.randn_like(x)) + F.dropout(x)

    with enabled():
        actual, (forward, _) = run_and_get_code(two_steps, whole(function), X, X)
        torch.testing.assert_close(actual, two_steps(function, X, X))
    assert [forward.count(f"torchrand.{name}.default(") for name in ("_draw_key", "_pin")] == [1, 1]


CAUSAL = torch.ones(64, 64, dtype=torch.bool).triu(1)
WRITTEN_OUT = {
    "plain": lambda q, k, v: F.dropout(torch.softmax(q @ k.mT, -1), 0.1) @ v,
    "scaled and filled": lambda q, k, v: (
        torch.dropout((q.matmul(k.mT) / 3).masked_fill(CAUSAL, -torch.inf).softmax(3), 0.2, True)
        @ v.contiguous()
    ),
    "as Hugging Face has it": lambda q, k, v: torch.matmul(
        nn.Dropout(0.1)(
            F.softmax(q @ k.mT * 0.3 + CAUSAL * -1e9, dim=-1, dtype=torch.float32).to(q.dtype)
        ),
        v,
    ),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_attention_that_is_written_out_keeps_no_matrix(name):
    def function(x):
        return WRITTEN_OUT[name](x, x * 2, x * 3)

    x = tr.randn(2, 2, 64, 4, key=tr.key(1)).requires_grad_()
    with enabled():
        compiled = whole(function)
        assert saved_bytes(partial(compiled, x)) < 2 * 2 * 64 * 64 * 4
        steps = two_steps(compiled, x), two_steps(function, x)
    torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-4)


def test_what_only_resembles_attention_stays_as_it_is():
    def function(x):
        weights = F.dropout(torch.softmax(x @ x.mT, -1))
        y = weights @ x + weights.sum()  # which are used again
        y = y + F.dropout(torch.softmax(x @ x.mT * 2, -2)) @ x
        y = y + F.dropout(torch.softmax(x @ x.mT * 3, -1)) @ F.dropout(x)  # which draws between
        q = x.detach() * 1
        scores = q @ q.mT
        q += 1
        return y + F.dropout(scores.softmax(-1)) @ x

    with enabled():
        steps = two_steps(whole(function), X), two_steps(function, X)
    torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-4)


def test_scores_that_are_written_in_a_wider_dtype_keep_it():
    def function(x):
        weights = torch.softmax((x * 1e5) @ (x * 1e-5).mT, -1)
        rounded = torch.softmax((x @ x.mT * 3).to(torch.int32).float(), -1)
        return F.dropout(weights.half()) @ x.half() + F.dropout(rounded) @ x

    with enabled():
        steps = two_steps(whole(function), X), two_steps(function, X)
    torch.testing.assert_close(*steps, rtol=1e-2, atol=1e-2)


def test_stocks_compiled_dropout_has_its_gradient_after_disable():
    layer = nn.Dropout().eval()
    with enabled():
        whole(layer, backend="aot_eager")(X)
        torch.export.export(layer.train(), (X,))
    y, gradient = with_gradient(whole(layer, backend="aot_eager"), X)
    assert_same(gradient != 0, y != 0)


@each_enable
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_that_was_compiled_as_stocks_recomputes_as_stock(backend, converted):
    def region(x):
        return F.dropout(x) * x * torch.poisson(x.detach() * 9) * torch.empty_like(x).cauchy_()

    x = torch.ones(2000, requires_grad=True)
    torch.compiler.reset()
    y = whole(lambda x: checkpoint(region, x, use_reentrant=False), backend=backend)(x)
    with converted():
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_another_librarys_operator_in_a_graph_is_served():
    @torch.library.custom_op("torchrand_tests::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.rand_like(x)

    noise.register_fake(torch.empty_like)
    with everything():
        assert_same(seeded(partial(whole(noise), X)), seeded(partial(tr.rand_like, X)))


def test_a_draw_that_tracing_does_not_reach_is_stocks_in_both_passes():
    """A decomposed exported program holds such functional forms."""

    def region(x):
        return x * x * torch.ops.aten.uniform(x.detach())

    def in_stock(x):
        with tr.stock():
            return torch.rand_like(x)

    x, expected = X.clone().requires_grad_(), seeded(partial(region, X))
    with everything():
        compiled = whole(lambda x: checkpoint(region, x, use_reentrant=False), backend="aot_eager")
        y = seeded(partial(compiled, x))
        whole(in_stock, backend="aot_eager")(X)  # which must change nothing for the other graph
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y / X)
    assert_same(y, expected)


def test_a_symbolic_bound_compiles_once_until_it_leaves_the_dtypes_range():
    def draw(x):
        return torch.randint_like(x, x.shape[0]), torch.randint(x.shape[0], (3,), dtype=torch.uint8)

    with everything():
        compiled = whole(draw, backend="aot_eager", dynamic=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for x in torch.ones(5), torch.ones(200):
                torch.testing.assert_close(seeded(partial(compiled, x)), seeded(partial(draw, x)))
        with pytest.raises(RuntimeError, match="out of bounds"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compiled(torch.ones(300))
