"""Prints the rows of `make bench` that have shapes of their own, and are timed as whole calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from workloads.rows import Row

from harness.timing import best_times


def report(rows: Iterable[Row], only: Sequence[str] = ()) -> None:
    """Prints the rows whose names contain one of the words `only`, or else all of them."""
    print("\nWhole calls: our milliseconds, and the peer's time over ours\n")
    print(f"| {'call':52} | ms | ratio | target |\n|" + " --- |" * 4)
    for row in rows:
        if any(word in row.name for word in only or [""]):
            torch.set_num_threads(row.threads)
            times = best_times({"stock": row.stock, "ours": row.ours}, rounds=21)
            ratio = times["stock"] / times["ours"]
            verdict = f"{row.target:.3g}" + ", missed" * (ratio < row.target) if row.target else ""
            cells = f"{times['ours'] * 1e3:6.2f} | {ratio:5.2f} | {verdict}"
            print(f"| {row.name:52} | {cells} |", flush=True)
