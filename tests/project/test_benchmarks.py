"""The GPU check's benchmarks run, with the CPU standing in. No time is asserted."""

import re

import pytest
from helpers import ROOT, python

pytestmark = pytest.mark.slow

FAULTS = """
import os, sys, time
sys.path.insert(0, {benchmarks!r})
from gpu import Row, Table, report, scorecard

def faulty():
    yield Row("raises", lambda: 1 / 0, int)
    yield Row("crashes", lambda: os._exit(7), int)
    yield Row("follows", int, int)
    raise MemoryError("no operands")

def sound():
    yield Row("easy", int, lambda: time.sleep(0.01))
    yield Row("hopeless", lambda: time.sleep(0.01), int)

if __name__ == "__main__":
    with scorecard("cpu") as card:
        report([Table("2^0, first", faulty), Table("2^0, second", sound)], card, rounds=0)
"""


def verdicts(result, status=0):
    """The last word of each row, by the row's name."""
    assert result.returncode == status, result.stdout + result.stderr
    return dict(re.findall(r"^\| (.*?) +\|.* (met|missed|FAILED) \|$", result.stdout, re.M))


def test_single_calls():
    parts = "bandwidth functions layouts calls attention"
    tiny = "--device cpu --log2-sizes 12 --classes 100 --length 8 --rounds 0"
    rows = verdicts(python("benchmarks/gpu.py", *parts.split(), *tiny.split(), OMP_NUM_THREADS="1"))
    assert {"normal / fill_", "randperm", "window: normal_", "drop_path", "16: randn"} <= set(rows)
    assert "attention (8, 16, 8, 64)" in rows


def test_the_training_step():
    tiny = "--device cpu --batches 2x8 --layers 1 --width 64 --rounds 1 --turn 0.001"
    arguments = "captured-compiled", "--variants", "enable", *tiny.split()
    result = python(
        "benchmarks/training.py", *arguments, TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1"
    )
    assert set(verdicts(result)) == {"tr.enable(), ms"}


def test_a_failure_loses_no_other_row(tmp_path):
    script = tmp_path / "faults.py"
    script.write_text(FAULTS.format(benchmarks=str(ROOT / "benchmarks")))
    result = python(script)
    rows = verdicts(result, status=1)
    assert rows.pop("follows") in ("met", "missed")
    assert list(rows.values()) == ["FAILED", "FAILED", "FAILED", "met", "missed"]
    for cause in ("ZeroDivisionError", "status 7", "no operands"):
        assert cause in result.stdout
