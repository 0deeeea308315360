"""Makes the docs' tables and chart from the stored results, which `make results` measures.

A page asks for a table by its title, between `<!-- results: title -->` and `<!-- end -->`. For
another CPU path than the main one, the title ends in ", on avx2".
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import stored
from targets import Target

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
MAIN_PATH = "avx512"
OTHER_PATHS = sorted({file.stem for file in stored.FOLDER.glob("*.json")} - {MAIN_PATH})
TABLES = stored.load(MAIN_PATH)

# The README's rows: what each is called there, and its table, row and column.
HEADLINES = {
    "a training step of a GPT-2 of width 128, after `tr.enable()`": (
        "Programs", "GPT-2 of width 128: a training step", "enable"),
    "the same step under `torch.compile`": (
        "Compiled", "GPT-2 of width 128: a training step", "enable"),
    "dropout of 4 million elements, forward and backward": (
        "Draws", "dropout, forward and backward", "stock"),
    "4 million normals": ("Draws", "normal", "stock"),
    "dropout of 1,024 elements, after `tr.enable()`": (
        "The host's time", "dropouts of 1,024 elements, under enable", "stock's time over ours"),
    "a training step of a BERT of width 16, in `per_sample`": (
        "The host's time", "a BERT of width 16 on (8, 16), in per_sample",
        "stock's time over ours"),
    "16 normals": ("Small calls", "16: randn", "default source"),
    "the loader, for items that take no time to make": (
        "The host's time", "a batch of 8 integers from a Dataset's own code",
        "stock's time over ours"),
}  # fmt: skip


def _markdown(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *rows])


def _machine(table: Any, path: str) -> str:
    words = "{cores} cores of an {cpu}, on the {path} path, with torch {torch} and Python {python}."
    return words.format(**table["hardware"], path=path)


def misses() -> Iterator[tuple[str, float, Target]]:
    """Each stored row that misses a target, with its result and that target."""
    for path in MAIN_PATH, *OTHER_PATHS:
        for title, table in stored.load(path).items():
            for row in table["rows"]:
                name = row if path == MAIN_PATH else f"{row}, on a CPU with only {path}"
                values = stored.values_of(table, row)
                for target, result in stored.verdicts(path, title, row, values, table["judged"]):
                    if not target.is_met(result):
                        yield name, result, target


def _headlines() -> str:
    stock, ours = (TABLES["distilgpt2"]["rows"][way] for way in ("stock", "enable"))
    name = (
        f"a training step of distilgpt2, which also keeps {1 - ours[1] / stock[1]:.0%} less memory"
    )
    ratios = {f"{name} for backward": ours[2]}
    for name, (title, row, column) in HEADLINES.items():
        ratios[name] = stored.values_of(TABLES[title], row)[column]
    rows = [(name, f"{ratio:.2g}") for name, ratio in ratios.items()]
    return _markdown(["work", "times stock's speed"], rows)


def _text(request: str) -> str:
    if request == "hardware":
        return f"The figures are from {_machine(TABLES['Draws'], MAIN_PATH)}"
    if request == "headlines":
        return _headlines()
    if request == "missed":
        found = [(row, f"{x:g}", f"{target.value:g}", target.missed) for row, x, target in misses()]
        return _markdown(["row", "result", "target", "why"], found)
    title, _, path = request.partition(", on ")
    table = stored.load(path or MAIN_PATH)[title]
    rows = [
        [name, *("" if x is None else f"{x:g}" for x in xs)] for name, xs in table["rows"].items()
    ]
    is_usual = not path and table["hardware"] == TABLES["Draws"]["hardware"]
    note = "" if is_usual else f"\n\nThis table is from {_machine(table, path or MAIN_PATH)}"
    return _markdown(table["columns"], rows) + note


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
    axes.set_title(f"Times stock PyTorch's speed ({MAIN_PATH.upper()}, one thread)", loc="left")
    axes.margins(x=0.07, y=0.01)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(filled(each.read_text()))
    chart(TABLES["Draws"], ROOT / "docs/speed.png")
