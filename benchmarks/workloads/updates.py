"""Noise on a whole model, and a step of AdamW in bfloat16. torchao joins in if it is installed."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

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


def rows(n: int, device: str = "cpu", share: float = 1) -> Iterator[Row]:
    """The targets are multiplied by `share`."""
    large, many = [torch.zeros(n, device=device)], list(torch.zeros(500, 768, device=device))
    one, small = f"2^{n.bit_length() - 1}", "500 tensors of 768"
    for name, target, weights, terms in (
        (f"noise on {one} float32 weights", 5, large, 1),
        (f"noise on {one} weights, the sum for 32 keys", 6.5, large, 32),
        (f"noise on {small}", 3, many, 1),
    ):
        ours = partial(tr.add_noise_, weights, 1e-3, key=tr.split(tr.key(0), terms))
        yield Row(name, target * share, ours, partial(_stock_noise, weights, terms))
    fused = partial(torch.optim.AdamW, fused=True)
    for name, weights in (f"{one} bfloat16 weights", large), (small, many):
        jobs = _step(tr.optim.AdamW, weights), _step(fused, weights)
        yield Row(f"AdamW on {name}, against fused", 0.8 * share, *jobs)
    if importlib.util.find_spec("torchao"):
        peer = partial(importlib.import_module("torchao.optim")._AdamW, bf16_stochastic_round=True)
        jobs = _step(tr.optim.AdamW, large), _step(peer, large)
        yield Row(f"AdamW on {one} bfloat16 weights, against torchao", 6 * share, *jobs)
