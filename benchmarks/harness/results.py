"""Prints a CPU benchmark's tables, and stores them in the folder that RESULTS names, if any."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

import torchrand as tr
from harness import stored

PATH = str(tr.info()["cpu_path"])
_BEFORE = stored.load(PATH)


def _hardware() -> dict[str, object]:
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    model = f"family {fields.get('cpu family')}, model {fields.get('model')}"
    return {
        "cpu": f"{fields.get('model name', platform.machine())} ({model})",
        "cores": os.cpu_count(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


class Table:
    """Each row is judged against its target, and against the stored result for this CPU path.

    Targets are for the columns that are `judged`, which by default is the last. Only `ratios` to
    the peer are compared with what is stored, and by default they are the judged ones.
    """

    def __init__(
        self,
        title: str,
        *columns: str,
        judged: Sequence[str] | None = None,
        ratios: Sequence[str] | None = None,
    ) -> None:
        self.title, self.columns = title, list(columns)
        self.judged = list(columns[-1:] if judged is None else judged)
        self.ratios = self.judged if ratios is None else ratios
        print(f"\n{title}\n\n| {' | '.join(columns)} | target |\n|" + " --- |" * (len(columns) + 1))

    def add(self, name: str, *results: float | None) -> None:
        rounded = [x and float(f"{x:.3g}") for x in results]
        values = dict(zip(self.columns[1:], rounded, strict=True))
        cells = " | ".join(" " * 6 if x is None else f"{x:6g}" for x in rounded)
        print(f"| {name:60} | {cells} | {'; '.join(self._findings(name, values))} |", flush=True)
        if folder := os.environ.get("RESULTS"):
            self._store(Path(folder), name, rounded)

    def _findings(self, name: str, values: stored.Values) -> list[str]:
        found = [
            f"{'below ' * target.is_limit}{target.value:.3g}{', missed' * (not target.is_met(x))}"
            for target, x in stored.verdicts(PATH, self.title, name, values, self.judged)
        ]
        if (table := _BEFORE.get(self.title)) is not None:
            before, cpu = stored.values_of(table, name), table["hardware"]["cpu"]
            where = "" if cpu == _hardware()["cpu"] else f" on {cpu}"
            for column in stored.regressions(values, before, self.ratios):
                found.append(f"REGRESSED: {column} was {before[column]:g}{where}")
        return found

    def _store(self, folder: Path, name: str, results: list[float | None]) -> None:
        """A table never mixes machines, so another's rows are dropped."""
        tables = stored.load(PATH, folder)
        header = {"hardware": _hardware(), "columns": self.columns, "judged": self.judged}
        old = tables.get(self.title, {})
        rows = old["rows"] if all(old.get(key) == header[key] for key in header) else {}
        stored.save(
            {**tables, self.title: {**header, "rows": {**rows, name: results}}}, PATH, folder
        )
