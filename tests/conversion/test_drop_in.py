"""tr.enable(drop_in=True): what stays stock's, and what is served."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_alike, assert_same, drop_in, enabled, saved_bytes, with_gradient
from stock_programs import CALLS, Recompute, X, assert_stocks, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler, random_split

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand")
LARGE = tr.uniform(0.1, 0.9, (32, 32), key=tr.key(0))


def overloads_with_a_generator():
    """Every one that this torch has, so that the test owes nothing to our table."""
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments]
        is_aten = schema.name.startswith("aten::") and "generator" in names
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if is_aten and "names" not in names and torch._C._dispatch_has_kernel(name):
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            yield getattr(packet, schema.overload_name or "default")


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
        elif argument.name in numbers:
            found[argument.name] = numbers[argument.name]
    special = {"count": LARGE.to(device).mul(90).round(), "high": torch.tensor(9)}
    return {n: special.get(n, x) if isinstance(x, torch.Tensor) else x for n, x in found.items()}


def default_generator(device):
    torch.empty(0, device=device)
    return torch.default_generator if device == "cpu" else torch.cuda.default_generators[0]


def assert_named_calls_are_stocks(calls, device):
    """The results, the named generator's state and the default one's."""

    def run(generator):
        for call in calls:
            torch.manual_seed(1)
            try:
                yield call(generator.manual_seed(2)), generator.get_state(), torch.get_rng_state()
            except RuntimeError as error:
                yield torch.tensor(list(str(error).encode()[:40]))

    for generator in (torch.Generator(device), default_generator(device)):
        expected = list(run(generator))
        assert sum(isinstance(each, tuple) for each in expected) > 0.9 * len(calls)
        for context in (torch.enable_grad, torch.inference_mode, tr.record):
            with drop_in(), context():
                torch.testing.assert_close(list(run(generator)), expected, rtol=0, atol=0)


def test_every_operator_that_names_a_generator_gives_stocks_bits_and_state(device):
    calls = [
        lambda generator, op=op: op(**arguments_of(op, device), generator=generator)
        for op in overloads_with_a_generator()
    ]
    assert len(calls) > 50
    assert_named_calls_are_stocks(calls, device)


def test_so_does_every_python_function_that_passes_one_on():
    initialisers = [partial(nn.init.sparse_, sparsity=0.5)]
    initialisers += [getattr(nn.init, name) for name in tr.init.__all__ if name != "sparse_"]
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
    assert_named_calls_are_stocks(calls, "cpu")


@pytest.mark.parametrize("block", [tr.override, partial(tr.per_sample, tr.key(0), [1, 2])])
def test_a_named_generator_stays_stocks_inside_other_blocks(block):
    def run():
        g = torch.Generator().manual_seed(1)
        return torch.randperm(9, generator=g), torch.rand(2, 2000, generator=g), g.get_state()

    expected = run()
    warnings.filterwarnings("ignore", "torchrand.per_sample.* names a generator")
    with drop_in(), block():
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)


def test_a_rate_of_zero_or_one_leaves_stocks_state():
    calls = [partial(torch.native_dropout, LARGE, 0.0, True), partial(F.dropout, LARGE, 1.0)]
    assert_stocks(drop_in, calls)


def test_splits_and_orders_are_stocks():
    calls = [
        partial(torch.randperm, 5000),
        lambda: torch.randperm(5000, out=torch.empty(0, dtype=torch.int32)),
        lambda: [part.indices for part in random_split(range(5000), [0.8, 0.2])],
        lambda: list(DataLoader(range(5000), 1000, shuffle=True)),
        lambda: torch.func.vmap(lambda _: torch.randperm(5000), randomness="different")(X),
        torch.compile(lambda: torch.randperm(5000), fullgraph=True),
    ]
    assert_stocks(drop_in, calls)


def test_small_draws_are_stocks():
    attend = partial(F.scaled_dot_product_attention, X, X, X, dropout_p=0.5)
    others = (
        attend,
        lambda: nn.LSTM(5, 5, 2, dropout=0.5)(X),
        lambda: torch.native_dropout(X, 0.5, True),
    )
    assert_stocks(drop_in, [*others, *[stock for stock, _ in CALLS]])


def attention(n):
    return F.scaled_dot_product_attention(*[torch.ones(n, 1, 1)] * 3, dropout_p=0.5)


OF_A_SIZE = [
    torch.rand,
    lambda n: torch.randint(99, (n,)),
    lambda n: torch.empty(n).cauchy_(),
    lambda n: F.dropout(torch.ones(n)),
    lambda n: F.dropout1d(torch.ones(1, n, 1)),
    lambda n: F.gumbel_softmax(torch.ones(n)),
    lambda n: nn.init.kaiming_uniform_(torch.ones(1, n)),
    lambda n: torch.normal(torch.ones(n // 32 + n % 2 * 2, 1), torch.ones(32 - n % 2)),
    lambda n: torch.multinomial(torch.ones(n), 9),
    lambda n: torch.multinomial(torch.ones(9), n, True),
    lambda n: torch.distributions.Dirichlet(torch.ones(n)).rsample(),
    attention,
]


def test_from_1024_elements_on_a_draw_is_as_under_plain_enable():
    assert_stocks(drop_in, [partial(call, 1023) for call in OF_A_SIZE])
    calls = [partial(seeded, partial(call, 1024)) for call in OF_A_SIZE]
    with enabled():
        expected = [call() for call in calls]
    with drop_in():
        torch.testing.assert_close([call() for call in calls], expected, rtol=0, atol=0)
        assert saved_bytes(partial(F.dropout, LARGE.clone().requires_grad_())) == 0


def test_a_small_draw_is_served_when_it_is_compiled_or_mapped():
    compiled = torch.compile(lambda x: F.dropout(x), fullgraph=True, backend="aot_eager")
    mapped, ours = (torch.func.vmap(f, randomness="different") for f in (F.dropout, tr.dropout))
    with drop_in():
        assert_same(seeded(partial(compiled, X)), seeded(partial(tr.dropout, X)))
        assert_same(seeded(partial(mapped, X)), seeded(partial(ours, X)))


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
    with drop_in():
        assert_same(wrap(program)(x), x)
        nn.Linear(99, 99, device="meta")
    assert_same(torch.get_rng_state(), state)


def is_drop_in(*_):
    small, large = (
        torch.equal(seeded(partial(torch.rand, n)), seeded(partial(tr.rand, n))) for n in (9, 2000)
    )
    return large and not small


class Asking(Dataset):
    __getitem__ = is_drop_in

    def __len__(self):
        return 1


def test_it_holds_in_threads_and_workers_until_it_is_changed():
    with ThreadPoolExecutor(1) as pool, drop_in():
        assert pool.submit(is_drop_in).result()
        for start in ("fork", "spawn"):
            assert all(DataLoader(Asking(), num_workers=1, multiprocessing_context=start))
        tr.enable()
        assert not is_drop_in()
        with pytest.raises(TypeError, match="drop_in"):
            tr.enable(drop_in="yes")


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
    with drop_in():
        assert_alike(*[seeded(partial(with_gradient, wrap(f), LARGE)) for f in (function, region)])
