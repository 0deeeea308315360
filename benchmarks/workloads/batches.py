"""What `per_sample` adds to a large dropout. The peer is torchrand's own, outside the block."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchrand as tr
from workloads.rows import Row, both_ways


def on_cpu() -> Iterator[Row]:
    key, plain = tr.key(0), partial(tr.dropout, p=0.1)

    def of_samples(x: Tensor) -> Tensor:
        with tr.per_sample(key, torch.arange(len(x))):
            return plain(x)

    for shape in (32, 256, 768), (32, 12, 128, 128):
        x = torch.randn(shape)
        name = f"per_sample dropout {shape}, both ways"
        yield Row(name, both_ways(of_samples, x), both_ways(plain, x))
