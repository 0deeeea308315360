"""The default key of a draw on a GPU, with no GPU. test_entry_for_gpu.py has the entry's side.

Fake tensors show what is asked of which device. For values, the CPU is taken for a GPU.
"""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, enabled, everything, with_gradient
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchrand as tr
from torchrand._kernels import cuda
from torchrand._sources import tracing

pytestmark = pytest.mark.filterwarnings("error:torchrand")
X, GPU = torch.ones(2000), torch.device("cuda", 1)


class Listing(TorchDispatchMode):
    """The operators that draw from torch's generators, each with its result's device."""

    def __init__(self):
        super().__init__()
        self.draws = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.draws.append((func, result.device))
        return result


@pytest.mark.parametrize(
    ("converted", "call"),
    [
        (contextlib.nullcontext, tr.nn.Dropout()),
        (contextlib.nullcontext, tr.randn_like),
        (contextlib.nullcontext, lambda x: tr.randperm(9, device=x.device)),
        (enabled, tr.nn.Dropout()),
        (enabled, F.dropout),
        (everything, F.dropout),
        (tr.override, torch.randn_like),
    ],
)
def test_the_key_is_one_draw_of_stocks_on_the_tensors_gpu(converted, call, monkeypatch):
    monkeypatch.setattr(cuda, "problem", None)
    monkeypatch.setattr(cuda, "gpu_problems", dict)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with converted(), FakeTensorMode():
        x = torch.empty(9, device=GPU)
        with Listing() as listing:
            call(x)
    assert listing.draws == [(torch.ops.aten.randint.low_generator, GPU)]


def test_each_of_a_graphs_keys_has_its_own_draw():
    """A GPU gives one draw of two rows other values than two draws of one."""
    with Listing() as listing:
        keys = tracing._draw_gpu_keys(torch.empty(3, 0), torch.device("cpu"))
    assert len(listing.draws) == 3
    torch.manual_seed(0)
    assert_same(keys, torch.stack([tr.draw_key() for _ in range(3)]))


@pytest.mark.parametrize(("randomness", "rows"), [("different", [0, 1]), ("same", [0, 0])])
def test_vmap(as_for_a_gpu, randomness, rows):
    keys, mapped = torch.stack([tr.draw_key(), tr.draw_key()]), X.expand(2, -1)
    torch.manual_seed(0)
    with enabled():
        drawn = torch.func.vmap(F.dropout, randomness=randomness)(mapped)
    assert_same(drawn, tr.dropout(mapped, key=keys[rows]))


def layers(x, region=lambda function, x: function(x)):
    return F.dropout(region(lambda x: F.dropout(x) * tr.dropout(x), F.dropout(x)))


@pytest.mark.parametrize("budget", [1, 0.01, 0])
def test_compiled_code_equals_eager_and_backward_takes_no_key(as_for_a_gpu, budget, monkeypatch):
    def steps(function):
        torch.manual_seed(1)
        return [with_gradient(function, X) for _ in range(2)], torch.get_rng_state()

    recomputing = partial(layers, region=partial(checkpoint, use_reentrant=False))
    with enabled(), torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(recomputing, fullgraph=True)
        torch.testing.assert_close(steps(compiled), steps(layers))
        y = compiled(X.clone().requires_grad_())
        with torch.profiler.profile() as profile:
            y.sum().backward()
    names = {event.name for event in profile.events()}
    assert "torchrand::_packed_mask" in names and "aten::random_" not in names
