"""Single calls on the GPU, beside stock PyTorch and the memory's own speed: `make gpu-check`.

A time is the wall clock's, over many calls and a wait for the GPU, so it includes the host's share.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import calls
import torch
from harness.scorecard import Scorecard, scorecard
from harness.timing import best_times
from harness.worker import Failure, Worker, finish
from workloads import attention, ceilings, layouts, rows, tokens, updates
from workloads.rows import Row

import torchrand as tr

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
SOURCES: dict[str, Callable[[str], dict[str, Any]]] = {
    "the default source": lambda device: {},
    "a CPU Generator": lambda device: {"generator": tr.Generator(0)},
    "a GPU Generator": lambda device: {"generator": tr.Generator(0, device=device)},
    "a CPU key": lambda device: {"key": tr.key(0)},
    "a GPU key": lambda device: {"key": tr.key(0, device=device)},
}


@dataclass(frozen=True)
class Table:
    title: str
    rows: Callable[[], Iterator[Row]]  # which is pickled, and called in the worker


def bandwidth_tables(options: argparse.Namespace) -> Iterator[Table]:
    power = max(options.log2_sizes)
    yield Table(f"2^{power}, bandwidth", partial(ceilings.memory, 2**power, options.device))
    if options.device == "cuda" and importlib.util.find_spec("cupy"):
        yield Table(f"2^{power}, cuRAND", partial(ceilings.curand, 2**power))


def function_tables(options: argparse.Namespace) -> Iterator[Table]:
    for power, group in itertools.product(options.log2_sizes, rows.GROUPS):
        yield Table(f"2^{power}, {group.__name__}", partial(group, 2**power, options.device))


def layout_tables(options: argparse.Namespace) -> Iterator[Table]:
    groups = {
        "layouts": layouts.each_layout,
        "tensor parameters": layouts.tensor_parameters,
        "shared masks": layouts.shared_masks,
        "rounding": layouts.float8,
    }
    for power in options.log2_sizes:
        for (title, group), (name, dtype) in itertools.product(groups.items(), DTYPES.items()):
            yield Table(
                f"2^{power} {name}, {title}", partial(group, 2**power, options.device, dtype)
            )
        yield Table(f"2^{power}, whole models", partial(updates.rows, 2**power, options.device))
        yield Table(f"2^{power}, integers", partial(layouts.integers, 2**power, options.device))
    for name, dtype in DTYPES.items():
        own = partial(tokens.on_gpu, options.classes, options.device, dtype)
        yield Table(f"(16, {options.classes}) {name}, tokens", own)


def _small_calls(device: str, source: str) -> Iterator[Row]:
    return calls.small_calls(device, **SOURCES[source](device))


def call_tables(options: argparse.Namespace) -> Iterator[Table]:
    for source in SOURCES:
        yield Table(f"small, {source}", partial(_small_calls, options.device, source))


def attention_tables(options: argparse.Namespace) -> Iterator[Table]:
    own = partial(attention.on_gpu, options.length, options.device)
    yield Table("bfloat16 attention with dropout, both ways", own)


PARTS = {
    "bandwidth": bandwidth_tables,
    "functions": function_tables,
    "layouts": layout_tables,
    "calls": call_tables,
    "attention": attention_tables,
}


class Timer:
    """Builds and times one row at a time, in the worker."""

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._next: tuple[str, int] | None = None

    def seek(self, table: Table, index: int) -> str | None:
        """Builds a row, and returns its name, or None past the table's end."""
        if self._next != (table.title, index):
            self._rows = itertools.islice(table.rows(), index, None)
        self._next, row = (table.title, index + 1), next(self._rows, None)
        if row is None:
            return None
        self._jobs = {"ours": row.ours, "peer": row.stock}
        return row.name

    def time(self) -> dict[str, float]:
        return best_times(self._jobs, self._rounds, finish=finish)


def report(tables: Iterable[Table], card: Scorecard, rounds: int) -> None:
    with contextlib.closing(Worker(partial(Timer, rounds))) as worker:
        for table in tables:
            card.table(table.title, "microseconds")
            for index in itertools.count():
                try:
                    name = worker.call("seek", table, index)
                except Failure as error:
                    card.fail(f"the operands of row {index + 1}, and so the rest", error)
                    break
                if name is None:
                    break
                try:
                    times = worker.call("time")
                except Failure as error:
                    card.fail(name, error)
                else:
                    card.row(name, times["ours"] * 1e6, times["peer"] * 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--log2-sizes", type=int, nargs="+", default=[22, 28], help="12 or more")
    parser.add_argument("--classes", type=int, default=128256, help="the size of the vocabulary")
    parser.add_argument("--length", type=int, default=2048, help="of the sequences in attention")
    parser.add_argument("--rounds", type=int, default=7, help="the turns that each side takes")
    options = parser.parse_args()
    if min(options.log2_sizes) < 12:
        parser.error("--log2-sizes must be 12 or more")
    with scorecard(options.device) as card:
        tables = (table for part in options.parts for table in PARTS[part](options))
        report(tables, card, options.rounds)


if __name__ == "__main__":
    main()
