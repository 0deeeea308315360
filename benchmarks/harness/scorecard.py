"""Prints measurements beside their targets, and at the end what was missed and what failed."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import torch
from targets import targets_of

import torchrand as tr


class Scorecard:
    def __init__(self) -> None:
        self.met = 0
        self.missed: list[str] = []
        self.failed: list[str] = []
        self._title = ""

    def table(self, title: str, unit: str) -> None:
        self._title = title
        print(f"\n{title}\n\n| {unit:52} |      cost |    peer's | ratio | target |")
        print("|" + " --- |" * 5, flush=True)

    def row(self, name: str, ours: float, peer: float | None) -> None:
        if peer is None:
            print(f"| {name:52} | {ours:9.2f} | | | |", flush=True)
            return
        ratio, verdict = peer / ours, ""
        for target in targets_of(self._title, name):
            is_met = target.is_met(ratio)
            verdict = f"{target.value:.2f}, {'met' if is_met else 'missed'}"
            self.met += is_met
            if not is_met:
                self.missed.append(f"{self._title}: {name}: {ratio:.3f}")
        print(f"| {name:52} | {ours:9.2f} | {peer:9.2f} | {ratio:5.2f} | {verdict} |", flush=True)

    def fail(self, name: str, error: Exception) -> None:
        self.failed.append(f"{self._title}: {name}")
        print(f"| {name:52} | | | | FAILED |\n{str(error).rstrip()}", flush=True)


@contextlib.contextmanager
def scorecard(device: str) -> Iterator[Scorecard]:
    """Exits with an error after the block if a row failed. A missed target is only reported."""
    print(torch.cuda.get_device_name() if device == "cuda" else "The CPU stands in for a GPU.")
    print(tr.info())
    print("A ratio is the peer's cost over ours. The targets are for an H100 or H200.")
    card = Scorecard()
    try:
        yield card
    finally:
        print()
        for word, names in (("missed", card.missed), ("FAILED", card.failed)):
            for name in names:
                print(f"{word}: {name}")
        print(f"{card.met} met, {len(card.missed)} missed, {len(card.failed)} failed", flush=True)
    if card.failed:
        sys.exit(1)
