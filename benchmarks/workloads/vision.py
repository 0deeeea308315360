"""Dropout, both ways, in the layouts and dtypes that vision models use, beside stock's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchrand as tr
from workloads.rows import Row, both_ways


def _stock_drop_path(x: Tensor) -> Tensor:
    """As timm and torchvision have it."""
    return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.9).div_(0.9)


def on_cpu(n: int) -> Iterator[Row]:
    images = torch.randn(max(n // 2**16, 1), 64, 32, 32)
    layouts = {"": images, " channels_last": images.to(memory_format=torch.channels_last)}
    shared: dict[str, tuple[Callable[[Tensor], Tensor], ...]] = {
        "dropout2d": (partial(tr.dropout2d, p=0.1), partial(F.dropout2d, p=0.1)),
        "drop_path": (partial(tr.drop_path, p=0.1), _stock_drop_path),
    }
    for name, layout, dtype in itertools.product(shared, layouts, ("float32", "bfloat16")):
        x = layouts[layout].to(getattr(torch, dtype))
        ours, stock = (both_ways(function, x) for function in shared[name])
        yield Row(f"{name} {dtype}{layout}, both ways", ours, stock)
    square = images.view(-1, 2048).T
    for layout, x in ("channels_last", layouts[" channels_last"]), ("transposed", square):
        ours, stock = (both_ways(partial(each.dropout, p=0.1), x) for each in (tr, F))
        yield Row(f"dropout {layout}, both ways", ours, stock)
