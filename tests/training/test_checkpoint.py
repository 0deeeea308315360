"""Activation checkpointing gives the plain run's values and gradients, or names the cure."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import assert_alike, both, each_conversion, enabled, python, with_gradient
from table import each_source, positive, source
from test_compile import assert_as_eager, everything, fresh_compiler, network, two_steps  # noqa: F401
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import torchrand as tr


def save_products(context, operator, *args, **kwargs):
    saved = operator in (torch.ops.aten.mul.Tensor, torch.ops.torchrand.uniform.default)
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = partial(create_selective_checkpoint_contexts, save_products)
MODES = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}
each_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


def region(options, ours=False):
    chosen = tr.checkpoint if ours else checkpoint
    return lambda function: lambda x: chosen(function, x, **options)


@each_source
@each_mode
@pytest.mark.parametrize("ours", [False, True])
def test_eager(kind, options, ours):
    assert_as_eager(network if "context_fn" in options else everything, kind, region(options, ours))


@each_source
@each_mode
def test_inside_compiled_code(kind, options):
    # The modes differ only in what the partitioner saves, which does not need inductor's code.
    backend = "inductor" if options is MODES["plain"] else "aot_eager_decomp_partition"

    def wrap(function):
        twice = region(options)(function)
        return torch.compile(lambda x: twice(twice(x)), fullgraph=True, backend=backend)

    expected = two_steps(network, kind, lambda function: lambda x: function(function(x)))
    for pair in zip(two_steps(network, kind, wrap), expected, strict=True):
        assert_alike(*pair)


@each_source
@pytest.mark.parametrize("reentrant", [False, True])
def test_around_compiled_code(kind, reentrant):
    around = region({"use_reentrant": reentrant})
    assert_as_eager(network, kind, lambda f: around(torch.compile(f, fullgraph=True)))


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("chosen", [checkpoint, tr.checkpoint])
def test_nested_with_several_generators(outer, inner, chosen):
    def run(wrap):
        g, h = tr.Generator(1), tr.Generator(2)

        def body(x):
            x = network(x, generator=g.fold_in(1)) * tr.rand_like(x, key=h.get_state())
            return wrap(partial(network, generator=g), network(x, generator=h), use_reentrant=inner)

        def model(x):
            return network(
                wrap(body, wrap(body, x, use_reentrant=outer), use_reentrant=outer), generator=g
            )

        return with_gradient(model, positive()), g.get_offset(), h.get_offset()

    actual, expected = run(chosen), run(lambda function, x, use_reentrant: function(x))
    assert_alike(actual[0], expected[0])
    assert actual[1:] == expected[1:]


def test_backward_twice():
    x = positive()
    y = tr.checkpoint(network, x, **source("generator")).sum()
    assert torch.equal(*(torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)))


@each_mode
@pytest.mark.parametrize(
    "inside",
    [
        lambda f: f,
        lambda f: lambda x: tr.checkpoint(f, x) * 1,
        partial(torch.compile, backend="aot_eager"),
    ],
    ids=["eager", "nested", "compiled"],
)
def test_torchs_checkpoint_replays_a_generator(options, inside):
    assert_as_eager(network, "generator", lambda f: region(options)(inside(f)))


@each_source
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_need_not_preserve_torchs_generator(kind, reentrant):
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    first, _ = two_steps(network, kind, region(options, ours=True))
    assert_alike(first, two_steps(network, kind)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_generator_that_the_region_seeds_or_makes(reentrant):
    def body(x):
        before = g.get_state()
        x = network(x, generator=g.manual_seed(5)) * network(x, generator=tr.Generator(6))
        return network(x, generator=g.set_state(before))

    def run(function):
        g.manual_seed(1)
        return with_gradient(lambda x: network(function(x), generator=g), positive()), repr(g)

    g = tr.Generator()
    torch.testing.assert_close(
        run(partial(checkpoint, body, use_reentrant=reentrant))[0], run(body)[0]
    )
    assert run(partial(checkpoint, body, use_reentrant=reentrant))[1] == run(body)[1]


def test_a_table_that_only_the_first_pass_draws():
    table = []

    def body(x):
        if not table:
            with torch.random.fork_rng():
                table.append(tr.rand(5))
        return tr.dropout(x) * x

    assert uses_one_mask(partial(tr.checkpoint, body))


def test_a_function_that_draws_more_in_backward_is_refused():
    g, passes = tr.Generator(0), itertools.count(1)

    def body(x):
        return sum(tr.dropout(x, generator=g) for _ in range(next(passes)))

    with pytest.raises(RuntimeError, match="draws more in backward"):
        uses_one_mask(partial(checkpoint, body, use_reentrant=True))


def test_a_generator_may_draw_in_a_gradient_hook():
    x, g = positive(), tr.Generator(0)
    x.register_hook(lambda grad: tr.gaussian_noise(grad, 0.1, generator=g))
    checkpoint(torch.sin, x, use_reentrant=False).sum().backward()
    assert g.get_offset() == 24


def uses_one_mask(function):
    y, grad = with_gradient(function, torch.ones(2, 32))
    return torch.equal(y == 0, grad == 0)


def test_torch_generators_vmap_inner_backward_and_graph_breaks():
    g, stock = tr.Generator(1), torch.Generator()
    drop = partial(tr.dropout, generator=g)

    def after_an_inner_backward(x):
        return drop(torch.autograd.grad((x * x).sum(), x, create_graph=True)[0])

    def with_a_graph_break(x):
        x = drop(x)
        torch._dynamo.graph_break()
        return drop(x)

    quick = partial(torch.compile, backend="aot_eager")
    mapped = quick(torch.func.vmap(drop, randomness="different"))
    for function in (partial(tr.dropout, generator=stock), mapped):
        assert uses_one_mask(
            partial(checkpoint, lambda x, f=function: f(x).sin(), use_reentrant=False)
        )
    assert uses_one_mask(partial(tr.checkpoint, after_an_inner_backward))
    assert uses_one_mask(quick(lambda x: tr.checkpoint(with_a_graph_break, x)))


@each_mode
@pytest.mark.parametrize("kind", ["default", "generator"])
@pytest.mark.parametrize("inside", [lambda f: f, partial(torch.compile, backend="aot_eager")])
def test_another_thread_may_draw_meanwhile(options, kind, inside):
    given, theirs = source(kind), []
    drop = inside(lambda x: tr.dropout(x, **given) if given else torch.nn.functional.dropout(x))

    def interrupted(x):
        for _ in range(3):
            with ThreadPoolExecutor() as pool:
                count = 1 + 2 * torch.is_grad_enabled() + len(theirs) % 2
                theirs.extend(pool.map(lambda _: int(tr.bits((), **given)), range(count)))
            x = drop(x)
        return x.sin()

    with enabled():
        assert uses_one_mask(region(options)(interrupted))
    assert not given or len(set(theirs)) == len(theirs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "converted",
    [
        enabled,
        partial(enabled, drop_in=False),
        tr.override,
        partial(both, enabled, tr.override),
        partial(both, partial(enabled, drop_in=False), tr.stock),
    ],
)
def test_a_torch_generator_that_a_stock_call_names_is_replayed(converted, reentrant):
    def region(x):
        return x * x * torch.rand(9, generator=g) * torch.poisson(torch.full((9,), 50.0), g)

    def steps(function):
        g.manual_seed(1)
        with converted():
            return [with_gradient(function, torch.ones(9)) for _ in range(2)], g.get_state()

    g = torch.Generator()
    recomputing = partial(tr.checkpoint, region, use_reentrant=reentrant)
    torch.testing.assert_close(steps(recomputing), steps(region))
    assert "listening_kernels" not in tr.info()["patches"]


@each_conversion
def test_where_every_draw_is_converted_torchs_checkpoint_replays_such_a_call(converted):
    def region(x):
        return x * x * torch.rand(9, generator=g)

    g = torch.Generator()
    with converted():
        y, grad = with_gradient(partial(checkpoint, region, use_reentrant=False), torch.ones(9))
    torch.testing.assert_close(grad, 2 * y * torch.linspace(1, 2, 9))


SWITCHES = {
    "stock": tr.disable,
    "enable": tr.enable,
    "everything": partial(tr.enable, drop_in=False),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("before", "after"), [*itertools.permutations(SWITCHES, 2)])
def test_enable_may_be_switched_between_forward_and_backward(before, after, reentrant):
    def region(x):
        named = torch.rand(2000, generator=torch.Generator().manual_seed(1))
        return torch.nn.functional.dropout(x) * x * torch.rand(()) * named

    x = torch.ones(2000, requires_grad=True)
    with enabled():
        SWITCHES[before]()
        y = checkpoint(region, x, use_reentrant=reentrant)
        SWITCHES[after]()
        y.sum().backward()
        assert tr.is_enabled() == (after != "stock")
    torch.testing.assert_close(x.grad, 2 * y)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "reentrant", "function", "hooks"])
@pytest.mark.parametrize(
    ("draw", "between", "words"),
    [
        ("torch.nn.functional.dropout(x)", "tr.enable()", "before torchrand.enable"),
        ("tr.dropout(x, generator=g)", "", "before the program's first use of a generator"),
    ],
)
def test_a_forward_from_before_torchrand_followed_any_is_refused(kind, draw, between, words):
    program = f"""if True:
        import sys; sys.path.append("tests/support")
        import torch, torchrand as tr
        from other_checkpoints import SMALL
        x, g = torch.ones(9, requires_grad=True), torch.Generator()
        y = SMALL[{kind!r}](lambda x: x * {draw}, x)
        {between}
        y.sum().backward()
    """
    result = python("-c", program)
    assert result.returncode and words in result.stderr, result.stderr
