"""A compiled backward has its forward's keys, or refuses. Threads never get the same ones."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_same, enabled, with_gradient
from table import each_source, source
from test_compile import fresh_compiler  # noqa: F401
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torchrand as tr

pytestmark = pytest.mark.compiles
X = torch.ones(2, 32)
quick = partial(torch.compile, backend="aot_eager")


def assert_one_mask(function):
    y, grad = with_gradient(function, X)
    assert (y == 0).any()
    assert_same(grad == 0, y == 0)


CONTROL_FLOW = {
    "cond": lambda f, x: torch.cond(x.sum() > 0, f, torch.sin, (x,)),
    "while_loop": lambda f, x: while_loop(
        lambda i, _: i < 1, lambda i, x: (i + 1, f(x)), (torch.tensor(0), x)
    )[1],
    "map": map_rows,
}
DROPOUTS = {
    "default": (contextlib.nullcontext, tr.dropout),
    "Generator": (partial(tr.override, tr.Generator(0)), tr.dropout),
    "enable": (enabled, F.dropout),
    "per_sample": (partial(tr.per_sample, KEY, [1, 2], shared=True), F.dropout),
}


@pytest.mark.parametrize("flow", CONTROL_FLOW.values(), ids=CONTROL_FLOW)
@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("wrap", [lambda f: f, quick], ids=["eager", "compiled"])
def test_control_flow_refuses_a_draw_that_its_backward_would_make_afresh(flow, name, wrap):
    context, drop = DROPOUTS[name]
    function = wrap(lambda x: flow(lambda x: drop(x) * 1, x))
    with context(), pytest.raises(Exception, match="would make a draw inside it afresh"):
        with_gradient(function, X)


@pytest.mark.parametrize("wrap", [lambda f: f, quick], ids=["eager", "compiled"])
def test_control_flow_takes_a_key_an_idle_dropout_and_a_draw_with_no_gradient(wrap):
    def keyed(x):
        key = tr.draw_key()
        return CONTROL_FLOW["cond"](lambda x: F.dropout(tr.dropout(x, key=key), 0.5, False), x)

    with enabled():
        assert_one_mask(wrap(keyed))
        assert (wrap(partial(CONTROL_FLOW["cond"], lambda x: F.dropout(x)))(X) == 0).any()


KEYED = {
    "dropout": lambda x, key: tr.dropout(x, key=key) * x,
    "derived": lambda x, key: tr.bernoulli(0.5, x.shape, key=tr.fold_in(key, 1)) * x,
}


@pytest.mark.parametrize("draw", KEYED.values(), ids=KEYED)
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("budget", [0, 1])
def test_a_key_that_is_changed_in_place_after_its_draw(draw, backend, budget):
    def step(x, key):
        y = checkpoint(draw, x, key, use_reentrant=False) if budget else draw(x, key)
        key.add_(8)
        return y

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_one_mask(partial(torch.compile(step, backend=backend), key=KEY.clone()))


def test_a_key_is_copied_only_if_backward_draws_from_it_again():
    compiled = torch.compile(partial(KEYED["dropout"], key=KEY))
    assert not any("_snapshot" in code for code in run_and_get_code(with_gradient, compiled, X)[1])


@each_source
def test_a_draw_without_grad_under_a_memory_budget_of_zero(kind):
    def step(x):
        with torch.no_grad():
            mask = tr.bernoulli(0.5, x.shape, **given)
        return mask * x

    given = source(kind)
    with torch._functorch.config.patch(activation_memory_budget=0):
        assert_one_mask(torch.compile(step, fullgraph=True))


def test_threads_that_share_a_generator_never_share_positions():
    g = tr.Generator(0)
    draw = torch.compile(lambda: torch.cat([tr.bits(8, generator=g), tr.bits(8, generator=g)]))
    drawn = [draw()]
    with ThreadPoolExecutor(4) as pool:
        drawn += pool.map(lambda _: draw(), range(899))
    assert_same(torch.cat(drawn).sort().values, tr.bits(14400, key=tr.key(0)).sort().values)
