"""torch.compile, torch.export and torch's other modes give eager's draws."""

import os
import random
from functools import partial

import pytest
import torch
from distribution_table import FILLS
from helpers import KEY, assert_alike, assert_same, with_gradient
from table import EVERYTHING, each_source, positive, source
from torch.fx.experimental.proxy_tensor import make_fx

import torchrand as tr

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def two_steps(function, kind, wrap=lambda f: f, shapes=((4, 6), (4, 6))):
    given = source(kind)
    step = wrap(lambda x: function(x, **given))
    return [with_gradient(step, positive(*shape)) for shape in shapes]


def assert_as_eager(function, kind, wrap, **options):
    actual, expected = (two_steps(function, kind, w, **options) for w in (wrap, lambda f: f))
    for pair in zip(actual, expected, strict=True):
        assert_alike(*pair)
    return actual


def everything(x, **given):
    return torch.cat([function(x, **given).flatten() for function in EVERYTHING.values()])


# All functions take their keys in one way, so each of the three tests of every function has one
# kind of source, and the smaller graphs below have all three.


@pytest.mark.slow
def test_every_function_under_inductor():
    first, second = assert_as_eager(everything, "default", partial(torch.compile, fullgraph=True))
    assert not torch.equal(first[0], second[0])


# Fills differ only in their sampler, which tracing does not see, so two kinds stand for the rest.
SAME_TRACE = {
    x.name + end for x in FILLS for end in ("", "_") if x.name not in ("uniform", "randint")
}
TRACES = {name: function for name, function in EVERYTHING.items() if name not in SAME_TRACE}


@pytest.mark.parametrize("function", TRACES.values(), ids=TRACES)
def test_every_function_with_dynamic_shapes(function):
    wrap = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    # An initialiser's bound is a number that depends on the shape, on which torch specialises.
    with torch._dynamo.config.patch(error_on_recompile=function is not EVERYTHING["init"]):
        assert_as_eager(function, "generator", wrap, shapes=[(4, 6), (7, 5), (11, 300)])


def network(x, **given):
    for _ in range(2):
        x = tr.dropout(x * 2, **given) * tr.rand_like(x, **given) + 1
    return x


@each_source
def test_dynamic_shapes_under_inductor(kind):
    wrap = partial(torch.compile, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_as_eager(network, kind, wrap, shapes=[(4, 6), (7, 5)])


def test_reseeding_does_not_recompile():
    g, x = tr.Generator(0), positive()

    def step(key):
        return tr.dropout(x) + tr.dropout(x, generator=g) + tr.dropout(x, key=tr.fold_in(key, 1))

    compiled = torch.compile(step, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed in range(3):
            results = []
            for function in (compiled, step):
                torch.manual_seed(seed)
                g.manual_seed(seed)
                results.append(function(tr.key(seed)))
            assert_same(*results)


@each_source
@pytest.mark.parametrize("budget", [0, 0.5])
def test_any_memory_budget(kind, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_as_eager(network, kind, partial(torch.compile, fullgraph=True))


def test_eager_draws_between_a_compiled_forward_and_its_backward():
    g, x = tr.Generator(0), torch.ones(99, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0):
        y = torch.compile(lambda x: tr.dropout(x, generator=g), fullgraph=True)(x)
        tr.rand(5, generator=g)
        y.sum().backward()
    assert_same(x.grad, y)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHRAND_TEST_GRAPHS", 4))))
def test_random_graphs(seed):
    """Twin draws, unused draws and late uses tempt the compiler to merge, drop and reorder."""
    chance = random.Random(seed)
    steps = [
        (
            chance.randrange(5),
            chance.randrange(i + 1),
            chance.randrange(i + 1),
            chance.random() < 0.3,
        )
        for i in range(10)
    ]
    kept = chance.sample(range(1, 11), 4)

    def graph(x, generator):
        values = [x]
        for kind, i, j, own in steps:
            a, b, given = values[i], values[j], {"generator": generator} if own else {}
            if kind == 0:
                values.append(tr.dropout(a, **given))
            elif kind == 1:
                values.append(a * tr.bernoulli(0.5, a.shape, **given))
            elif kind == 2:
                values.append(tr.dropout_add(a, b, **given))
            elif kind == 3:
                values.append(a * 2 - tr.dropout(b.detach() * 2, inplace=True, **given))
            else:
                values.append(a - b)
        return torch.stack([x, *[values[i] for i in kept]])

    with torch._functorch.config.patch(activation_memory_budget=(1, 0.3, 0, 0.3)[seed % 4]):
        assert_as_eager(graph, "generator", partial(torch.compile, fullgraph=True))


def test_compiled_code_checks_its_numbers():
    with pytest.raises(Exception, match="p must be in"):
        torch.compile(lambda x: tr.dropout(x, 1.5), fullgraph=True, backend="eager")(positive())


class Exported(torch.nn.Module):
    def __init__(self, function, given):
        super().__init__()
        self.function, self.generator = function, given.get("generator")

    def forward(self, x, key=None):
        return self.function(x, key=key, generator=self.generator)


@each_source
@pytest.mark.parametrize("strict", [False, True])
def test_export(kind, strict):
    function = everything if kind == ("default" if strict else "key") else network
    x, given = positive().detach(), source(kind)
    args = (x, KEY) if kind == "key" else (x,)
    if kind == "generator":
        with pytest.raises(Exception, match="pass a key"):
            torch.export.export(Exported(function, given), args, strict=strict)
        return
    program = torch.export.export(Exported(function, given), args, strict=strict)
    results = []
    for model in (program.run_decompositions({}).module(), Exported(function, source(kind))):
        source(kind)
        results.append(torch.stack([model(*args), model(*args)]))
    assert_same(*results)


@each_source
@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "cpu"),
    ],
)
def test_modes_change_nothing(kind, mode):
    x, given = positive().detach(), source(kind)
    with mode():
        actual = everything(x, **given)
    later = with_gradient(partial(network, **given), x)
    given = source(kind)
    assert_same(actual, everything(x, **given))
    assert_alike(later, with_gradient(partial(network, **given), x))


@each_source
def test_meta_as_the_default_device(kind):
    expected = everything(positive(), **(given := source(kind)))
    following = tr.rand(5, **given)
    torch.set_default_device("meta")
    try:
        actual = everything(positive(), **(given := source(kind)))
    finally:
        torch.set_default_device(None)
    assert actual.is_meta and actual.shape == expected.shape
    assert_same(tr.rand(5, **given), following)


def test_tracers_refuse_to_freeze_a_generator():
    def drop(x):
        return tr.dropout(x, generator=g)

    g = tr.Generator(0)
    tracers = [make_fx(drop)] + (
        [partial(torch.jit.trace, drop)] if hasattr(torch.jit, "trace") else []
    )
    for trace in tracers:
        with pytest.raises(RuntimeError, match="pass a key"):
            trace(torch.ones(3))


@pytest.mark.parametrize("function", [tr.dropout, tr.gaussian_dropout])
def test_compiled_autograd_after_an_eager_forward(function):
    with torch._dynamo.config.patch(compiled_autograd=True):
        step = torch.compile(lambda y: (y * 1).sum().backward(), backend="aot_eager")
        for options in [{}, {"generator": tr.Generator(1)}, {"key": tr.key(1)}] * 2:
            x = torch.ones(64, requires_grad=True)
            step(y := function(x, **options))
            assert_same(x.grad, y)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
def test_every_function_takes_rows_that_a_mask_picks(part):
    """Their number is unknown while the graph is traced."""
    functions = [*EVERYTHING.values(), tr.shuffle, lambda x: tr.categorical(x.T, top_k=2)][part::3]

    def everything(x, keep):
        return [function(x[keep]) for function in functions]

    args, runs = (positive(6, 6), torch.arange(6) % 3 != 1), []
    for function in everything, torch.compile(everything, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(0)
        runs.append(function(*args))
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_symbolic_bound_is_not_fixed_at_its_first_value(dtype):
    def draw(x, key):
        return tr.randint(1, x.shape[0], x.shape, dtype=dtype, key=key)

    traced = make_fx(draw, tracing_mode="symbolic")(torch.ones(5), KEY)
    assert_same(traced(torch.ones(300), KEY), draw(torch.ones(300), KEY))
