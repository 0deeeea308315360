"""Prints the CPU benchmarks' tables, and stores them in the file that RESULTS names, if any."""

from __future__ import annotations

import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

import torchrand as tr

PATH = str(tr.info()["cpu_path"])


def for_this_path(target: float | None) -> float | None:
    """A target is for AVX-512. On AVX2 it is half as high, but is not halved past 0.95."""
    if target is None or PATH not in ("avx512", "avx2"):
        return None
    return target if PATH == "avx512" else max(target / 2, 0.95 * (target >= 0.95))


def _hardware() -> dict[str, object]:
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    model = f"family {fields.get('cpu family')}, model {fields.get('model')}"
    return {
        "cpu": f"{fields.get('model name', platform.machine())} ({model})",
        "cores": os.cpu_count(),
        "path": PATH,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


class Table:
    def __init__(self, title: str, *columns: str) -> None:
        self.title, self.columns = title, columns
        print(f"\n{title}\n\n| {' | '.join(columns)} | target |\n|" + " --- |" * (len(columns) + 1))

    def add(
        self, name: str, *values: float | None, target: float | None = None, is_met: bool = True
    ) -> None:
        rounded = [x and float(f"{x:.3g}") for x in values]
        verdict = f"{target:.3g}{', missed' * (not is_met)}" if target else ""
        cells = " | ".join(" " * 6 if x is None else f"{x:6g}" for x in rounded)
        print(f"| {name:60} | {cells} | {verdict} |", flush=True)
        if path := os.environ.get("RESULTS"):
            self._store(Path(path), name, rounded)

    def _store(self, path: Path, name: str, values: list[float | None]) -> None:
        """A table never mixes machines. One from another than the file's names its own."""
        stored: Any = json.loads(path.read_text()) if path.exists() else {"hardware": _hardware()}
        table = stored.setdefault("tables", {}).setdefault(self.title, {"rows": {}})
        if table.pop("hardware", stored["hardware"]) != _hardware():
            table["rows"] = {}
        if stored["hardware"] != _hardware():
            table["hardware"] = _hardware()
        table["columns"], table["rows"][name] = self.columns, values
        text = json.dumps(stored, indent=1)
        path.write_text(re.sub(r"\[[^][]*\]", lambda row: " ".join(row[0].split()), text) + "\n")
