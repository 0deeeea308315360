"""Noise on a whole model, and bfloat16 steps and averages. torchao joins in if installed."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness.timing import Job
from torch import Tensor

import torchrand as tr
from workloads.rows import Row


def _stock_noise(weights: list[Tensor], terms: int) -> None:
    for _ in range(terms):
        for weight in weights:
            weight.add_(torch.randn_like(weight), alpha=1e-3)


def _step(make: Callable[[list[Tensor]], torch.optim.Optimizer], like: list[Tensor]) -> Job:
    weights = [tr.randn_like(x, dtype=torch.bfloat16).requires_grad_() for x in like]
    for weight in weights:
        weight.grad = tr.randn_like(weight)
    step = make(weights).step
    step()  # torchao compiles its first
    return step


class Lion(torch.optim.Optimizer):
    """Chen et al., "Symbolic discovery of optimization algorithms", 2023, with no weight decay."""

    def __init__(self, params: list[Tensor], lr: float = 1e-4) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for param in group["params"]:
                if param not in self.state:
                    self.state[param] = {"mean": torch.zeros_like(param)}
                mean = self.state[param]["mean"]
                param.add_(mean.mul(0.9).add_(param.grad, alpha=0.1).sign_(), alpha=-group["lr"])
                mean.lerp_(param.grad, 0.01)


class _WithCopy(torch.optim.Optimizer):
    """The usual way: step a float32 copy of the weights, and round it back."""

    def __init__(self, make: Callable[[list[Tensor]], Any], weights: list[Tensor]) -> None:
        super().__init__(weights, {})
        self.pairs = [(weight, weight.detach().float()) for weight in weights]
        for _, copy in self.pairs:
            copy.grad = torch.empty_like(copy)
        self.inner = make([copy for _, copy in self.pairs])

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        pairs: Any = self.pairs
        for weight, copy in pairs:
            copy.grad.copy_(weight.grad)
        self.inner.step()
        for weight, copy in pairs:
            weight.copy_(copy)


def _rounded(make: Callable[[list[Tensor]], Any], weights: list[Tensor]) -> Any:
    return tr.optim.stochastic(make(weights))


def rows(n: int, device: str = "cpu") -> Iterator[Row]:
    large, many = [torch.zeros(n, device=device)], list(torch.zeros(500, 768, device=device))
    one, small = f"2^{n.bit_length() - 1}", "500 tensors of 768"
    for name, weights, terms in (
        (f"noise on {one} float32 weights", large, 1),
        (f"noise on {one} weights, the sum for 32 keys", large, 32),
        (f"noise on {small}", many, 1),
    ):
        ours = partial(tr.add_noise_, weights, 1e-3, key=tr.split(tr.key(0), terms))
        yield Row(name, ours, partial(_stock_noise, weights, terms))
    fused = partial(torch.optim.AdamW, fused=True)
    for name, weights in (f"{one} bfloat16 weights", large), (small, many):
        jobs = _step(tr.optim.AdamW, weights), _step(fused, weights)
        yield Row(f"AdamW on {name}, against fused", *jobs)
    sgd = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    makers: dict[str, Any] = {"SGD with momentum": sgd, "Lion": Lion}
    for name, make in makers.items():
        jobs = _step(partial(_rounded, make), large), _step(partial(_WithCopy, make), large)
        yield Row(f"stochastic {name} on {one} weights, against a float32 copy", *jobs)
    wide = [[tr.randn_like(x) for x in large] for _ in range(2)]
    ema = tr.optim.EMA([x.bfloat16() for x in wide[0]], 0.999)
    ema.params[0].add_(0.1)
    lerp = partial(torch._foreach_lerp_, wide[0], wide[1], 0.001)
    yield Row(f"EMA of {one} bfloat16 weights, against float32's", ema.update, lerp)
    if importlib.util.find_spec("torchao"):
        peer = partial(importlib.import_module("torchao.optim")._AdamW, bf16_stochastic_round=True)
        jobs = _step(tr.optim.AdamW, large), _step(peer, large)
        yield Row(f"AdamW on {one} bfloat16 weights, against torchao", *jobs)
