"""Makes the docs' tables and chart from results.json, which `make results` measures.

A page asks for a table by its title, between `<!-- results: title -->` and `<!-- end -->`.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = json.loads((ROOT / "benchmarks/results.json").read_text())
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def _machine(hardware: dict[str, object]) -> str:
    words = "{cores} cores of an {cpu}, on the {path} path, with torch {torch} and Python {python}."
    return words.format(**hardware)


def _text(title: str) -> str:
    if title == "hardware":
        return "Unless a table names another machine, the figures are from " + _machine(
            RESULTS["hardware"]
        )
    table = RESULTS["tables"][title]
    lines = [table["columns"], ["---"] * len(table["columns"])]
    for name, values in table["rows"].items():
        lines.append([name, *("" if x is None else f"{x:g}" for x in values)])
    note = f"\n\nThis table is from {_machine(table['hardware'])}" if "hardware" in table else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + note


def filled(page: str) -> str:
    pattern = r"(<!-- results: (.*?) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda x: f"{x[1]}\n{_text(x[2])}\n\n{x[3]}", page, flags=re.S)


def chart(table: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    column = table["columns"].index("stock") - 1
    ratios = sorted((values[column], name) for name, values in table["rows"].items())
    figure = Figure(figsize=(7, 0.7 + 0.19 * len(ratios)), layout="constrained", dpi=110)
    axes = figure.subplots()
    bars = axes.barh([name for _, name in ratios], [x for x, _ in ratios], color="#2a6f97")
    axes.bar_label(bars, fmt="%.1f", padding=3)
    path_name = RESULTS["hardware"]["path"].upper()
    axes.set_title(f"Times stock PyTorch's speed ({path_name}, one thread)", loc="left")
    axes.margins(x=0.07, y=0.01)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(filled(each.read_text()))
    chart(RESULTS["tables"]["Draws"], ROOT / "docs/speed.png")
