"""The stored results, which have a file for each CPU path, and how a row is judged."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from targets import Target, targets_of

FOLDER = Path(__file__).parents[1] / "results"
NOISE = 0.15  # of a ratio, between runs on a shared machine

Values = Mapping[str, float | None]  # a row's, by their columns


def load(path: str, folder: Path = FOLDER) -> Any:
    """A path's tables by their titles. Each has its hardware, columns, judged columns and rows."""
    file = folder / f"{path}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def save(tables: Any, path: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text = re.sub(r"\[[^][]*\]", lambda row: " ".join(row[0].split()), json.dumps(tables, indent=1))
    (folder / f"{path}.json").write_text(text + "\n")


def values_of(table: Any, row: str) -> Values:
    """A stored row, which is empty if the table has none of this name."""
    return dict(zip(table["columns"][1:], table["rows"].get(row, ()), strict=False))


def verdicts(
    path: str, title: str, row: str, values: Values, judged: Sequence[str]
) -> Iterator[tuple[Target, float]]:
    """Each of a row's targets, with the worst of the results that it is for."""
    for target in filter(None, [each.on(path) for each in targets_of(title, row)]):
        results = [values[name] or 0.0 for name in ([target.column] if target.column else judged)]
        yield target, max(results) if target.is_limit else min(results)


def regressions(values: Values, before: Values, ratios: Sequence[str]) -> list[str]:
    """The columns among `ratios` that have fallen by more than the noise."""
    return [
        name for name in ratios if 0 < (values[name] or 0) < (before.get(name) or 0) * (1 - NOISE)
    ]
