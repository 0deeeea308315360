"""An elementwise draw on a jagged tensor is the draw on its values."""

import pytest
import torch
from distribution_table import FILLS
from helpers import KEY, assert_same
from table import PERTURBATIONS, each

import torchrand as tr

OFFSETS = torch.tensor([0, 2, 2, 7])


def jagged(values, offsets=OFFSETS, **options):
    return torch.nested.nested_tensor_from_jagged(values, offsets, **options)


def values(dtype=torch.float32):
    return tr.uniform(0.25, 0.75, (7, 3, 4), dtype=dtype, key=tr.key(0))


def assert_jagged(actual, expected, like):
    assert actual.layout is torch.jagged and actual.shape == like.shape
    assert_same(actual.values(), expected)


@each(PERTURBATIONS)
@pytest.mark.parametrize("transposed", [False, True])
def test_perturbations_and_their_gradients(draw, transposed):
    leaf = values().requires_grad_()
    x = jagged(leaf).transpose(1, 2) if transposed else jagged(leaf)
    actual, expected = draw.on(x, key=KEY), draw.on(x.values(), key=KEY)
    assert_jagged(actual, expected, x)
    assert_same(*(torch.autograd.grad(y.sum(), leaf)[0] for y in (actual.values(), expected)))


@each([each for each in PERTURBATIONS if each.writes])
@pytest.mark.parametrize("recorded", [False, True])
def test_in_place_and_out(draw, recorded):
    leaf = values().requires_grad_(recorded)
    x, out, expected = jagged(leaf) * 1, jagged(torch.empty_like(leaf)), draw.on(leaf, key=KEY)
    assert draw.on(x.detach(), out=out, key=KEY) is out
    assert draw.on(x, inplace=True, key=KEY) is x
    assert_jagged(out, expected, x)
    assert_jagged(x, expected, x)
    if recorded:
        assert_same(*(torch.autograd.grad(y.sum(), leaf)[0] for y in (x.values(), expected)))


@each(FILLS)
def test_fills_in_place_and_from_a_parameter(draw):
    first, *rest = draw.params[0]
    x, expected = jagged(values().to(draw.dtypes[0])), draw((7, 3, 4), key=KEY)
    assert draw.over(x, key=KEY) is x
    assert_jagged(x, expected, x)
    param, size = jagged(torch.full_like(expected, first)), [x.shape] * (draw.name == "randint")
    assert_jagged(draw.function(param, *rest, *size, key=KEY), expected, x)


def test_the_other_elementwise_functions():
    dense, row = values(), torch.arange(4.0)
    for function in [
        tr.rand_like,
        lambda x, **s: tr.randn_like(x, dtype=torch.float64, requires_grad=True, **s),
        lambda x, **s: tr.randint_like(x, 9, **s),
        lambda x, **s: tr.stochastic_round(x, torch.bfloat16, **s),
        lambda x, **s: tr.stochastic_add_(x.bfloat16(), x, alpha=0.01, **s),
        lambda x, **s: tr.stochastic_add_(x.bfloat16(), 0.001, **s),
        lambda x, **s: tr.gaussian_noise(x, x, **s),
        lambda x, **s: tr.gaussian_noise(x, row, **s),
        lambda x, **s: tr.dropout_add(x, row.expand(*[1] * (x.dim() - 1), 4), **s),
        lambda x, **s: tr.normal(x, row, out=x.clone(), **s),
        lambda x, **s: tr.init.uniform_(x.clone(), **s),
    ]:
        assert_jagged(function(x := jagged(dense), key=KEY), function(dense, key=KEY), x)


def test_a_layer_advances_for_the_values_and_keeps_what_attention_needs():
    x, generator = jagged(values(), min_seqlen=0, max_seqlen=5), tr.Generator(1)
    y = tr.nn.Dropout(generator=generator)(x)
    assert_jagged(y, tr.dropout(values(), key=tr.key(1)), x)
    assert (x + y).shape == x.shape and y._maybe_max_seqlen == 5
    assert tr.nn.Dropout(0.0, generator=generator)(x) is x and tr.nn.Dropout().eval()(x) is x
    assert generator.get_offset() == 2 * 88


def test_compiled():
    x = jagged(values())
    compiled = torch.compile(lambda x: tr.dropout(x, key=KEY), backend="aot_eager", fullgraph=True)
    assert_same(compiled(x).values(), tr.dropout(values(), key=KEY))


def test_what_has_no_meaning_on_the_values_is_refused():
    x, generator = jagged(values()), tr.Generator(0)
    view = (jagged(values().requires_grad_()) * 1).transpose(1, 2)
    other = jagged(values(), torch.tensor([0, 1, 2, 7]))
    for error, match, call in [
        (ValueError, "same offsets", lambda **s: tr.merge(x, other, **s)),
        (ValueError, "batch and ragged", lambda **s: tr.merge(x, torch.ones(3, 1, 1, 1), **s)),
        (ValueError, "batch and ragged", lambda **s: tr.merge(x, values(), **s)),
        (TypeError, "jagged too", lambda **s: tr.dropout(x, out=values(), **s)),
        (TypeError, "jagged too", lambda **s: tr.normal_(values(), x, **s)),
        (ValueError, "size", lambda **s: tr.normal(x, size=3, **s)),
        (RuntimeError, "view", lambda **s: tr.dropout(view, inplace=True, **s)),
        (TypeError, "nested", lambda **s: tr.drop_path(x, **s)),
        (TypeError, "nested", lambda **s: tr.shuffle(x, **s)),
        (TypeError, "nested", lambda **s: tr.categorical(x, **s)),
    ]:
        with pytest.raises(error, match=match):
            call(generator=generator)
    assert generator.get_offset() == 0
