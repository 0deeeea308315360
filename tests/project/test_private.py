"""Each private name of torch that torchrand/_torch uses still means what it did.

Names that are not here fail loudly in the tests of their features.
"""

import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchrand as tr
from torchrand._kernels.native import entry
from torchrand._torch import checkpoints, compiler, private


def test_no_other_module_uses_one():
    for path in Path(tr.__file__).parent.rglob("*.py"):
        if path.parent.name != "_torch":
            assert not re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*", path.read_text()), path.name


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


WATCHING = torch.profiler.profile, torch.autograd.forward_ad.dual_level, Watching, tr.override


def inside_vmap(question):
    answers = []
    torch.func.vmap(lambda x: answers.append(question(x)) or x)(torch.ones(2))
    return answers[0]


@pytest.mark.parametrize(
    ("question", "context"),
    [
        *[(entry.is_watched, context) for context in WATCHING],
        (private.in_forward_mode, torch.autograd.forward_ad.dual_level),
        (private.dispatch_modes, Watching),
        (lambda: private.saved_tensor_hooks(True), torch.autograd.graph.save_on_cpu),
        (lambda: private.is_special(torch.ones(1)), Watching),
        (private.function_modes, tr.override),
        (
            lambda: compiler.memory_budget() < 1,
            lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
        ),
    ],
)
def test_a_state_is_seen(question, context):
    assert not question()
    with context():
        assert question()


def test_transforms_and_tracing_are_seen():
    assert inside_vmap(lambda _: private.transforming()) and not private.transforming()
    assert inside_vmap(private.is_special)
    seen = []
    if hasattr(torch.jit, "trace"):  # the newest torch has none
        torch.jit.trace(lambda x: seen.append(private.jit_tracing()) or x + 1, torch.ones(1))
        assert seen[0]
    assert not private.jit_tracing()
    torch.func.grad(lambda x: seen.append(private.unwrapped(x * 3)) or x)(torch.ones(()))
    assert not private.is_special(seen[-1]) and seen[-1] == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_seen(reentrant):
    seen, x = [], torch.ones(1, requires_grad=True)
    checkpoint(
        lambda x: seen.append(checkpoints.recomputing()) or x.sin(), x, use_reentrant=reentrant
    ).backward()
    assert seen == [False, True]


def test_a_function_runs_at_trace_time_only():
    calls = []

    @private.at_trace_time
    def once():
        calls.append(1)
        return 2

    compiled = torch.compile(lambda x: x * once(), fullgraph=True, backend="eager")
    assert compiled(torch.ones(())) == compiled(torch.ones(())) == 2 and calls == [1]


def test_modes_and_autograd_can_be_stepped_below():
    x = torch.ones(3, requires_grad=True)
    with private.below_autograd():
        assert not x.sin().requires_grad
    with Watching(), private.no_dispatch_modes():
        assert not private.dispatch_modes()
    assert private.base_of(x[1:]) is x
    assert not private.safe_softmax(torch.full((2,), -torch.inf), 0).any()
    with pytest.raises(RuntimeError, match="untrue"):
        private.assert_async(torch.tensor(False), "untrue")
