"""What tr.enable(drop_in=False) converts besides dropout, in eager code."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from frozen_cases import FIXTURES, digest
from helpers import (
    assert_alike,
    assert_moments,
    assert_same,
    both,
    each_conversion,
    everything,
    python,
    with_gradient,
)
from stock_programs import CALLS, X, assert_as_override, assert_served, assert_stocks, seeded
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torchrand as tr
from torchrand._convert.table import TABLE

pytestmark = pytest.mark.filterwarnings("error:torchrand")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, torch.profiler.profile])
def test_stock_calls_are_served(mode):
    assert_served(partial(both, everything, mode), CALLS)


def test_on_a_device(device):
    x = X.to(device)
    assert_as_override(
        everything, lambda: F.dropout(x) + torch.rand_like(x) + torch.randn(5, device=device)
    )


def test_the_values_are_those_of_plain_enable_in_0_3_0():
    """The fixture has a program's lines, and what they gave in that order under that release."""
    stored = json.loads((FIXTURES / "enabled-0.3.0.json").read_text())
    with everything():
        torch.manual_seed(0)
        assert {line: digest(eval(line)) for line in stored} == stored


def test_python_functions_are_reached_whenever_they_were_imported():
    program = """if True:
        import sys, torch, torchrand as tr
        from torch.nn.functional import gumbel_softmax
        tr.enable(drop_in=False)
        x, draws = torch.ones(99).bfloat16(), []
        for function in gumbel_softmax, tr.gumbel_softmax:
            torch.manual_seed(0)
            draws.append(function(x))
        assert torch.equal(*draws) and "torch._dynamo" not in sys.modules
        from torch.distributed.tensor import randn  # which is redirected as it is imported
        assert any(name.startswith("_torchrand") for name in randn.__code__.co_names)
    """
    result = python("-W", "error", "-c", program)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_table_has_every_operator_that_takes_a_generator():
    """Each is in the table, or is torch's own composite of some that are."""
    listed = {n for call in TABLE for n in call.operators()}
    missing = [
        str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::") and "Generator" in str(schema)
        for name in [f"{schema.name}.{schema.overload_name}".rstrip(".")]
        if torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        and name.removeprefix("aten::") not in listed
    ]
    assert missing == []


def test_a_named_generator_gives_the_key():
    def named():
        return torch.Generator().manual_seed(1)

    state = torch.get_rng_state()
    with everything():
        assert_same(torch.randn(5, generator=named()), tr.randn(5, generator=named()))
        assert_same(torch.poisson(X, named()), tr.poisson(X, generator=named()))
        assert_same(torch.randperm(9, generator=named()), tr.randperm(9, generator=named()))
    assert_same(torch.get_rng_state(), state)


def test_a_generator_that_is_seeded_inside_a_checkpoint():
    def region(x):
        return x * torch.rand(9, generator=torch.Generator().manual_seed(1))

    with everything():
        recomputed = partial(checkpoint, region, use_reentrant=False)
        assert_alike(with_gradient(recomputed, torch.ones(9)), with_gradient(region, torch.ones(9)))


def test_a_subclass_that_knows_only_atens_operators():
    with everything():
        pair = seeded(TwoTensor(X.clone(), X.clone()).normal_)
        assert_same(pair.a, seeded(partial(tr.randn_like, X)))
        assert isinstance(F.dropout(pair), TwoTensor)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_meta_tensor_moves_the_generator(mode):
    def program():
        with mode(), torch.device("meta"):
            F.dropout(nn.Linear(3, 3)(torch.randn(3)))
        return torch.rand(3)

    assert_as_override(everything, program)


def test_a_named_generator_is_converted_inside_an_override_too():
    with everything(), tr.override(g := tr.Generator(0)):
        assert_same(
            *[f(5, generator=torch.Generator().manual_seed(1)) for f in (torch.rand, tr.rand)]
        )
    assert g.get_offset() == 0


def test_a_draw_that_is_left_to_stock_is_stocks_and_is_warned_of():
    with pytest.warns(UserWarning, match="of multinomial") as caught:
        assert_stocks(everything, [partial(torch.multinomial, torch.tensor([1.0, 0, 1, 0]), 3)])
    assert [each.filename.endswith("stock_programs.py") for each in caught] == [True]


def complex_tensor():
    return torch.empty(300, 400, dtype=torch.cdouble)


COMPLEX_DRAWS = {
    "rand": lambda: torch.rand(300, 400, dtype=torch.cdouble),
    "randn": lambda: torch.randn(300, 400, dtype=complex),
    "rand_like": lambda: torch.rand_like(complex_tensor()),
    "randn_like": lambda: torch.randn_like(complex_tensor().T),
    "randn into out": lambda: torch.randn(300, 400, out=complex_tensor()),
    "uniform_": lambda: complex_tensor().uniform_(-1, 3),
    "normal_": lambda: complex_tensor().normal_(1, 2),
    "normal of numbers": lambda: torch.normal(1, 2, (300, 400), dtype=torch.cdouble),
    "normal of a mean": lambda: torch.normal(complex_tensor().fill_(1 - 2j), 3.0),
    "normal of tensors": lambda: torch.normal(complex_tensor().fill_(2j), torch.full((400,), 3.0)),
    "Linear": lambda: nn.Linear(400, 300, dtype=torch.cdouble).weight.detach(),
    "xavier_normal_": lambda: nn.init.xavier_normal_(complex_tensor()),
}


@each_conversion
@pytest.mark.parametrize("name", COMPLEX_DRAWS)
def test_a_complex_draw_is_served_with_stocks_law(converted, name):
    call = COMPLEX_DRAWS[name]
    stocks = torch.view_as_real(torch.stack([call() for _ in range(8)])).flatten(0, -2)
    with converted(), tr.record() as draws:
        ours = torch.view_as_real(call().resolve_conj()).flatten(0, -2)
    assert draws and all(draw.served for draw in draws)
    for part, theirs in zip(ours.T, stocks.T, strict=True):
        assert_moments(part, float(theirs.mean()), float(theirs.var()))
    assert_as_override(everything, lambda: torch.view_as_real(call().resolve_conj()))
