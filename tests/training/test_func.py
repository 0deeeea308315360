"""torch.func: derivatives, and vmap in each of its randomness modes."""

from functools import partial

import pytest
import torch
from helpers import KEY, assert_same
from table import EVERYTHING, each_function, each_source, positive, source
from torch import func

import torchrand as tr
from torchrand._kernels.native import entry

SMOOTH = [
    "dropout",
    "dropout-inplace",
    "dropout_add",
    "gaussian_dropout",
    "exponential-tensor",
    "trunc_normal-tensor",
    "shuffle",
]


@each_function
@each_source
def test_grad_jvp_and_jacrev_agree_with_autograd(function, kind):
    x, v = positive(), torch.arange(24.0).view(4, 6) % 3

    def fresh():
        return partial(function, **source(kind))

    expected = torch.autograd.functional.jacobian(fresh(), x).flatten(-2)
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))
    x = x.detach()
    close(func.jacrev(fresh())(x).flatten(-2), expected)
    close(func.jvp(fresh(), (x,), (v,))[1], expected @ v.flatten())
    close(func.grad(lambda x: fresh()(x).sum())(x).flatten(), expected.flatten(0, -2).sum(0))


@pytest.mark.parametrize("name", SMOOTH)
@each_source
def test_second_derivatives(name, kind):
    x = positive().detach().double()

    def fresh():
        given = source(kind)
        return lambda x: EVERYTHING[name](x, **given).pow(3).sum()

    expected = torch.autograd.functional.hessian(fresh(), x)
    forward = partial(func.jacfwd, randomness="same")
    for outer, inner in [(forward, func.jacrev), (forward, forward), (func.jacrev, forward)]:
        torch.testing.assert_close(outer(inner(fresh()))(x), expected)
    if kind == "key":
        torch.testing.assert_close(func.hessian(fresh())(x), expected)


@each_function
def test_vmap_over_inputs_and_keys_is_one_kernel_call(function, monkeypatch):
    xs, keys, calls = positive(4, 3, 6).detach(), tr.split(KEY, 3), []

    def each(x, key):
        return function(x, key=key)

    def loop(xs, keys):
        return torch.stack([each(x, key) for x, key in zip(xs.unbind(1), keys, strict=True)])

    assert_same(func.vmap(each, (1, None))(xs, KEY), loop(xs, [KEY] * 3))
    nested = func.vmap(func.vmap(each, (1, 1)), (None, 0))
    if function not in (EVERYTHING.get(name) for name in IN_PLACE):
        assert_same(func.vmap(each, (None, 0))(xs[:, 0], keys), loop(xs[:, [0, 0, 0]], keys))
        assert_same(nested(xs, torch.stack([keys.T, keys.T]))[1], loop(xs, keys))

    for name in ("run_kernel", "run_kernel_unchecked", "attend"):
        real = getattr(entry, name)
        monkeypatch.setattr(entry, name, lambda *args, real=real: calls.append(args) or real(*args))
    with torch.profiler.profile():  # so that it goes through the operators too
        each(xs[:, 0], KEY)
    alone = len(calls)
    actual = func.vmap(each, (1, 0))(xs, keys)
    assert len(calls) == 2 * alone > 0
    assert_same(actual, loop(xs, keys))


# They write into a tensor made from x, which must then be batched.
IN_PLACE = [
    name for name in EVERYTHING if name.endswith(("_", "-inplace", "-out")) or name == "init"
]


@each_function
@pytest.mark.parametrize("kind", ["default", "generator"])
def test_randomness_modes(function, kind):
    xs = positive().detach().expand(5, 4, 6)

    def run(mode):
        return func.vmap(partial(function, **source(kind)), randomness=mode)(xs)

    with pytest.raises(RuntimeError, match="randomness"):
        run("error")
    assert_same(run("same"), function(xs[0], **source(kind)).expand_as(run("same")))
    actual, given = run("different"), source(kind)
    assert_same(actual, torch.stack([function(x, **given) for x in xs]))


def test_a_generator_advances_as_in_nested_loops():
    g, twin = tr.Generator(1), tr.Generator(1)
    inner = func.vmap(lambda x: tr.dropout(x, generator=g), randomness="different")
    actual = func.vmap(inner, randomness="different")(torch.ones(2, 3, 20))
    assert_same(
        actual.flatten(0, 1),
        torch.stack([tr.dropout(torch.ones(20), generator=twin) for _ in range(6)]),
    )
    assert_same(g.get_state(), twin.get_state())


def test_writing_different_values_into_one_tensor_is_refused():
    x = torch.ones(5)
    with pytest.raises(RuntimeError, match="not batched"):
        func.vmap(lambda key: tr.normal_(x, key=key))(tr.split(KEY))


def test_keys_are_derived_under_vmap():
    keys = tr.split(KEY, 3)
    assert_same(func.vmap(lambda key: tr.split(key, 4))(keys), tr.split(keys, 4).transpose(0, 1))
    assert_same(
        func.vmap(partial(tr.fold_in, KEY))(torch.arange(3)), tr.fold_in(KEY, torch.arange(3))
    )
    assert_same(func.vmap(tr.key)(torch.arange(3)), tr.key([0, 1, 2]))


@pytest.mark.parametrize("kind", ["default", "generator"])
@pytest.mark.parametrize("compiled", [False, True])
def test_per_sample_gradients(kind, compiled):
    weight, xs = positive(6, 6).detach(), positive(5, 6).detach()

    def loss(given):
        return lambda weight, x: tr.dropout(x @ weight, **given).square().sum()

    torch.compiler.reset()
    per_sample = func.vmap(func.grad(loss(source(kind))), (None, 0), randomness="different")
    per_sample = torch.compile(per_sample, fullgraph=True) if compiled else per_sample
    actual = torch.cat([per_sample(weight, xs), per_sample(weight, xs)])
    one = func.grad(loss(source(kind)))
    torch.testing.assert_close(actual, torch.stack([one(weight, x) for x in [*xs, *xs]]))


@each_function
def test_vmap_over_an_empty_batch(function):
    empty, mapped = torch.ones(0, 4, 6), partial(torch.func.vmap, randomness="different")
    assert mapped(function)(empty).shape == (0, *function(torch.ones(4, 6)).shape)
    assert mapped(torch.func.grad(lambda x: function(x).sum()))(empty).shape == empty.shape
