"""Activation checkpointing gives the plain run's values and gradients, or names the cure."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import assert_alike, both, enabled, python, with_gradient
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


def region(kind, options, ours=False):
    """A Generator needs torchrand's checkpoint. The other sources need nothing."""
    chosen = tr.checkpoint if ours or kind == "generator" else checkpoint
    return lambda function: lambda x: chosen(function, x, **options)


@each_source
@each_mode
@pytest.mark.parametrize("ours", [False, True])
def test_eager(kind, options, ours):
    assert_as_eager(
        network if "context_fn" in options else everything, kind, region(kind, options, ours)
    )


@each_source
@each_mode
def test_inside_compiled_code(kind, options):
    # The modes differ only in what the partitioner saves, which does not need inductor's code.
    backend = "inductor" if options is MODES["plain"] else "aot_eager_decomp_partition"

    def wrap(function):
        twice = region(kind, options)(function)
        return torch.compile(lambda x: twice(twice(x)), fullgraph=True, backend=backend)

    expected = two_steps(network, kind, lambda function: lambda x: function(function(x)))
    for pair in zip(two_steps(network, kind, wrap), expected, strict=True):
        assert_alike(*pair)


@each_source
@pytest.mark.parametrize("reentrant", [False, True])
def test_around_compiled_code(kind, reentrant):
    around = region(kind, {"use_reentrant": reentrant})
    assert_as_eager(network, kind, lambda f: around(torch.compile(f, fullgraph=True)))


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_with_several_generators(outer, inner):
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

    actual, expected = run(tr.checkpoint), run(lambda function, x, use_reentrant: function(x))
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
        lambda f: lambda x: tr.checkpoint(f, x).sin(),
        partial(torch.compile, backend="aot_eager"),
    ],
    ids=["eager", "nested", "compiled"],
)
def test_torchs_checkpoint_refuses_a_generator(options, inside):
    with pytest.raises(RuntimeError, match=r"Use torchrand\.checkpoint"):
        two_steps(network, "generator", lambda f: lambda x: checkpoint(inside(f), x, **options))


def test_torchs_compiled_checkpoint_refuses_a_generator():
    def wrap(f):
        return lambda x: checkpoint(f, x, use_reentrant=False)

    with pytest.raises(Exception, match=r"[Ss]ide effect|Mutating"):
        two_steps(network, "generator", lambda f: torch.compile(wrap(f), fullgraph=True))
    with pytest.raises(RuntimeError, match=r"Use torchrand\.checkpoint"):
        two_steps(network, "generator", lambda f: torch.compile(wrap(f), backend="aot_eager"))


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
        assert uses_one_mask(partial(tr.checkpoint, function))
        with pytest.raises(RuntimeError, match=r"Use torchrand\.checkpoint"):
            uses_one_mask(
                partial(checkpoint, lambda x, f=function: f(x).sin(), use_reentrant=False)
            )
    assert uses_one_mask(partial(tr.checkpoint, after_an_inner_backward))
    assert uses_one_mask(quick(lambda x: tr.checkpoint(with_a_graph_break, x)))
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


def test_another_thread_may_not_draw_meanwhile():
    g = tr.Generator(1)

    def interrupted(x):
        x = tr.dropout(x, generator=g)
        with ThreadPoolExecutor() as pool:
            pool.submit(g.reserve, 8).result()
        return tr.dropout(x, generator=g)

    with pytest.raises(RuntimeError, match="another thread"):
        uses_one_mask(partial(tr.checkpoint, interrupted))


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


def test_under_override_torchs_checkpoint_refuses_such_a_call():
    def region(x):
        return x * x * torch.rand(9, generator=g)

    g = torch.Generator()
    with tr.override(), pytest.raises(RuntimeError, match=r"Use torchrand\.checkpoint"):
        with_gradient(partial(checkpoint, region, use_reentrant=False), torch.ones(9))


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


def test_a_forward_from_before_the_first_enable_is_refused():
    program = """if True:
        import torch, torchrand as tr
        from torch.utils.checkpoint import checkpoint
        x = torch.ones(9, requires_grad=True)
        y = checkpoint(lambda x: x * torch.nn.functional.dropout(x), x, use_reentrant=False)
        tr.enable()
        y.sum().backward()
    """
    result = python("-c", program)
    assert result.returncode and "a forward that ran before torchrand.enable" in result.stderr
