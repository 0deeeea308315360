"""The operators in torch.ops.torchrand."""

import pytest
import torch
from distribution_table import FILLS
from helpers import KEY, assert_same
from table import PERTURBATIONS, each, each_params
from torch.library import opcheck

import torchrand as tr

ops = torch.ops.torchrand


@each(FILLS)
def test_fills(draw, device):
    new, twin, params = getattr(ops, draw.name), getattr(ops, draw.name + "_"), draw.params[0]
    expected = draw((3, 4), key=KEY)
    tensors = [torch.full((4,), p, dtype=expected.dtype, device=device) for p in params]
    tensors = [t.requires_grad_(t.is_floating_point()) for t in tensors]
    out = torch.zeros(4, 3, dtype=expected.dtype, device=device).T
    assert_same(new(KEY, (3, 4), *params, device=device), expected)
    assert_same(new.tensor(KEY, (3, 4), *tensors), expected)
    twin(out, KEY, *params)
    assert_same(out, expected)

    opcheck(new.default, (KEY, (3, 4), *params), {"device": torch.device(device)})
    opcheck(new.tensor, (tr.split(KEY, 3), (3, 4), *tensors))
    opcheck(twin.default, (out, KEY, *params, (5, 9), (1, 2)))
    opcheck(twin.tensor, (out, KEY, *tensors))


@each(PERTURBATIONS)
def test_perturbations(draw, device):
    x = torch.randn(4, 3, device=device).T
    others = [(x * x).requires_grad_()][: draw.inputs - 1]
    numbers = [*draw.numbers, *[value for name, value in draw.options if name != "training"]]
    new = getattr(ops, draw.name)
    assert_same(new(x, *others, KEY, *numbers), draw.on(x, key=KEY))
    opcheck(new.default, (x.clone().requires_grad_(), *others, KEY, *numbers))
    opcheck(new.default, (x, *others, KEY, *numbers), {"mask_shape": (3, 1)})
    opcheck(getattr(ops, draw.name + "_").default, (x, *others, KEY, *numbers))
    opcheck(
        getattr(ops, draw.name + "_out").default, (torch.zeros_like(x), x, *others, KEY, *numbers)
    )


@pytest.mark.parametrize("name", ["dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout"])
def test_structured_dropouts(name):
    x = torch.randn(3, 4, 5, requires_grad=True)
    assert_same(getattr(ops, name)(x, KEY, 0.3), getattr(tr, name)(x, 0.3, True, key=KEY))
    opcheck(getattr(ops, name).default, (x, KEY, 0.3))


@pytest.mark.parametrize("name", ["bits", "rand", "randn"])
def test_fills_without_parameters(name):
    assert_same(getattr(ops, name)(KEY, (5,)), getattr(tr, name)(5, key=KEY))
    opcheck(getattr(ops, name).default, (KEY, (5,)))


@each_params(FILLS, "bad")
def test_operators_refuse_bad_parameters(draw, params):
    out = torch.zeros(5, dtype=draw.dtypes[0])
    with pytest.raises((ValueError, RuntimeError)):
        getattr(ops, draw.name + "_")(out, KEY, *params)
    assert not out.any()


X = torch.ones(3, 4)
BAD_CALLS = [
    lambda: ops.normal(torch.zeros(2), (3,), 0, 1),
    lambda: ops.normal(torch.zeros(3, dtype=torch.int64), (3,), 0, 1),
    lambda: ops.normal(tr.split(KEY, 2), (3,), 0, 1),
    lambda: ops.normal(KEY, (-1,), 0, 1),
    lambda: ops.normal(KEY, (3,), 0, 1, torch.int32),
    lambda: ops.normal(KEY, (3,), 0, 1, window_shape=(4,)),
    lambda: ops.normal(KEY, (3,), 0, 1, window_shape=(4,), window_start=(-1,)),
    lambda: ops.normal(KEY, (1, 1), 0, 1, window_shape=(2**40, 2**40), window_start=(0, 0)),
    lambda: ops.normal.tensor(KEY, (3,), X, X),
    lambda: ops.normal_(torch.ones(1).expand(5), KEY, 0, 1),
    lambda: ops.dropout(X, KEY, 1.5),
    lambda: ops.dropout(X.long(), KEY, 0.5),
    lambda: ops.dropout(X.to_sparse(), KEY, 0.5),
    lambda: ops.dropout(X, KEY, 0.5, (2, 4)),
    lambda: ops.dropout(X, KEY.to("meta"), 0.5).sum().item(),
    lambda: ops.dropout_out(torch.ones(2), X, KEY, 0.5),
    lambda: ops.dropout_out(torch.ones(0), X, KEY, 0.5),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_operators_check_for_themselves(call):
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        call()
