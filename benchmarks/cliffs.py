"""Looks for sizes and layouts at which torchrand falls behind stock: `make cliffs`."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from harness.results import Table
from harness.timing import best_times
from torch import Tensor
from workloads.layouts import draws, layouts


def report(table: Table, name: str, x: Tensor, **source: Any) -> None:
    times = (
        best_times({"stock": row.stock, "ours": row.ours}, 5 if x.numel() > 2**16 else 25)
        for row in draws(x, **source)
    )
    table.add(name, *[each["stock"] / each["ours"] for each in times])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=28, help="log2 of the largest size")
    largest = parser.parse_args().largest
    torch.set_num_threads(1)
    names = [row.name for row in draws(torch.zeros(1))]
    table = Table("Sizes and layouts", "tensor", *names, judged=names)
    for power in (4, 8, 12, 13, 16, 20, 24, 28):
        if power <= largest:
            report(table, f"2^{power}", torch.zeros(2**power))
    for power in (12, 16, 22):
        for name, x, source in layouts(2**power):
            report(table, f"2^{power}, {name}", x, **source)


if __name__ == "__main__":
    main()
