"""Prints the rows of `make bench` that have shapes of their own, and are timed as whole calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from workloads.rows import Row

from harness.results import Table
from harness.timing import best_times


def report(title: str, rows: Iterable[Row], only: Sequence[str] = ()) -> None:
    """Prints the rows whose names contain one of the words `only`, or else all of them."""
    table = Table(title, "call", "our ms", "the peer's time over ours")
    for row in rows:
        if any(word in row.name for word in only or [""]):
            torch.set_num_threads(row.threads)
            times = best_times({"stock": row.stock, "ours": row.ours}, rounds=21)
            ratio, ms = times["stock"] / times["ours"], times["ours"] * 1e3
            table.add(row.name, ms, ratio)
