"""The cheapest kernels against the memory's own speed, and against cuRAND."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import partial

import torch

import torchrand as tr
from workloads.rows import Row


def memory(n: int, device: str) -> Iterator[Row]:
    out = torch.empty(n, device=device)
    fill = partial(out.fill_, 1.0)
    yield Row("uniform / fill_", partial(tr.uniform_, out), fill)
    yield Row("Bernoulli / fill_", partial(tr.bernoulli_, out, 0.3), fill)
    yield Row("normal / fill_", partial(tr.normal_, out), fill)
    for dtype in (torch.float32, torch.bfloat16):
        leaf = torch.randn(n, device=device, dtype=dtype, requires_grad=True)
        grad = leaf.detach()
        copy = partial(torch.empty_like(grad).copy_, grad)
        yield Row(f"{dtype} dropout / copy_", partial(tr.dropout, leaf, 0.1), copy)
        y = tr.dropout(leaf, 0.1, key=tr.key(0))
        backward = partial(torch.autograd.grad, y, leaf, grad, retain_graph=True)
        yield Row(f"{dtype} backward / copy_", backward, copy)


def curand(n: int) -> Iterator[Row]:
    """cuRAND's Philox, through CuPy."""
    library = importlib.import_module("cupy").cuda.curand
    state = library.createGenerator(library.CURAND_RNG_PSEUDO_PHILOX4_32_10)
    out = torch.empty(n, device="cuda")
    uniform = partial(library.generateUniform, state, out.data_ptr(), n)
    yield Row("uniform / cuRAND", partial(tr.uniform_, out), uniform)
    normal = partial(library.generateNormal, state, out.data_ptr(), n, 0, 1)
    yield Row("normal / cuRAND", partial(tr.normal_, out), normal)
