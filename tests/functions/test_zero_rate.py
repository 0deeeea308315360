"""With p=0 a dropout returns its input untouched, as in stock, and its source still advances."""

from functools import partial

import pytest
import torch
from helpers import assert_same
from table import each_source, source
from torch import func

import torchrand as tr

NAMES = "dropout alpha_dropout feature_alpha_dropout dropout1d dropout2d dropout3d drop_path"
NAMES += " gaussian_dropout"
each_name = pytest.mark.parametrize("name", NAMES.split())


def following(given):
    """What shows how far a source has moved."""
    return tr.draw_key(given.get("generator"))


@each_name
@each_source
@pytest.mark.parametrize("watched", [False, True])
def test_the_input_is_returned_and_the_source_moves_as_far(name, kind, watched):
    x, function = torch.ones(3, 4, 5, requires_grad=True), getattr(tr, name)
    function(x, 0.5, True, **(given := source(kind)))
    expected, given = following(given), source(kind)
    with torch.profiler.profile() if watched else torch.enable_grad():
        assert function(x, 0, True, **given) is x
    assert_same(following(given), expected)
    assert x._version == 0 and x.is_leaf


def test_in_place_after_a_layer_that_needs_its_result():
    x = torch.ones(8, requires_grad=True)
    torch.nn.Sequential(torch.nn.ReLU(), tr.nn.Dropout(0.0, inplace=True))(x).sum().backward()
    assert (x.grad == 1).all() and tr.dropout(x, 0.0, inplace=True) is x


def test_out_and_a_residual_still_get_their_values():
    x = tr.randn(9)
    assert_same(tr.dropout(x, 0.0, out=torch.empty(9)), x)
    assert_same(tr.dropout_add(x, x, 0.0), x + x)


@pytest.mark.parametrize("kind", ["default", "generator", "torch"])
@pytest.mark.parametrize("compiled", [False, True])
def test_where_vmap_forbids_randomness(kind, compiled):
    def fresh():
        return {"generator": torch.Generator().manual_seed(1)} if kind == "torch" else source(kind)

    def cubes(x):
        return tr.dropout_add(tr.dropout(x, 0.0, **given), x * 0, 0.0, **given).pow(3).sum()

    x, given = torch.ones(3), fresh()
    cubes(x)
    after = following(given)
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True)
    for transform, input, expected in [
        (func.hessian, x, 6 * torch.eye(3)),
        (func.vmap, torch.ones(2, 3), torch.full((2,), 3.0)),
    ]:
        torch.compiler.reset()
        given, function = fresh(), transform(cubes)
        assert_same((wrap(function) if compiled and kind != "torch" else function)(input), expected)
        assert_same(following(given), after)


@each_source
@pytest.mark.parametrize(
    "wrap", [partial(func.vmap, randomness="different"), partial(torch.compile, fullgraph=True)]
)
def test_later_masks_do_not_depend_on_an_earlier_rate(kind, wrap):
    def second_mask(p):
        torch.compiler.reset()
        given = source(kind)
        return wrap(lambda x: (tr.dropout(x, p, **given), tr.dropout(x, **given)))(
            torch.ones(3, 50)
        )

    assert_same(second_mask(0.0)[1], second_mask(0.5)[1])
