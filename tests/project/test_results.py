"""The stored results, the targets, and how a benchmark's row is judged. Nothing is timed."""

import importlib
import json
from fnmatch import fnmatchcase

import pytest
from helpers import ROOT


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_docs_tables_are_those_of_the_stored_results(module):
    publish = module("publish")
    texts = {page.name: page.read_text() for page in publish.PAGES}
    assert [name for name, text in texts.items() if publish.filled(text) != text] == []


def test_every_miss_has_its_reason(module):
    assert [row for row, _, target in module("publish").misses() if not target.missed] == []


def test_every_target_is_for_a_stored_row(module):
    """Or renaming a row would drop its target in silence."""
    tables = module("publish").TABLES
    for title, targets in module("targets").CPU.items():
        for pattern in targets:
            assert any(fnmatchcase(row, pattern) for row in tables[title]["rows"]), (title, pattern)


def test_a_regression_shows_though_its_target_is_met(module, monkeypatch, capsys):
    results = module("harness.results")
    before = {
        "hardware": {"cpu": "another"},
        "columns": ["draw", "stock"],
        "rows": {"uniform": [99]},
    }
    monkeypatch.setattr(results, "PATH", "avx512")
    monkeypatch.setattr(results, "_BEFORE", {"Draws": before})
    table = results.Table("Draws", "draw", "stock")
    for ratio in 90, 50, 1:
        table.add("uniform", ratio)
    lines = capsys.readouterr().out.splitlines()[-3:]
    assert [("REGRESSED" in x, "missed" in x) for x in lines] == [(0, 0), (1, 0), (1, 1)]


def test_each_path_keeps_its_own_results(module, monkeypatch, tmp_path):
    results = module("harness.results")
    monkeypatch.setenv("RESULTS", str(tmp_path))
    for path, ratio in ("avx512", 8), ("avx2", 4):
        monkeypatch.setattr(results, "PATH", path)
        results.Table("Draws", "draw", "stock").add("uniform", ratio)
    found = {x.stem: json.loads(x.read_text())["Draws"]["rows"] for x in tmp_path.iterdir()}
    assert found == {"avx512": {"uniform": [8]}, "avx2": {"uniform": [4]}}
