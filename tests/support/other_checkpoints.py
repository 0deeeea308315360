"""Checkpoints that are not torch's. Each is called as checkpoint(function, x)."""

from functools import partial

import torch
import torch.utils.checkpoint
from torch.autograd.graph import saved_tensors_hooks


class Restoring(torch.autograd.Function):
    """It uses the generator's own methods, and keeps the state as a list."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.state = function, torch.default_generator.get_state().tolist()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(), torch.enable_grad():
            torch.default_generator.set_state(torch.tensor(ctx.state, dtype=torch.uint8))
            y = ctx.function(x)
        y.backward(grad)
        return None, x.grad


class Forgetful(Restoring):
    """It recomputes, and restores nothing."""

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(x), x, grad)


class Reversible(torch.autograd.Function):
    """Applies a function three times, and recomputes the last of them first."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.steps = function, []
        for _ in range(3):
            ctx.steps.append((x, torch.get_rng_state()))
            x = function(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        for x, state in reversed(ctx.steps):
            x = x.detach().requires_grad_()
            with torch.random.fork_rng(), torch.enable_grad():
                torch.set_rng_state(state)
                y = ctx.function(x)
            y.backward(grad)
            grad = x.grad
        return None, grad


def with_hooks(function, x):
    state, again, saved = torch.get_rng_state(), [], []

    def unpack(i):
        if not again:
            with torch.random.fork_rng(), torch.enable_grad():
                torch.set_rng_state(state)
                with saved_tensors_hooks(lambda t: again.append(t.detach()), lambda _: None):
                    function(x)
        return again[i]

    with saved_tensors_hooks(lambda _: saved.append(None) or len(saved) - 1, unpack):
        return function(x)


SMALL = {
    "plain": partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "reentrant": partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "function": lambda function, x: Restoring.apply(function, x),
    "hooks": with_hooks,
}
