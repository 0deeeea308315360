"""Work so small that its time is the host's, against stock: `make bench-host`.

A GPU runs small kernels faster than Python can launch them. So this is the part of a GPU's speed
that can be measured without one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness.conversions import best_in_turns
from harness.results import Table
from harness.timing import best_times
from torch import Tensor
from workloads.programs import training_step

import torchrand as tr

BATCH, LINKS = 8, 20
Step = Callable[..., object]  # which takes any block in which to run forward


def chain(layer: Callable[[Tensor], Tensor], *shape: int) -> Step:
    x = torch.randn(BATCH, *shape, requires_grad=True)

    def step(block: Callable[[], Any] = contextlib.nullcontext) -> None:
        y = x
        with block():
            for _ in range(LINKS):
                y = layer(y)
        torch.autograd.grad(y, x, x)

    return step


def self_attention(x: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


def tiny_bert() -> Any:
    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=50, num_attention_heads=2, **sizes)
    return transformers.BertForMaskedLM(config)


def report_step(table: Table, name: str, step: Step, calls: int) -> None:
    in_block = partial(step, partial(tr.per_sample, tr.key(0), torch.arange(BATCH)))
    ways: dict[str, Any] = {"under enable": ("enable", step), "in per_sample": ("stock", in_block)}
    best = best_in_turns({"stock": ("stock", step), **ways}, turns=100)
    for way in ways:
        table.add(f"{name}, {way}", best[way] / calls * 1e6, best["stock"] / best[way])


class Computed(torch.utils.data.Dataset[int]):
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> int:
        return index


def report_loader(table: Table, name: str, dataset: Any) -> None:
    loaders = {
        "torch": torch.utils.data.DataLoader(dataset, BATCH, shuffle=True),
        "ours": tr.data.DataLoader(dataset, BATCH, seed=0),
    }
    best = best_times({name: partial(list, loader) for name, loader in loaders.items()}, 20)
    table.add(name, best["ours"] / len(loaders["ours"]) * 1e6, best["torch"] / best["ours"])


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    table = Table("The host's time", "forward and backward", "our µs", "stock's time over ours")
    report_step(table, "dropouts of 1,024 elements", chain(partial(F.dropout, p=0.1), 128), LINKS)
    report_step(table, "attention on (8, 2, 4, 8)", chain(self_attention, 2, 4, 8), LINKS)
    bert = training_step(tiny_bert, 50, (BATCH, 16))[1]
    report_step(table, "a BERT of width 16 on (8, 16)", bert, 1)
    report_loader(table, "a batch of 8 integers from a list", list(range(4096)))
    report_loader(table, "a batch of 8 integers from a Dataset's own code", Computed())


if __name__ == "__main__":
    main()
