"""Small calls, whose time is mostly overhead. `make bench` and `make gpu-check` print them."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness.results import Table
from harness.timing import best_times
from workloads import rows
from workloads.rows import Row, both_ways

import torchrand as tr


def _sized(n: int, group: Iterable[Row]) -> Iterator[Row]:
    for row in group:
        yield dataclasses.replace(row, name=f"{n}: {row.name}")


def _on(device: str) -> dict[str, Any]:
    """A factory's keywords. A caller leaves the CPU unnamed, and naming it takes time."""
    return {} if device == "cpu" else {"device": device}


def _spellings(n: int, device: str, **source: Any) -> Iterator[Row]:
    """The cheapest ways of asking stock for the cheapest draws, which leave the least room."""
    x, p = torch.empty(n, device=device), torch.rand(n, device=device)
    whole = torch.empty(n, dtype=torch.int64, device=device)

    def alike(label: str, name: str, *args: object, **keywords: object) -> Row:
        ours = partial(getattr(tr, name), *args, **keywords, **source)
        return Row(label, ours, partial(getattr(torch, name), *args, **keywords))

    for name in ("rand", "randn"):
        yield alike(name, name, n, **_on(device))
        yield alike(f"{name}, out=", name, n, out=x)
        yield alike(f"{name}_like", f"{name}_like", x)
    yield alike("randint, out=", "randint", 1000, (n,), out=whole)
    yield alike("normal, out=", "normal", 0.0, 1.0, (n,), out=x)
    yield alike("normal, tensor parameters, out=", "normal", p, p, out=x)
    yield alike("bernoulli, out=", "bernoulli", p, out=x)
    for name in ("uniform_", "normal_"):
        yield Row(name, partial(getattr(tr, name), x, **source), getattr(x, name))
    into = partial(tr.dropout, p, 0.1, out=x, **source)
    yield Row("dropout, out=", into, lambda: F.dropout(x.copy_(p), 0.1, inplace=True))


def small_calls(device: str = "cpu", **source: Any) -> Iterator[Row]:
    drawn = partial(tr.randn, 16, **_on(device), **source)
    yield Row("16: randn", drawn, partial(torch.randn, 16, **_on(device)))
    x, key = torch.ones(16, device=device), tr.key(0)
    stock = both_ways(partial(F.dropout, p=0.1), x)
    yield Row("16: dropout, both ways", both_ways(partial(tr.dropout, p=0.1, **source), x), stock)

    def operator(x: torch.Tensor) -> torch.Tensor:  # which takes a key, and never a generator
        return torch.ops.torchrand.dropout(x, key, 0.1)

    yield Row("16: the same through torch.ops", both_ways(operator, x), stock)
    yield from _sized(1024, _spellings(1024, device, **source))
    for group in (rows.fills, rows.perturbations, rows.roundings):
        yield from _sized(1024, group(1024, device, **source))
    for group in (rows.choices, rows.normalised, rows.roundings):
        yield from _sized(4096, group(4096, device, **source))
    logits = torch.randn(4, 1024, device=device)
    chosen = partial(tr.categorical, logits, **source)
    yield Row("(4, 1024): categorical", chosen, lambda: torch.multinomial(logits.softmax(-1), 1))


def report(only: Sequence[str] = ()) -> None:
    """Prints the rows whose names contain one of the words `only`, or else all of them."""
    torch.set_num_threads(1)
    sources = "default source", "Generator"
    table = Table("Small calls", "elements: call", "our µs", *sources, judged=sources)
    for row, twin in zip(small_calls(), small_calls(generator=tr.Generator(0)), strict=True):
        if any(word in row.name for word in only or [""]):
            times = best_times({"stock": row.stock, "ours": row.ours, "twin": twin.ours}, 60, 0.001)
            ratios = [times["stock"] / times[name] for name in ("ours", "twin")]
            table.add(row.name, times["ours"] * 1e6, *ratios)


if __name__ == "__main__":
    report(sys.argv[1:])
