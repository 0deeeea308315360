"""Under tr.enable(), every draw that is no dropout has stock's bits, and leaves stock's state.

The operators are found by asking torch, so the tests owe nothing to torchrand's table.
"""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_alike, assert_same, both, enabled, with_gradient
from stock_programs import OTHER_DRAWS, Recompute, X, assert_stocks, seeded
from torch import distributions as D
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, WeightedRandomSampler, random_split

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand")
LARGE = tr.uniform(0.1, 0.9, (32, 32), key=tr.key(0))


def random_operators():
    """Every overload that this torch tags as random or gives a generator, but for dropouts."""
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments]
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if (
            name.startswith("aten::")
            and "names" not in names
            and torch._C._dispatch_has_kernel(name)
        ):
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            overload = getattr(packet, schema.overload_name or "default")
            is_random = torch.Tag.nondeterministic_seeded in overload.tags or "generator" in names
            if is_random and not re.search("dropout|attention|sdp|rnn|lstm|gru", name):
                yield overload


OPERATORS = list(random_operators())


def takes_generator(overload):
    return any(argument.name == "generator" for argument in overload._schema.arguments)


def arguments_of(overload, device):
    numbers = {"p": 0.3, "from": 2, "low": 2, "to": 9, "high": 9, "n": 2000, "num_samples": 3}
    numbers |= {"size": [32, 32], "training": True, "mean": 1.0, "std": 2.0}
    found, name = {}, overload.name()
    for argument in overload._schema.arguments:
        if str(argument.type) == "Tensor":
            is_index = argument.is_out and any(word in name for word in ("perm", "multinomial"))
            size = LARGE.shape if "rrelu" in name else 0  # whose kernel does not resize it
            out = torch.empty(size, dtype=torch.int64 if is_index else None, device=device)
            sign = -1 if "rrelu" in name else 1
            found[argument.name] = out if argument.is_out else LARGE.to(device) * sign
        elif argument.name == "device":
            found["device"] = device
        elif argument.name in numbers:
            found[argument.name] = numbers[argument.name]
    special = {"count": LARGE.to(device).mul(90).round(), "high": torch.tensor(9)}
    return {n: special.get(n, x) if isinstance(x, torch.Tensor) else x for n, x in found.items()}


def default_generator(device):
    torch.empty(0, device=device)
    return torch.default_generator if device == "cpu" else torch.cuda.default_generators[0]


def assert_as_in_stock(calls, generator, device, *contexts):
    """The results, the state of any generator that the calls are given, and the default ones'."""

    def run():
        generators = torch.default_generator, default_generator(device), generator
        for call in calls:
            torch.manual_seed(1)
            try:
                result = call(generator and generator.manual_seed(2))
                yield result, [each.get_state() for each in generators if each is not None]
            except RuntimeError as error:
                yield torch.tensor(list(str(error).encode()[:40]))

    expected = list(run())
    assert sum(isinstance(each, tuple) for each in expected) > 0.9 * len(calls)
    for context in contexts:
        with context():
            torch.testing.assert_close(list(run()), expected, rtol=0, atol=0)


UNDER_ENABLE = (
    enabled,
    partial(both, enabled, torch.inference_mode),
    partial(both, enabled, tr.record),
)


def assert_named_calls_are_stocks(calls, device, *contexts):
    for generator in (torch.Generator(device), default_generator(device)):
        assert_as_in_stock(calls, generator, device, *UNDER_ENABLE, *contexts)


def call_of(overload, device):
    def call(generator):
        named = {"generator": generator} if takes_generator(overload) else {}
        return overload(**arguments_of(overload, device), **named)

    return call


def test_every_random_operator(device):
    assert len(OPERATORS) > 80
    calls = [call_of(overload, device) for overload in OPERATORS]
    assert_as_in_stock(calls, None, device, *UNDER_ENABLE, tr.record)


def test_every_operator_that_is_given_a_generator(device):
    calls = [call_of(overload, device) for overload in filter(takes_generator, OPERATORS)]
    assert len(calls) > 50
    assert_named_calls_are_stocks(calls, device, tr.override)


def test_no_kernel_of_ours_is_in_their_way():
    def kernels():
        return [torch._C._dispatch_dump_table(overload.name()) for overload in OPERATORS]

    before = kernels()
    with enabled():
        with tr.record():
            assert kernels() != before
        assert kernels() == before


def test_every_python_function():
    calls = [stock for stock, _ in OTHER_DRAWS]
    calls += [
        partial(getattr(nn.init, name), LARGE.clone())
        for name in tr.init.__all__
        if name != "sparse_"
    ]
    calls += [
        partial(nn.FractionalMaxPool2d(2, output_size=2), X),
        partial(torch.randn, 2000, dtype=torch.cfloat),
        partial(D.Beta(LARGE, LARGE).rsample),
        partial(torch.func.vmap(torch.rand_like, randomness="different"), LARGE),
    ]
    with tr.override():  # whose lasting changes to torch's Python must do nothing under enable
        pass
    tr.enable(drop_in=False), tr.disable()
    assert_stocks(enabled, [lambda call=call: call().clone() for call in calls])


def test_every_python_function_that_passes_a_generator_on():
    initialisers = [getattr(nn.init, name) for name in tr.init.__all__ if name != "sparse_"]
    calls = [
        *[lambda g, f=f: f(LARGE.clone(), generator=g) for f in initialisers],
        lambda g: [part.indices for part in random_split(range(1000), [800, 200], g)],
        lambda g: list(DataLoader(range(2000), 500, shuffle=True, generator=g)),
        lambda g: list(WeightedRandomSampler(LARGE.flatten(), 2000, generator=g)),
        lambda g: torch.poisson(LARGE, g),
        lambda g: torch.randn(2000, dtype=torch.cfloat, generator=g),
        lambda g: torch.func.vmap(lambda x: x + torch.rand(2000, generator=g), 0, 0, "different")(
            torch.ones(2, 1)
        ),
        torch.compile(lambda g: torch.randn(2000, generator=g).sin(), backend="aot_eager"),
    ]
    assert_named_calls_are_stocks(calls, "cpu", tr.override, lambda: tr.override(tr.Generator(0)))
    # This one shuffles with torch's default generator, whichever it is given.
    assert_named_calls_are_stocks(
        [lambda g: nn.init.sparse_(LARGE.clone(), 0.5, generator=g)], "cpu"
    )


class Splitting(nn.Module):
    def forward(self, generator):
        parts = random_split(range(1000), [800, 200], generator)
        return parts[1].indices, torch.rand(2, 2000, generator=generator), generator.get_state()


@pytest.mark.parametrize("around", [torch.enable_grad, enabled])
def test_a_named_generator_stays_stocks_in_a_patch_and_where_per_sample_allows_it(around):
    def run():
        return model(torch.Generator().manual_seed(42))

    model = Splitting()
    expected = run()
    with around():
        with tr.per_sample(tr.key(0), [1, 2]), tr.stock():
            torch.testing.assert_close(run(), expected, rtol=0, atol=0)
        tr.patch(model, tr.Generator(0))
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)


def test_a_dropout_that_draws_nothing_leaves_stocks_state():
    calls = [partial(torch.native_dropout, LARGE, 0.0, True), partial(F.dropout, LARGE[:0])]
    calls += [
        partial(f, X, p, True)
        for f in (F.dropout, F.dropout1d, F.alpha_dropout)
        for p in (0.0, 1.0)
    ]
    calls += [partial(F.scaled_dot_product_attention, X[:0], X[:0], X[:0], dropout_p=0.5)]
    assert_stocks(enabled, calls)


def split():
    return [part.indices for part in random_split(range(1000), [800, 200])]


def test_splits_and_orders():
    calls = [
        split,
        lambda: (nn.Linear(64, 64).weight, split()),
        lambda: torch.rand(5000) < 0.2,
        lambda: list(DataLoader(range(5000), 1000, shuffle=True)),
        lambda: torch.func.vmap(lambda _: torch.randperm(5000), randomness="different")(X),
        torch.compile(lambda: torch.randperm(5000), fullgraph=True),
    ]
    assert_stocks(enabled, calls)


class FourierFeatures(nn.Module):
    """It stores a seed in place of its frequencies."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            self.register_buffer("frequencies", torch.randn(32, 64), persistent=False)
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        return self.head((x @ self.frequencies).sin())


def test_a_model_that_fills_a_buffer_from_a_seed_loads_whole():
    saved = FourierFeatures()
    with enabled():
        loaded = FourierFeatures()
        loaded.load_state_dict(saved.state_dict())
        assert_same(loaded(LARGE), saved(LARGE))


BEFORE_A_DROPOUT = {
    "inductor's own": lambda x: torch.randn_like(x),
    "a permutation": lambda x: torch.randperm(x.numel()),
    "one of a value that is fused with the dropout's": lambda x: torch.poisson(x * 9),
}


@pytest.mark.compiles
@pytest.mark.parametrize("name", BEFORE_A_DROPOUT)
def test_a_compiled_draw_that_comes_before_a_dropout(name):
    def program(x):
        return draw(x), F.dropout(x) + x * 9

    draw = BEFORE_A_DROPOUT[name]
    expected = seeded(partial(torch.compile(draw, fullgraph=True), LARGE))
    with enabled():
        assert_same(seeded(partial(torch.compile(program, fullgraph=True), LARGE))[0], expected)


@pytest.mark.parametrize(
    "wrap",
    [
        partial,
        partial(torch.compile, fullgraph=True, backend="aot_eager"),
        partial(torch.func.vmap, randomness="different"),
    ],
)
def test_a_rate_of_zero_and_the_meta_device_move_nothing(wrap):
    layers = nn.Sequential(nn.Dropout(0.0), nn.Dropout1d(0.0), nn.AlphaDropout(0.0))

    def program(x):
        meta = F.dropout(torch.randn(99, 99, device="meta")).normal_()
        F.scaled_dot_product_attention(meta, meta, F.gumbel_softmax(meta), dropout_p=0.5)
        return layers(x)

    state, x = torch.get_rng_state(), LARGE.expand(2, -1, -1)
    with enabled():
        assert_same(wrap(program)(x), x)
        nn.Linear(99, 99, device="meta")
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True, "another library's"])
def test_a_checkpoint_repeats_both_kinds_of_draw(reentrant, compiled):
    def region(x):
        return F.dropout(x * torch.rand(32))[torch.randperm(32)] * x

    def function(x):
        if isinstance(reentrant, bool):
            return checkpoint(region, x, use_reentrant=reentrant)
        return Recompute.apply(region, x)

    is_traced = compiled and isinstance(reentrant, bool)
    wrap = partial(torch.compile, backend="aot_eager") if is_traced else partial
    with enabled():
        assert_alike(*[seeded(partial(with_gradient, wrap(f), LARGE)) for f in (function, region)])
