"""tr.stock, and the other calls that are left to stock."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    KEY,
    ROOT,
    assert_alike,
    assert_same,
    both,
    each_conversion,
    each_dropout_conversion,
    enabled,
    everything,
    with_gradient,
)
from stock_programs import CALLS, SEQUENCES, Noisy, X, assert_stocks, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchrand as tr
from torchrand._convert import compiled_stock, kernels
from torchrand._convert.opaque_calls import HIDDEN
from torchrand._convert.table import SERVED
from torchrand._torch import dispatcher

pytestmark = pytest.mark.filterwarnings("error:torchrand")
CONVERSIONS = {
    "none": contextlib.nullcontext,
    "enable": enabled,
    "everything": everything,
    "override": lambda: tr.override(tr.Generator(1)),
    "per_sample": lambda: tr.per_sample(KEY, [1, 2, 3]),
}
each_way = pytest.mark.parametrize("converted", CONVERSIONS.values(), ids=CONVERSIONS)


def in_stock(function):
    def run(*args):
        with tr.stock():
            return function(*args)

    return run


@each_way
def test_stock_calls_are_stocks(converted):
    model, lstm = Noisy(), nn.LSTM(5, 5, 2, dropout=0.5)
    calls = [stock for stock, _ in CALLS]
    calls += [partial(model, SEQUENCES), partial(lstm, X), partial(torch.randn, 2000)]
    calls += [partial(torch.ops.aten.rand, [3]), partial(torch.randn, 3, dtype=torch.cfloat)]
    assert_stocks(partial(both, converted, tr.stock), calls)


def test_it_outranks_an_override_or_patch_further_in():
    model = Noisy()
    expected = seeded(partial(model, SEQUENCES))
    tr.patch(model, g := tr.Generator(1))
    with enabled(), tr.stock(), tr.override():
        assert_same(seeded(partial(model, SEQUENCES)), expected)
    assert g.get_offset() == 0


def test_it_ends_with_its_block_and_spares_other_threads_and_our_own_calls():
    ours, draw = seeded(partial(tr.dropout, X)), partial(seeded, partial(F.dropout, X))
    with enabled(), ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError), tr.stock():
            assert_same(pool.submit(draw).result(), ours)
            assert_same(seeded(partial(tr.dropout, X)), ours)
            torch.rand(-1)
        assert_same(draw(), ours)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript():
    scripted = torch.jit.script(nn.Dropout())
    assert_stocks(partial(both, enabled, tr.stock), [partial(scripted, X)])


def noisy(x):
    return F.dropout1d(F.dropout(x)) * x * torch.rand(5) * torch.poisson(x.detach() + 5)


def mixed(x):
    return F.dropout(in_stock(noisy)(F.dropout(x))) * x


@each_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(converted, reentrant):
    def run(function, around_backward=contextlib.nullcontext):
        torch.manual_seed(1)
        x = X.clone().requires_grad_()
        with converted():
            y = function(in_stock(noisy)(x))
            with around_backward():
                y.sum().backward()
        return y, x.grad, torch.get_rng_state()

    recomputed = partial(partial, tr.checkpoint, use_reentrant=reentrant)
    torch.testing.assert_close(run(in_stock(recomputed(noisy))), run(in_stock(noisy)))
    for around_backward in (contextlib.nullcontext, tr.stock):
        torch.testing.assert_close(run(recomputed(mixed), around_backward), run(mixed))


def test_inside_per_sample_it_uses_the_outer_generator_and_leaves_the_count_alone():
    expected = seeded(lambda: [torch.rand(7), tr.rand(7), torch.randperm(7), torch.rand(7)])
    with tr.per_sample(KEY, [1, 2]):
        own = [torch.rand(2), torch.rand(2)]
    torch.manual_seed(5)
    with tr.per_sample(KEY, [1, 2]):
        assert_same(torch.rand(2), own[0])
        drawn = in_stock(lambda: [torch.rand(7), tr.rand(7)])()
        assert_same(torch.rand(2), own[1])
        drawn.append(in_stock(torch.randperm)(7))
    torch.testing.assert_close([*drawn, torch.rand(7)], expected, rtol=0, atol=0)
    with tr.stock(), tr.per_sample(KEY, [1, 2]):
        assert_same(torch.rand(2), own[0])
    torch.manual_seed(5)
    with tr.per_sample(KEY, [1]), tr.per_sample(KEY, [2]), tr.stock():
        assert_same(torch.rand(7), expected[0])


def test_a_checkpoint_in_a_per_sample_block_that_has_ended():
    def run(function):
        def step(x):
            with tr.per_sample(KEY, [1, 2, 3]):
                return function(x)

        return seeded(partial(with_gradient, step, X))

    compiled = torch.compile(mixed, backend="aot_eager")
    for function in (partial(checkpoint, mixed, use_reentrant=False), compiled):
        torch.testing.assert_close(run(function), run(mixed))


@pytest.mark.compiles
@each_dropout_conversion
@pytest.mark.parametrize("backend", ["inductor", "eager", "aot_eager"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_compiled_code_is_stocks_compiled_code(converted, backend, is_inside):
    def function(x):
        return checkpoint(noisy, x, use_reentrant=False)

    def run(function):
        return seeded(partial(with_gradient, function, X))

    torch.compiler.reset()
    compile = partial(torch.compile, fullgraph=True, backend=backend)
    expected = run(compile(function))
    with converted():
        assert not torch.equal(run(compile(function))[0], expected[0])
        wrapped = compile(in_stock(function)) if is_inside else in_stock(compile(function))
        assert_alike(run(wrapped), expected)


def test_a_node_names_its_call_for_the_compilers_caches():
    functions = [*SERVED, *HIDDEN]
    names = {compiled_stock._name_of(function) for function in functions}
    assert len(names) == len(set(functions)) and "torch.nn.functional.dropout" in names


def test_one_graph_can_hold_both_kinds():
    with enabled():
        compiled = torch.compile(mixed, fullgraph=True, backend="aot_eager")
        runs = [seeded(partial(with_gradient, f, X)) for f in (compiled, mixed)]
        torch.testing.assert_close(*runs)
        later = torch.compile(lambda x: F.dropout(x), backend="aot_eager")
        assert_alike(*[seeded(partial(with_gradient, f, X)) for f in (later, tr.dropout)])
        with torch.device("meta"):
            assert torch.compile(in_stock(lambda: torch.rand(3)), backend="eager")().is_meta


@pytest.fixture(scope="module")
def secure_generator(tmp_path_factory):
    from torch.utils.cpp_extension import load

    source, folder = ROOT / "tests/native/custom_generator.cpp", tmp_path_factory.mktemp("custom")
    load("custom_generator", [str(source)], build_directory=str(folder), is_python_module=False)
    return torch.ops.custom_generator.make()


@pytest.mark.slow
@each_way
def test_a_generator_with_kernels_of_its_own_is_left_to_them(secure_generator, converted):
    allowing = tr.stock if converted is CONVERSIONS["per_sample"] else contextlib.nullcontext
    with converted(), allowing():
        noise = torch.normal(0.0, 1.0, (3, 2000), generator=secure_generator)
        weight = nn.init.normal_(torch.empty(3, 2000), generator=secure_generator)
    assert (noise == 42).all() and (weight == 42).all()


def test_the_places_of_the_hidden_rates_are_right():
    for name, place in dispatcher.HIDDEN_CALLS.items():
        arguments = getattr(torch.ops.aten, name).default._schema.arguments
        assert arguments[place].name in ("dropout_p", "dropout", "p")


def test_where_everything_is_converted_a_gpus_hidden_draw_is_warned_of():
    kernel = kernels.unserved("_fused_dropout", lambda _, x, p: (x, x))
    kernel(None, X, 0.0), in_stock(kernel)(None, X, 0.5)
    with pytest.warns(UserWarning, match="_fused_dropout .* inside its kernel"):
        kernel(None, X, 0.5)
    for name in dispatcher.HIDDEN_KERNELS if torch.version.cuda else ():
        with everything():
            assert "registration.py" in torch._C._dispatch_dump(f"aten::{name}")


def test_under_override_a_fused_attention_is_warned_of():
    """A CausalBias and a jagged tensor call such operators themselves."""
    q, flash = (
        torch.empty(1, 2, 8, 8, device="meta"),
        torch.ops.aten._scaled_dot_product_flash_attention,
    )
    with tr.override():
        flash(q, q, q)
        for call in (partial(flash, q, q, q, 0.5), partial(flash.default, q, q, q, dropout_p=0.5)):
            tr._arguments.warning.warned.clear()
            with pytest.warns(UserWarning, match="flash_attention .* inside its kernel"):
                call()


@each_conversion
def test_jagged_attention_is_served_or_warned_of(converted):
    x = torch.nested.nested_tensor([SEQUENCES, SEQUENCES[:2]], layout=torch.jagged).transpose(1, 2)

    def run():
        return seeded(lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).values())

    stock = run()
    with converted(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_stocks = torch.equal(run(), stock)
    assert is_stocks == any("torchrand leaves" in str(each.message) for each in caught)
