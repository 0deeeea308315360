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
    enabled,
    python,
    saved_bytes,
    with_gradient,
)
from stock_programs import CALLS, SEQUENCES, Noisy, X, seeded
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torchrand as tr

pytestmark = [pytest.mark.filterwarnings("error:torchrand"), pytest.mark.compiles]
whole = partial(torch.compile, fullgraph=True)


def two_steps(function, *inputs):
    torch.manual_seed(1)
    return [with_gradient(function, x) for x in inputs], torch.get_rng_state()


def assert_as_eager(function, *inputs, wrap=whole):
    with enabled():
        actual, expected = two_steps(wrap(function), *inputs), two_steps(function, *inputs)
    torch.testing.assert_close(actual, expected)


def test_every_stock_call():
    def everything():
        return [stock() for stock, _ in CALLS]

    with enabled():
        actual = seeded(torch.compile(everything, backend="aot_eager_decomp_partition"))
        torch.testing.assert_close(actual, seeded(everything))


def mixed(x):
    y = F.dropout(x).sin() + F.dropout(x * 2) * torch.rand_like(x.mT).mT + torch.randn(x.shape[-1])
    y = F.dropout1d(y) + torch.empty_like(x).uniform_() + torch.randint(9, x.shape)
    y = y + F.gumbel_softmax(x) + torch.multinomial(x[0], 1) + torch.bernoulli(x)
    return F.rrelu(y - 5, training=True)[torch.randperm(x.shape[0])]


def test_under_inductor_with_dynamic_shapes():
    assert_as_eager(mixed, X, X[1:], wrap=partial(whole, dynamic=True))


@pytest.mark.parametrize("region", [None, partial(checkpoint, use_reentrant=False)])
def test_a_model(region):
    assert_as_eager(Noisy(region), SEQUENCES, SEQUENCES, wrap=partial(whole, backend="aot_eager"))


def test_without_grad():
    with enabled(), torch.inference_mode():
        compiled = whole(mixed, backend="aot_eager_decomp_partition")
        torch.testing.assert_close(seeded(partial(compiled, X)), seeded(partial(mixed, X)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHRAND_TEST_GRAPHS", 3))))
def test_random_graphs(seed):
    """Twin draws, unused draws and late uses tempt the compiler to merge, drop and reorder."""
    chance = random.Random(seed)
    kinds = [
        lambda a, b: F.dropout(a),
        lambda a, b: a * torch.rand(a.shape).round(),
        lambda a, b: a * 2 - F.dropout(b.detach() * 2, inplace=True),
        lambda a, b: checkpoint(lambda x: F.dropout(x) * x, a, use_reentrant=False),
        lambda a, b: tr.dropout_add(a, b),
        lambda a, b: a - b,
    ]
    steps = [(chance.choice(kinds), chance.randrange(i), chance.randrange(i)) for i in range(1, 11)]
    kept = chance.sample(range(1, 11), 4)

    def graph(x):
        values = [x]
        for kind, i, j in steps:
            values.append(kind(values[i], values[j]))
        return torch.stack([x, *[values[i] for i in kept]])

    with torch._functorch.config.patch(activation_memory_budget=(1, 0.3, 0, 0.3)[seed % 4]):
        assert_as_eager(graph, X, X)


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
def test_an_exported_program_keeps_atens_operators(strict):
    model = Noisy()
    with enabled():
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
    with enabled(), torch._functorch.config.patch(**settings):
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

    with enabled():
        compiled = whole(function, backend="aot_eager")
        torch.testing.assert_close(seeded(partial(compiled, X)), seeded(partial(function, X)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_more_picks_than_weights(dtype, device):
    """Beam search does this. Here, as on a GPU, the row cannot be seen and left to stock."""
    weights = torch.rand(3, 1000, dtype=dtype)
    weights[0, 2:] = 0
    with enabled():
        compiled = whole(lambda x: torch.multinomial(x, 5), backend="aot_eager")
        picks = seeded(partial(compiled, weights.to(device))).cpu()
    assert sorted(picks[0, :2].tolist()) == [0, 1] and len(picks[0].unique()) == 5
    weights[0] = 1
    assert_same(picks[1:], seeded(partial(tr.multinomial, weights, 5))[1:])


def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged, requires_grad=True)
    with enabled():
        compiled = whole(torch.nn.Dropout(), backend="aot_eager")
        assert_same(*[seeded(partial(f, x)).values() for f in (compiled, F.dropout)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_draw_at_a_graph_break_is_not_traced():
    def function(x):
        drawn = torch.randn(5, generator=g) + torch.randperm(5, generator=g)
        return torch.nn.init.trunc_normal_(x.clone()) + drawn

    g, runs = torch.Generator(), []
    with enabled():
        for each in function, torch.compile(function, backend="aot_eager"):
            g.manual_seed(1)
            runs.append(seeded(partial(each, X)))
    assert_same(*runs)


def test_vmap_in_compiled_code():
    mapped = torch.func.vmap(lambda x: F.dropout(x) + torch.rand(5), randomness="different")
    with enabled():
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
        return F.dropout(F.dropout(x).sin() + torch.randn_like(x)) + F.dropout(x)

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
    with enabled(drop_in=True):
        whole(layer, backend="aot_eager")(X)
        torch.export.export(layer.train(), (X,))
    y, gradient = with_gradient(whole(layer, backend="aot_eager"), X)
    assert_same(gradient != 0, y != 0)


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_that_was_compiled_as_stocks_recomputes_as_stock(backend, drop_in):
    def region(x):
        return F.dropout(x) * x * torch.poisson(x.detach() * 9) * torch.empty_like(x).cauchy_()

    x = torch.ones(2000, requires_grad=True)
    torch.compiler.reset()
    y = whole(lambda x: checkpoint(region, x, use_reentrant=False), backend=backend)(x)
    with enabled(drop_in=drop_in):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_another_librarys_operator_in_a_graph_is_served():
    @torch.library.custom_op("torchrand_tests::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.rand_like(x)

    noise.register_fake(torch.empty_like)
    with enabled():
        assert_same(seeded(partial(whole(noise), X)), seeded(partial(tr.rand_like, X)))


def test_a_draw_that_tracing_does_not_reach_is_served_in_both_passes():
    """A decomposed exported program holds such functional forms."""

    def region(x):
        return x * x * torch.ops.aten.uniform(x.detach())

    def function(x):
        return checkpoint(region, x, use_reentrant=False)

    assert_as_eager(function, X, X, wrap=partial(whole, backend="aot_eager"))


def test_a_symbolic_bound_compiles_once_until_it_leaves_the_dtypes_range():
    def draw(x):
        return torch.randint_like(x, x.shape[0]), torch.randint(x.shape[0], (3,), dtype=torch.uint8)

    with enabled():
        compiled = whole(draw, backend="aot_eager", dynamic=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for x in torch.ones(5), torch.ones(200):
                torch.testing.assert_close(seeded(partial(compiled, x)), seeded(partial(draw, x)))
        with pytest.raises(RuntimeError, match="out of bounds"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compiled(torch.ones(300))
