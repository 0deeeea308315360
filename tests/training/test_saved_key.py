"""Backward has the key that forward had, whatever happens to tensors in between."""

import contextlib
from functools import partial

import pytest
import torch
from helpers import KEY, assert_same
from table import each_source, source
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import torchrand as tr

# At x = 1, the gradient of the sum of each is its result.
LINEAR = {
    "dropout": tr.dropout,
    "in place": lambda x, **s: tr.dropout(x * 1, inplace=True, **s),
    "drop_path": tr.drop_path,
    "gaussian_dropout": tr.gaussian_dropout,
    "merge": lambda x, **s: tr.merge(x, torch.zeros(()), **s),
    "normal": lambda x, **s: tr.normal(0, x, **s),
}
each_linear = pytest.mark.parametrize("function", LINEAR.values(), ids=LINEAR)


def through_operator(function):
    def run(*args):
        with torch.profiler.profile():
            return function(*args)

    return run


WAYS = {
    "direct": lambda function: function,
    "operator": through_operator,
    "compiled": partial(torch.compile, fullgraph=True),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def as_bfloat16():
    return saved_tensors_hooks(lambda t: (t.dtype, t.bfloat16()), lambda s: s[1].to(s[0]))


def ones():
    return torch.ones(1000, requires_grad=True)


def all_linear(xs, **given):
    return [function(x, **given) for function, x in zip(LINEAR.values(), xs, strict=True)]


def assert_gradients_are_results(xs, ys):
    sum(y.sum() for y in ys).backward()
    for x, y in zip(xs, ys, strict=True):
        assert_same(x.grad + 0, y + 0)


@each_way
@each_source
def test_hooks_that_round_what_they_store(way, kind):
    xs, given = [ones() for _ in LINEAR], source(kind)
    given = {"key": tr.split(KEY, 1000)} if kind == "key" else given
    with as_bfloat16():
        ys = way(lambda xs: all_linear(xs, **given))(xs)
    assert_gradients_are_results(xs, ys)


@pytest.mark.parametrize(
    "function",
    [
        tr.shuffle,
        partial(tr.choice, num_samples=2),
        partial(tr.random_crop, size=300),
        partial(tr.choice, num_samples=500),
        lambda x, key: tr.random_crop(x.view(2, 500), 300, key=tr.split(key)),
    ],
)
@pytest.mark.parametrize("wrap", [WAYS["direct"], WAYS["compiled"]], ids=["eager", "compiled"])
def test_hooks_do_not_round_indices_either(function, wrap):
    def gradient(function, context):
        x = torch.arange(1000.0, requires_grad=True)
        with context:
            y = function(x, key=KEY)
        return torch.autograd.grad(y, x, y.detach())[0]

    assert_same(
        gradient(wrap(function), as_bfloat16()), gradient(function, contextlib.nullcontext())
    )


@each_way
@pytest.mark.parametrize("batch", [(), (1000,)])
@pytest.mark.parametrize("context", [contextlib.nullcontext, save_on_cpu])
def test_the_key_may_change_after_the_draw(way, batch, context):
    def step(xs, key):
        ys = [*all_linear(xs[:-1], key=key.clone()), torch.ops.torchrand.dropout(xs[-1], key, 0.5)]
        key[..., 1] += 1000
        return ys

    xs, key = [ones() for _ in range(len(LINEAR) + 1)], tr.key(torch.full(batch, 5))
    with context():
        ys = way(step)(xs, key)
    key += 1
    assert_gradients_are_results(xs, ys)


def test_a_batch_of_keys_too_large_to_copy_is_right_or_refused():
    x, keys = torch.ones(70_000, requires_grad=True), tr.split(KEY, 70_000)
    with as_bfloat16():
        y, later = tr.dropout(x, key=keys), tr.dropout(x, key=keys)
    assert_gradients_are_results([x], [y])
    keys += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        later.sum().backward()


@each_linear
def test_a_key_or_parameter_made_under_inference_mode(function):
    with torch.inference_mode():
        keys, mean = [tr.key(1), tr.split(KEY, 1000)], torch.zeros(1000)
    for key in keys:
        assert_gradients_are_results([x := ones()], [function(x, key=key)])
    assert_gradients_are_results([x := ones()], [tr.normal(mean, x)])


def test_a_generators_state_that_compiled_code_keeps_is_not_advanced():
    generator, x = tr.Generator(1), ones()
    tr.rand(5, generator=generator)
    with torch._functorch.config.patch(activation_memory_budget=0):
        y = torch.compile(lambda x: tr.dropout(x, key=generator.get_state()), fullgraph=True)(x)
        tr.rand(5, generator=generator)
        assert_gradients_are_results([x], [y])
